"""OS Login, no public address, and a TPU that someone else made."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.support.tools import REPOSITORY, eventually, need_program, running

RELAY = f"{shlex.quote(sys.executable)} {REPOSITORY}/tests/support/guest/relay.py"


def cloud(cli):
    return json.loads((cli.home / "sandbox" / "cloud.json").read_bytes())


@pytest.mark.parametrize(("api", "faults"), [("tpu", []), ("compute", ["no-project-access"])])
def test_the_main_job_through_a_proxy_command(cli, api, faults):
    for fault in ("os-login", "no-public-ip", *faults):
        cli("sandbox", "fault", fault)
    used = cli.folder / "used"
    recipe = {
        "tpu": {"type": "v6e-1", "api": api, "public_ip": False},
        "ssh": {"via": {"command": f"echo %r >> {used}; exec {RELAY} %h %p"}},
        "serve": {"model": "gpt2"},
        "secrets": [{"name": "VLLM_API_KEY", "from": "sm://key"}],
    }
    assert (
        "sandbox_example_com@127.0.0.1, by OS Login"
        in cli("up", cli.recipe(recipe), "--sandbox", "--run-setup").err
    )
    assert cli("chat", "-m", "Hello", "--max-tokens=3").out.strip()
    assert "sandbox-value" not in cli.transcript + json.dumps(cli.records())

    ((name, imported),) = cloud(cli)["login_keys"].items()
    (path,) = cli.home.glob("deployments/*/record.json")
    record = json.loads(path.read_bytes())
    record["imported_key"]["expires_at"] = record["created_at"]
    path.write_text(json.dumps(record))
    links = used.read_text().split()
    cli("sandbox", "fault", "drop-ssh")
    eventually(lambda: cloud(cli)["login_keys"][name] != imported)
    assert cli("chat", "-m", "Hello", "--max-tokens=3").out.strip()
    assert used.read_text().split()[len(links)] == "sandbox_example_com"

    (cli.folder / "config").write_text(cli("ssh", "--config").out)
    ssh = [need_program("ssh", "openssh-client"), "-F", cli.folder / "config", "tpuctl-demo", "echo", "in"]
    assert subprocess.run(ssh, env=os.environ, capture_output=True, text=True).stdout == "in\n"
    cli("down", "--force")
    assert (cloud(cli)["login_keys"], cloud(cli)["resources"]) == ({}, [])


def test_an_existing_tpu_is_left_as_it_was(cli):
    cli("sandbox", "add-tpu", "theirs", "--type=v6e-4")
    neighbour = cli.recipe({"tpu": {"existing": "theirs", "zone": "us-east5-a"}}, name="neighbour")
    cli("up", neighbour, "--sandbox")
    sleeper = int(
        cli("ssh", "neighbour", "--", "sh", "-c", "sleep 600 </dev/null >/dev/null 2>&1 & echo $!").out
    )
    (before,) = cloud(cli)["resources"]
    recipe = cli.recipe(
        {"tpu": {"existing": "theirs", "zone": "us-east5-a"}, "serve": {"model": "gpt2"}, "secrets": ["MINE"]}
    )

    assert "not a v6e-8" in cli("up", recipe, "--sandbox", "--set=tpu.type=v6e-8", code=2).err
    up = cli("up", recipe, "--sandbox", "--json", env={"MINE": "a-secret"}).json
    assert (up["accelerator"], up["enforced_by"]) == ("v6e-4", "none")
    assert set(cloud(cli)["resources"][0]["metadata"]) == {"ssh-keys"}
    assert [one["state"] for one in cli("list", "--json").json["deployments"]] == ["ready", "ready"]
    cli("extend", "demo", "1h", code=2)
    cli("expose", "demo", "--allow=10.0.0.1", code=2)
    cli("gc", "--force")
    assert "goes on billing" in cli("down", "demo", "--force").err

    assert cloud(cli)["resources"] == [before]
    assert not list(cli.home.glob(f"sandbox/vms/*/home/.tpuctl/{up['id']}"))
    assert sleeper in [process.pid for process in cli.processes()]
    assert not running(cli.processes(), "model_server")
    cli(
        "up",
        neighbour,
        "--sandbox",
        "--name=failing",
        "--run-setup",
        "--set=install.setup.host=false",
        code=5,
    )
    assert cloud(cli)["resources"] == [before]


def test_two_deployments_share_a_key_under_os_login(cli):
    cli("sandbox", "fault", "os-login")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", cli.folder / "own"], check=True)
    recipe = cli.recipe({"tpu": {"type": "v6e-1"}, "ssh": {"key_file": "own"}})
    cli("up", recipe, "--sandbox", "--name=a")
    cli("up", recipe, "--sandbox", "--name=b")
    elsewhere = cli.folder / "b"
    folder = cli.home / "deployments" / cli.records()[1]["id"]
    folder.rename(elsewhere)  # as if it were another machine's
    cli("down", "a", "--force")
    elsewhere.rename(folder)

    assert cloud(cli)["login_keys"] == {}
    assert cli("ssh", "b", "--", "echo", "in").out == "in\n"
    cli("down", "b", "--force")
    assert cloud(cli)["login_keys"] == {}
