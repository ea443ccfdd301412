"""Several servers, the gateway and `expose` on a VM with OpenSSH and Python 3.10."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import requests

from tests.support.cli import Cli, read_until
from tests.support.project import MODEL
from tests.support.tools import eventually, free_port, is_listening
from tpuctl.deployment.serving import certificates

pytestmark = pytest.mark.usefixtures("shared_tools")


def recipe(project, *names, **rest):
    serve = [{"model": MODEL, "name": name, "chips": 1, "port": free_port()} for name in names]
    install = {"method": "none", "check_devices": False}
    return project.cli.recipe({"tpu": {"type": "v6e-4"}, "install": install, "serve": serve, **rest})


def facts(url, name):
    return requests.get(url.replace("/v1", "/facts"), params={"model": name}, timeout=60).json()


def load(cli, name, *more, **how):
    return cli("models", "load", MODEL, "--as", name, f"--set=port={free_port()}", *more, **how)


def test_loading_and_unloading_leave_the_others_alone(project, cli):
    path, cli.env["MINE"] = recipe(project, "a", secrets=["MINE"]), "first"
    url = cli("up", path).out.strip()
    first = facts(url, "a")
    assert not any("tpuctl_gateway" in line for line in project.command_lines())

    load(cli, "b", "--chips=2", env={"MINE": "second"})
    failed = load(cli, "c", "--set=args.crash=1", "--skip-checks", code=5)
    assert "the real cause" in failed.err and "c is not loaded" in failed.err
    assert "needs 2 free chips" in load(cli, "c", "--chips=2", code=2).err
    second = facts(url, "b")
    assert [(one["env"]["TPU_VISIBLE_CHIPS"], one["env"]["TPU_PROCESS_PORT"]) for one in (first, second)] == [
        ("0", "8476"),
        ("2,3", "8478"),
    ]
    assert second["argv"][second["argv"].index("--tensor-parallel-size") + 1] == "2"
    assert second["env"]["MINE"] == "first"
    assert cli("status", "--json").json["state"] == "ready"
    assert cli("up", path, "--json").json["models"] == ["a", "b"]
    assert [facts(url, name)["pid"] for name in "ab"] == [first["pid"], second["pid"]]

    go = project.home / "go"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            requests.post, f"{url}/completions", json={"model": "a", "wait_for": str(go)}, timeout=120
        )
        eventually(go.with_suffix(".waiting").exists)
        unload = cli.start("models", "unload", "a")
        read_until(unload, "requests running: 1")
        assert requests.post(f"{url}/completions", json={"model": "a"}, timeout=60).status_code == 404
        go.touch()
        assert (running.result().status_code, unload.wait()) == (200, 0)
    assert not is_listening(int(first["argv"][-1]))
    assert facts(url, "b")["pid"] == second["pid"]

    load(cli, "d", "--chips=2")
    assert cli("restart", "--json").json["models"] == ["b", "d"]
    project.cloud.preempt()
    again = cli("up", path, "--json")
    assert again.json["models"] == ["b", "d"] and "a stays unloaded" in again.err
    assert facts(again.json["url"], "d")["env"]["TPU_VISIBLE_CHIPS"] == "0,1"


def test_expose(project, cli, tmp_path):
    path, port = recipe(project, "a"), free_port()
    cli("up", path, "--no-tunnel")
    assert "--allow" in cli("expose", code=2).err
    assert "--allow-world" in cli("expose", "--allow=0.0.0.0/1,128.0.0.0/1", code=2).err
    project.cloud.fault("firewall-forbidden")
    assert "securityAdmin" in cli("expose", "--allow=203.0.113.7", f"--port={port}", code=3).err
    assert not is_listening(port)
    project.cloud.clear_faults()

    exposed = cli("expose", "--allow=203.0.113.7", f"--port={port}", "--json").json
    key, trusted = exposed["api_key"], exposed["certificate"]

    def status(key, trusted=trusted):
        headers = {"Authorization": f"Bearer {key}"}
        url = f"{exposed['exposed_url']}/completions"
        return requests.post(
            url, json={"model": "a"}, headers=headers, verify=trusted, timeout=60
        ).status_code

    assert (status(key), status("")) == (200, 401)
    (rule,) = project.cloud.cloud.firewalls.values()
    assert (rule["targetTags"], rule["sourceRanges"]) == (
        project.node.spec["node"]["tags"],
        ["203.0.113.7/32"],
    )
    stored = b"".join(
        p.read_bytes() for folder in (cli.home, project.root) for p in folder.rglob("*") if p.is_file()
    )
    assert key.encode() not in stored and hashlib.sha256(key.encode()).hexdigest().encode() in stored
    assert cli("expose", "--allow=10.0.0.0/8", "--json").json["api_key"] is None

    (tmp_path / "other").mkdir()
    other = Cli(tmp_path / "other", **{**cli.env, "TPUCTL_HOME": str(tmp_path / "other" / "home")})
    other("attach", "demo")
    new_key = other("expose", "--rotate-key", "--json").json["api_key"]
    cli("restart")
    assert (status(key), status(new_key)) == (401, 200)

    project.cloud.fault("firewall-forbidden")
    lost_key, new_key = new_key, cli("expose", "--rotate-key", "--json").json["api_key"]
    project.cloud.clear_faults()
    cli("expose")
    assert status(lost_key) == 401

    project.cloud.preempt()
    assert "It is now exposed at" in cli("up", path, "--no-tunnel").err
    assert status(new_key) == 200
    for name, text in zip(
        ("own.crt", "own.key"), certificates.generate("own", ["127.0.0.1"], datetime.now(UTC)), strict=True
    ):
        (tmp_path / name).write_text(text)
    cli("expose", "--cert=own.key", "--key=own.key", code=2)
    cli("expose", "--cert=own.crt", "--key=own.key")
    assert status(new_key, tmp_path / "own.crt") == 200

    other("attach", "demo")
    other("expose", "--rotate-key")
    project.cloud.preempt()
    assert "has changed its key" in cli("up", path, "--no-tunnel").err
    assert not is_listening(port)
    cli("expose", "--allow=10.0.0.0/8", f"--port={port}")
    cli("expose", "--stop")
    assert (is_listening(port), project.cloud.cloud.firewalls) == (False, {})


@pytest.mark.parametrize("health", ["/", "/missing"])
def test_any_command(project, cli, health):
    server = {"engine": "command", "command": 'python3 -m http.server "$PORT" -b "$HOST"', "health": health}
    path = cli.recipe(
        {"tpu": {"type": "v6e-1"}, "install": {"method": "none"}, "serve": {**server, "port": project.port}}
    )
    if health == "/":
        checks = cli("smoke", path, "--json", "--", sys.executable, "-c", "").json["checks"]
        assert [c["name"] for c in checks if c["status"] == "pass"] == ["up", "health", "command", "down"]
    else:
        assert "not ready within" in cli("up", path, "--set=limits.ready=5s", code=5).err
