"""Output rules and exit codes that need no TPU."""

import shlex

import pexpect
import pytest
import typer

from tpuctl import __version__
from tpuctl.cli.main import app
from tpuctl.cli.overview import EXAMPLES, GROUPS


def test_help_cuts_nothing_short(cli):
    def shown(*command):
        return " ".join(cli(*command, "--help", env={"COLUMNS": "80"}).out.split())

    assert "and confirm that it is gone." in shown()
    assert "a TPU that was made for it." in shown("jobs")
    assert "--sandbox Use a local stand-in" in shown("up")


def test_version_and_help(cli):
    assert cli("--version").out == f"tpuctl {__version__}\n"
    assert "tunnel" in cli(code=2).out
    assert "cancel" in cli("jobs", code=2).out


@pytest.mark.parametrize(
    ("args", "code", "kind"),
    [
        (["up", "--no-such-flag"], 2, "usage"),
        (["up", "no-such-recipe"], 2, "recipe"),
        (["up", "qwen2-v6e"], 2, "usage"),
        (["up", "qwen2-v6e", "--project", "p", "--set", "serve="], 3, "credentials"),
        (["status"], 2, "usage"),
        (["logs", "-f"], 2, "usage"),
        (["chat"], 2, "usage"),
        (["ssh"], 2, "usage"),
        (["tunnel", "--foreground"], 2, "usage"),
    ],
)
def test_a_failure_is_one_json_document_and_no_traceback(cli, args, code, kind):
    result = cli(*args, "--json", code=code)

    assert result.error["kind"] == kind
    assert result.error["message"] and result.error["hint"] and "billing" in result.error
    assert "Traceback" not in result.err
    assert cli.records() == []


def test_verbose_shows_the_traceback(cli):
    assert "Traceback" in cli("status", "--verbose", code=2).err


def test_a_gated_model_with_no_token_is_refused_before_any_request(cli, hub, google):
    hub.publish("meta-llama/Llama-3.1-8B", gated=True)
    error = cli(
        "up", "llama3-v6e", "--json", code=3, env={**google.environment(), "HF_ENDPOINT": hub.endpoint}
    ).error

    assert (error["kind"], error["billing"], google.creates) == ("model_access", False, [])


def test_with_nothing_deployed(cli):
    assert cli("list", "--json").json == {"deployments": [], "unreachable": []}
    assert cli("down", "--force").out == ""


def test_validate_and_recipes(cli):
    document = cli("validate", "qwen2-v6e", "--zone", "us-west4-a", "--json").json

    assert (document["recipe"]["tpu"]["zones"], len(document["warnings"])) == (["us-west4-a"], 1)
    assert "llama3-instruct-v6e" in cli("recipes").out


def test_no_color_is_honoured(cli):
    def output(**env):
        child = cli.on_terminal("status", env=env)
        child.expect(pexpect.EOF)
        return child.before

    assert "31m" in output()
    assert "31m" not in output(NO_COLOR="1")


def test_shell_completion(cli):
    def complete(line):
        env = {"_TPUCTL_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(env=env).out.split()

    assert complete("tpuctl tun") == ["tunnel"]
    assert complete("tpuctl up qw") == ["qwen2-service", "qwen2-v6e", "qwen3-tpu7x"]


def test_every_command_is_in_a_group_and_has_an_example_that_parses():
    root = typer.main.get_command(app)
    inner = {
        f"{name} {word}": command
        for name, group in root.commands.items()
        for word, command in getattr(group, "commands", {}).items()
    }
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(root.commands)
    assert EXAMPLES.keys() == root.commands.keys() | inner.keys()
    for name, command in (root.commands | inner).items():
        command.make_context(name, shlex.split(EXAMPLES[name])[1 + len(name.split()) :])


def test_help_shows_the_groups_and_the_example(cli):
    assert "Mind the bill:" in cli("--help").out
    assert "Example: tpuctl keys revoke ci" in cli("keys", "revoke", "--help").out
