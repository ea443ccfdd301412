"""Jobs: tasks that run once, beside the servers, and are kept until they are collected."""

import importlib
import re
import shutil

from .layout import Layout
from .machine import allow_many_files
from .protocol import AgentError, Json
from .runtime import Runtime
from .tasks import Task
from .worker import Worker, require_success

_KINDS = {"beside_server": ("jobs", "run_beside_server"), "save_cache": ("compile_cache", "save")}


def start(layout: Layout, request: Json) -> Json:
    """Starting it again does nothing, so a request whose answer was lost can be repeated."""
    task = Task(layout, "jobs", request["name"])
    if task.state()["status"] == "absent":
        task.folder.mkdir(parents=True, exist_ok=True)
        for name, text in request.get("files", {}).items():
            (task.folder / name).write_text(text, encoding="utf-8")
        task.start(request["spec"], "")
    return {}


def state(layout: Layout, request: Json) -> Json:
    return dict(Task(layout, "jobs", request["name"]).state())


def read(layout: Layout, request: Json) -> Json:
    path = Task(layout, "jobs", request["name"]).folder / request["file"]
    if not path.is_file():
        raise AgentError(f"The job left no {path.name}.", kind="server")
    return {"text": path.read_text(encoding="utf-8")}


def remove(layout: Layout, request: Json) -> Json:
    task = Task(layout, "jobs", request["name"])
    task.stop()
    shutil.rmtree(task.folder, ignore_errors=True)
    return {}


def perform(worker: Worker) -> Json:
    spec = worker.task.spec()
    module, function = _KINDS[spec["kind"]]
    worker.progress("")
    result: Json = getattr(importlib.import_module(f"{__package__}.{module}"), function)(worker, spec)
    return result


def run_beside_server(worker: Worker, spec: Json) -> Json:
    """A client of the server, in the server's own container image or environment, and off the chips."""
    server = Task(worker.layout, "servers", spec["server"]).spec()
    allow_many_files()
    key = {"OPENAI_API_KEY": worker.env["VLLM_API_KEY"]} if "VLLM_API_KEY" in worker.env else {}
    worker.env |= {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1", "PYTHONUNBUFFERED": "1", **key}

    def watch(line: str) -> None:
        if match := re.search(spec["progress"], line):
            worker.progress(match[0])

    runtime = Runtime.made_by(worker, server["uses"])
    require_success(spec["what"], runtime.run(spec["argv"], paths=server["paths"], on_line=watch))
    return {}
