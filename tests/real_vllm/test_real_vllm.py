"""The real vllm-tpu, installed by tpuctl over OpenSSH, and serving on the CPU."""

import json
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.cli import Cli
from tests.support.project import Project, steps_of
from tests.support.tools import eventually
from tests.support.wheels import make_wheel
from tpuctl.engines.vllm import PINNED_VERSION, Vllm
from tpuctl.recipe.loader import Overrides, load
from tpuctl.recipe.shipped import shipped_recipes
from tpuctl.sandbox.overlay import MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]
HERE = Path(__file__).parent
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# Without --no-async-scheduling, the CPU backend gives wrong text.
ARGS = (
    "--dtype float32 --no-async-scheduling --max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens 32"
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("vllm"))
    project = Project(cli, pythons=("3.10", "3.12"))
    try:
        plugin = {"chipless.py": (HERE / "chipless.py").read_text()}
        make_wheel(
            cli.folder / "wheels",
            "chipless",
            "1",
            plugin,
            ["[vllm.general_plugins]", "chipless = chipless:register"],
        )
        install = {"files": ["wheels"], "packages": ["./wheels/chipless-1-py3-none-any.whl"]}
        serve = {"model": MODEL, "name": "smol", "args": ARGS}
        recipe = project.recipe(install, serve, env={"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"})
        project.refused = cli("up", recipe, "--on-failure", "keep", "--json", code=5)
        project.up = cli("up", recipe, "--set", "install.check_devices=false", "--json")
        print(project.refused.err, project.up.err)
        yield project
        cli("down", "--force")
    finally:
        project.close()


@pytest.fixture
def client(project):
    return openai.OpenAI(base_url=project.up.json["url"], api_key="unused", max_retries=0)


def test_the_pinned_version_is_installed_and_real_jax_is_seen_to_have_no_tpu(project):
    assert "JAX sees no TPU, only: cpu" in project.refused.error["message"]
    assert "Install" in steps_of(project.up, "unchanged")
    frozen = next(project.cli.home.glob("deployments/*/requirements.txt")).read_text().split()
    assert f"vllm-tpu=={PINNED_VERSION}" in frozen


def test_the_phases_are_read_from_the_real_log(project):
    assert "Server: loading weights" in project.up.err
    assert "Server: compiling" in project.up.err
    assert "Paris" in project.up.err


def test_it_answers_through_the_tunnel_whole_and_streamed(project, client):
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 20}
    whole = client.chat.completions.create(**ask).choices[0].message.content
    pieces = [
        chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**ask, stream=True)
    ]

    assert whole == "".join(pieces) == "The capital of France is Paris."
    assert project.cli("chat", "-m", QUESTION[0]["content"], "--temperature", "0").out == f"{whole}\n"


def test_the_watchdog_can_read_the_real_metrics(project):
    project.cli(
        "up",
        project.cli.folder / "demo.yaml",
        "--set",
        "install.check_devices=false",
        "--set",
        "limits.idle=2m",
    )

    assert eventually(lambda: project.cli("status", "--json").json["idle_seconds"]) > 0
    project.cli("up", project.cli.folder / "demo.yaml", "--set", "install.check_devices=false")


def test_the_api_listens_on_loopback_only(project):
    listening = [c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]

    assert [address.ip for address in listening if address.port == project.port] == ["127.0.0.1"]


@pytest.mark.parametrize("version", [PINNED_VERSION, "0.31.0", "0.28.0"])
def test_the_shipped_command_lines_pass_the_real_parser(project, version):
    servers = {name: load(name, Overrides()).serve[0] for name in shipped_recipes()}
    lines = {
        name: Vllm().command(server, "/models/m", {"tensor-parallel-size": 1})
        for name, server in servers.items()
    }
    python = next(project.root.glob("envs/*/venv/bin/python"))
    older = f"{project.home}/vllm-{version}"
    if version != PINNED_VERSION:  # its code, over the pinned version's dependencies
        project.cli(
            "ssh",
            "--",
            python,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--target",
            older,
            f"vllm-tpu=={version}",
        )
    project.cli("cp", HERE / "parse_command_lines.py", ":")
    run = ["env", f"PYTHONPATH={older}", "HF_HUB_OFFLINE=1", python, "parse_command_lines.py"]
    parsed = json.loads(project.cli("ssh", "--", *run, stdin=json.dumps(lines)).out.partition("parsed:")[2])

    assert {options["host"] for options in parsed.values()} == {"127.0.0.1"}
    assert parsed["qwen2-v6e"]["gpu_memory_utilization"] == 0.98
    assert parsed["llama3-instruct-v6e"]["served_model_name"] == ["tpu-llama"]


def test_a_dead_engine_is_restarted_and_a_bad_flag_shows_vllms_words(project):
    (engine,) = [p for p in project.machines.processes(project.node) if "EngineCor" in " ".join(p.cmdline())]
    engine.kill()
    eventually(lambda: "exited with status 0. Restart 1" in project.cli("logs").out, seconds=120)

    error = project.cli("restart", "--set", "serve.args.swap-space=16", "--json", code=5).error
    assert "unrecognized arguments: --swap-space 16" in error["log"][-1]

    error = project.cli(
        "restart",
        "--set",
        "serve.args.swap-space=",
        "--set",
        "serve.args.max-model-len=8000",
        "--json",
        code=5,
    ).error
    assert "larger than the available KV cache" in "\n".join(error["log"])

    assert project.cli("restart", "--set", "serve.args.max-model-len=256", "--json").json["state"] == "ready"
    assert list(project.root.glob("cache/host/*")), "the compile cache is in our folder"
