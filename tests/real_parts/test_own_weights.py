"""A local folder and adapters on their way to a VM with OpenSSH."""

import contextlib
import shutil
from pathlib import Path

import requests

from tests.support.cli import Cli
from tests.support.project import Project, steps_of
from tests.support.storage import FakeStorage
from tests.support.tools import eventually, free_port
from tests.support.weights import adapter_files, model_files, safetensors, save

INSTALL = {"method": "none", "check_devices": False}
LEFT_BEHIND = {"optimizer.pt": b"o", ".env": b"A=1", "train.jsonl": b"{}", "checkpoint-5/config.json": b"{}"}


def served_files(project):
    folder = Path(project.server()["argv"][1])
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def test_an_upload_resumes_sends_only_what_changed_and_stays_its_senders(project, cli):
    files = {**model_files(), "model.safetensors": safetensors({"w": [48, 1 << 20]})}
    folder = save(cli.folder / "tuned", {**files, **LEFT_BEHIND, "credentials.json": b"{}"})
    recipe = project.recipe(INSTALL, {"model": "./tuned"})

    def arrived():
        parts = project.home.glob(".tpuctl/models/*/.tpuctl-incoming/*") if project.cloud.resources else []
        with contextlib.suppress(OSError, LookupError):
            return sum(part.stat().st_size for part in parts)

    killed = cli.start("up", recipe, may_fork=False)
    eventually(lambda: (arrived() or 0) > 4 << 20, pause=0.005)
    killed.kill()
    killed.communicate()
    assert arrived() < 96 << 20

    up = cli("up", recipe, "--json")
    assert (up.json["models"], served_files(project)) == (["tuned"], files)
    assert "upload 0% of 96 MiB" not in up.err
    assert steps_of(cli("up", recipe), "done") == set()

    files["tokenizer.json"] = b'{"version": 2}'
    save(folder, {"tokenizer.json": files["tokenizer.json"]})
    assert "96 MiB, of which under 1 MiB sent" in cli("restart").err
    assert served_files(project) == files

    (cli.folder / "other").mkdir()
    teammate = Cli(cli.folder / "other", **{**cli.env, "TPUCTL_HOME": str(cli.folder / "other/home")})
    teammate("attach", "demo")
    save(folder, {"tokenizer.json": b"{}"})  # the same path, which is not the teammate's to read
    teammate("restart")
    assert served_files(project) == files

    (folder / "model.safetensors").write_bytes(files["model.safetensors"][:-9])
    assert "cut short" in cli("up", recipe, code=2).err
    assert served_files(project) == files


def test_a_bucket_gets_the_folder_once_before_any_tpu_and_then_stands_in_for_it(cli):
    with (
        contextlib.closing(FakeStorage()) as storage,
        contextlib.closing(Project(cli, env=storage.env)) as project,
    ):
        cli.env.update(storage.env)
        files = {**model_files(), "model.safetensors": safetensors({"w": [20, 1 << 20]})}
        folder = save(cli.folder / "tuned", files)
        recipe = project.recipe(INSTALL, {"model": "./tuned"}, cache={"bucket": "gs://caches"})

        def refuse_the_second_chunk(verb, target, headers):
            if headers.get("Content-Range", "").startswith(f"bytes {32 << 20}-"):
                return 403, {}, {"error": {"code": 403, "message": "No."}}
            return None

        storage.intercept = refuse_the_second_chunk
        assert "Cannot upload" in cli("up", recipe, code=3).err
        assert project.cloud.creates == []

        storage.intercept = None
        storage.seen.clear()
        storage.cut_uploads = 1
        cli("up", recipe, "--no-tunnel")
        assert not any(
            headers.get("Content-Range", "").startswith("bytes 0-3355") for *_, headers in storage.seen
        )
        assert served_files(project) == files

        storage.seen.clear()
        cli("up", recipe, "--no-tunnel")
        assert not any(verb == "PUT" for verb, *_ in storage.seen)

        shutil.rmtree(folder)
        project.cloud.preempt()
        cli("up", "demo", "--no-tunnel")
        assert served_files(project) == files


def test_adapters_come_and_go_beside_a_server_that_stays(project, cli, shared_tools):
    project.hub.publish("acme/base", model_files())
    project.hub.publish("acme/sql", adapter_files())
    save(cli.folder / "legal", adapter_files(rank=16))
    save(cli.folder / "wide", adapter_files(rank=64))
    recipe = project.recipe(INSTALL, {"model": "acme/base", "adapters": {"sql": "acme/sql"}})
    assert cli("up", recipe, "--json").json["models"] == ["acme/base", "sql"]
    pid = project.server()["pid"]

    listed = cli("models", "load", "./legal", "--json").json["models"]
    assert [(one["name"], one["adapter_of"], one["state"]) for one in listed[1:]] == [
        ("legal", "acme/base", "ready"),
        ("sql", "acme/base", "ready"),
    ]
    assert "started for at most 16" in cli("models", "load", "./wide", code=2).err
    cli("up", recipe)
    cli("models", "unload", "sql")
    assert (project.server()["pid"], list(project.server()["adapters"])) == (pid, ["legal"])
    assert (Path(project.server()["adapters"]["legal"]) / "adapter_model.safetensors").exists()

    exposed = cli("expose", "--allow=203.0.113.7", f"--port={free_port()}", "--json").json

    def from_outside(route, **body):
        headers = {"Authorization": f"Bearer {exposed['api_key']}"}
        url = exposed["exposed_url"] + route
        return requests.post(url, json=body, headers=headers, verify=exposed["certificate"]).status_code

    assert [from_outside("/completions", model=name) for name in ("legal", "sql", "acme/sql")] == [
        200,
        404,
        404,
    ]
    for route in ("/load_lora_adapter", "/unload_lora_adapter", "/../adapters"):
        assert from_outside(route, model="legal", lora_name="legal", lora_path="/etc") == 404

    with contextlib.suppress(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{project.port}/exit")

    def after_the_crash():
        with contextlib.suppress(requests.ConnectionError):
            return project.server()

    assert list(eventually(after_the_crash)["adapters"]) == ["legal"]
    pid = project.server()["pid"]
    cli("models", "unload", "legal")
    cli("up", "demo")
    cli("models", "load", "acme/sql", "--as", "again")
    assert (project.server()["pid"], list(project.server()["adapters"])) == (pid, ["again"])
