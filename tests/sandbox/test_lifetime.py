"""What the sandbox runs on the user's machine, and what it leaves."""

import json
import os
import subprocess

import pexpect
import requests

from tests.support.tools import eventually, need_program

BARE = {"tpu": {"type": "v5e-4"}}


def test_a_recipes_own_commands_run_only_when_asked(cli):
    marker = cli.folder / "ran"
    (cli.folder / "file").touch()
    (cli.folder / "sitecustomize.py").write_text(f"open({str(marker)!r}, 'a').write('env ')")
    install = {"setup": {"host": f"echo host >> {marker}", "runtime": "ls file"}, "files": ["file"]}
    serve = {
        "model": "any/model",
        "launcher": ["sh", "-c", f'echo launcher >> {marker}; exec vllm serve "$@"', "sh"],
    }
    recipe = cli.recipe({**BARE, "install": install, "serve": serve})

    dropped = cli("up", recipe, "--sandbox", "--set", f"env.PYTHONPATH={cli.folder}")
    assert "install.setup, install.files, serve.launcher, env.PYTHONPATH" in dropped.err
    assert not marker.exists()

    cli("up", recipe, "--sandbox", "--run-setup")
    assert marker.read_text() == "host\nlauncher\n"


def test_two_deployments_side_by_side_and_down_leaves_no_process(cli):
    urls = [cli("up", name, "--sandbox").out.strip() for name in ("llama3-v6e", "llama3-instruct-v6e")]
    assert [requests.get(f"{url}/models").json()["data"][0]["id"] for url in urls] == [
        "meta-llama/Llama-3.1-8B",
        "tpu-llama",
    ]
    assert "Name one of" in cli("down", "--force", code=2).err
    cli("ssh", "llama3-v6e", "--", "sh", "-c", "nohup sleep 600 >/dev/null 2>&1 &")

    assert len(cli("down", "--all", "--force", "--json").json["deployments"]) == 2
    assert cli.processes() == []
    assert list(cli.home.glob("sandbox/vms/*")) == []
    assert cli("down", "llama3-v6e", "--json").json["state"] == "deleted"
    assert cli.processes() == []


def test_down_asks_on_a_terminal(cli):
    cli("up", cli.recipe(BARE), "--sandbox")
    for answer, code, state in (("", 1, "ready"), ("y", 0, "deleted")):
        down = cli.on_terminal("down")
        down.expect_exact("[y/N]")
        down.sendline(answer)
        down.expect(pexpect.EOF)
        assert (down.wait(), cli.records()[0]["state"]) == (code, state)


def test_a_deployment_survives_a_restart_of_the_users_machine(cli):
    recipe = cli.recipe(BARE)
    first = cli("up", recipe, "--sandbox", "--json").json
    cli.end_processes()
    eventually(lambda: not cli.processes())

    assert cli("up", recipe, "--sandbox", "--json").json == {**first, "phases": []}
    cli("down", "--force", "--async")
    eventually(lambda: not cli.processes())


def test_real_gcloud_creates_describes_and_deletes(cli):
    program = need_program("gcloud", "the Google Cloud SDK")
    started = cli("sandbox", "start", "--json").json

    def gcloud(*args, code=0):
        argv = [program, "compute", "tpus", *args, "--zone=us-east5-a", "--quiet", "--format=json"]
        done = subprocess.run(argv, env={**os.environ, **started["env"]}, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stderr if code else json.loads(done.stdout or "null")

    gcloud(
        "queued-resources",
        "create",
        "qr",
        "--node-id=node",
        "--accelerator-type=v6e-4",
        "--runtime-version=v2-alpha-tpuv6e",
    )
    eventually(lambda: gcloud("queued-resources", "describe", "qr")["state"]["state"] == "ACTIVE")
    assert gcloud("tpu-vm", "describe", "node")["state"] == "READY"
    assert "not supported when state is ACTIVE" in gcloud("queued-resources", "delete", "qr", code=1)
    gcloud("queued-resources", "delete", "qr", "--force")
    assert "NOT_FOUND" in gcloud("queued-resources", "describe", "qr", code=1)

    assert requests.get(f"{started['endpoint']}/v2/projects/p/locations/-/queuedResources").status_code == 401
    cli("sandbox", "stop")
    assert cli.processes() == []


def test_real_gcloud_creates_describes_and_deletes_an_instance(cli):
    program = need_program("gcloud", "the Google Cloud SDK")
    env = {**os.environ, **cli("sandbox", "start", "--json").json["env"]}

    def gcloud(*args):
        argv = [program, "compute", "instances", *args, "--zone=us-central1-c", "--quiet", "--format=json"]
        done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null")

    (request,) = cli(
        "plan", "qwen3-tpu7x", "--sandbox", "--set=tpu.capacity=reserved", "--set=tpu.reservation=r", "--json"
    ).json["requests"]
    ours = request["body"]
    image = ours["disks"][0]["initializeParams"]
    flags = [
        "--machine-type=tpu7x-standard-4t",
        f"--image={image['sourceImage']}",
        "--maintenance-policy=TERMINATE",
    ]
    flags += [
        "--provisioning-model=RESERVATION_BOUND",
        "--max-run-duration=4h",
        "--instance-termination-action=DELETE",
    ]
    flags += ["--reservation-affinity=specific", "--reservation=r", "--scopes=cloud-platform"]
    gcloud(
        "create",
        "theirs",
        *flags,
        f"--boot-disk-size={image['diskSizeGb']}GB",
        "--boot-disk-type=hyperdisk-balanced",
    )
    theirs = gcloud("describe", "theirs")

    assert theirs["status"] == "RUNNING"
    for part in ("scheduling", "reservationAffinity", "serviceAccounts"):
        assert theirs[part] == ours[part]
    for key, value in image.items():
        assert theirs["disks"][0]["initializeParams"][key].endswith(value)
    gcloud("delete", "theirs")
    assert cli("sandbox", "status", "--json").json["resources"] == []
