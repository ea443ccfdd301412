"""Starting, supervising, probing and stopping the model servers."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import chips, docker, huge_pages, secrets
from .layout import Layout, read_json, write_json, write_private
from .limits import SERVER_MARK
from .machine import allow_many_files
from .messages import HttpReply
from .protocol import RESTART_NOTE, AgentError, Json, ServerSpec, TaskResult, TaskState, fingerprint
from .runtime import Runtime
from .tasks import Task
from .worker import Worker, describe_exit

_HEALTH_SECONDS = 5
_RESTARTS = 3
_CRASHES_KEPT = 50
_STEADY_SECONDS = 3 * 3600  # longer than any compile: after it, earlier crashes are forgotten
_ANSWERED_FILE = "answered.json"  # the run that has answered a real request
_ADOPTED_FILE = "adopted.json"
_UNANSWERED_FILE = "unanswered"  # its time is that of the first health check that got no answer


def ensure(layout: Layout, specs: list[ServerSpec], restart: bool, keep: Sequence[str] = ()) -> list[str]:
    """Run exactly these servers and those to `keep` as they are. Return the names of those it started."""
    tasks = {spec["name"]: Task(layout, "servers", spec["name"]) for spec in specs}
    for task in Task.all(layout, "servers"):
        if task.name not in [*tasks, *keep]:
            stop(task)
            shutil.rmtree(task.folder)
    due = [spec for spec in specs if restart or not _runs(tasks[spec["name"]], spec)]
    for spec in due:  # all of them first: one may take another's chips or port
        stop(tasks[spec["name"]])
    # As they were asked for: which chips a server gets on this boot is no reason to restart it.
    fingerprints = {spec["name"]: fingerprint_of(layout, spec) for spec in due}
    for spec in chips.place(layout, due):
        _write_files(layout, spec)
        tasks[spec["name"]].start(spec, fingerprints[spec["name"]])
    return list(fingerprints)


def due(layout: Layout, request: Json) -> Json:
    """Return the healthy servers that `ensure` would stop for these specs."""
    specs = {spec["name"]: spec for spec in request["servers"]}
    ending = [
        task
        for task in Task.all(layout, "servers")
        if request["restart"] or not (task.name in specs and _runs(task, specs[task.name]))
    ]
    return {"names": [task.name for task in ending if state_of(task)["healthy"]]}


def adopt(layout: Layout, request: Json) -> Json:
    """Count a running server as started from this spec, after it has loaded or unloaded a model itself."""
    spec = request["spec"]
    task = Task(layout, "servers", request["spec"]["name"])
    _write_files(layout, spec)
    # So that it has the same adapters after a crash.
    write_json(task.folder / "spec.json", {**task.spec(), "argv": spec["argv"], "paths": spec["paths"]})
    write_json(task.folder / _ADOPTED_FILE, {task.state()["run"]: fingerprint_of(layout, spec)})
    return {}


def _runs(task: Task, spec: ServerSpec) -> bool:
    state = task.state()
    if state["status"] != "running" or docker.misses_a_mount(task):
        return False
    adopted = read_json(task.folder / _ADOPTED_FILE, {}).get(state["run"])
    return (adopted or state["fingerprint"]) == fingerprint_of(task.layout, spec)


def _write_files(layout: Layout, spec: ServerSpec) -> None:
    for name, text in spec["files"].items():
        write_private(layout.work / name, text)


def fingerprint_of(layout: Layout, spec: Mapping[str, Any]) -> str:
    """Fingerprint all that a process reads only at its start: its spec, steps, surroundings and secrets."""
    runs = [Task(layout, "steps", name).state().get("run") for name in spec["uses"]]
    return fingerprint(spec, runs, read_json(layout.surroundings, None), secrets.version(layout))


def reject(layout: Layout, request: Json) -> Json:
    """End a server that must not go on answering. It counts as failed, and keeps its log."""
    task = Task(layout, "servers", request["server"])
    stop(task)
    task.fail(request["failure"])
    return {}


def stop_all(layout: Layout) -> None:
    for task in Task.all(layout, "servers"):
        stop(task)


def stop(task: Task) -> None:
    task.stop()
    if task.state().get("result", {}).get("image"):  # a container survives a supervisor that was killed
        docker.remove_container(docker.container_of(task))


def supervise(worker: Worker) -> TaskResult:
    spec: ServerSpec = worker.task.spec()
    runtime = Runtime.made_by(worker, spec["uses"])
    worker.task.update({"result": runtime.to_json()})
    for folder in spec["folders"]:  # a container would make them root's
        Path(folder).mkdir(parents=True, exist_ok=True)
    allow_many_files()
    huge_pages.turn_on(worker.layout)
    crashes = 0
    while True:
        started = time.monotonic()
        ending = f"The server {describe_exit(_run_once(worker, runtime, worker.task.spec()))}"
        # Status 0 is a failure too: vLLM exits that way when its engine dies.
        if read_json(worker.task.folder / _ANSWERED_FILE, None) != worker.task.state()["run"]:
            raise AgentError(f"{ending}.", kind="server")  # it has never worked, so it would only fail again
        _note_crash(worker, ending)
        crashes = 1 if time.monotonic() - started > _STEADY_SECONDS else crashes + 1
        if crashes > _RESTARTS:
            raise AgentError(f"{ending}, and has now crashed {crashes} times in a row.", kind="server")
        pause = 2 ** (crashes - 1)
        worker.log.line(f"{ending}{RESTART_NOTE}{crashes} of {_RESTARTS} in {pause} s.")
        worker.note({"crashes": crashes, "recovering": True, "detail": f"restarting. {ending}"})
        time.sleep(pause)


def _note_crash(worker: Worker, ending: str) -> None:
    path = worker.layout.crashes
    with contextlib.suppress(OSError):
        write_json(path, [*read_json(path, [])[-_CRASHES_KEPT:], {"at": time.time(), "reason": f"{ending}."}])


def _run_once(worker: Worker, runtime: Runtime, spec: ServerSpec) -> int:
    _require_free(spec["port"])
    worker.progress("starting")
    if not spec["phases"]:
        worker.note({"recovering": False})
    ahead = [(name, re.compile(pattern)) for name, pattern in spec["phases"]]

    def watch(line: str) -> None:
        for index, (name, pattern) in enumerate(ahead):
            if pattern.search(line):
                del ahead[: index + 1]
                worker.progress(name)
                if not ahead:
                    worker.note({"recovering": False})
                return

    return runtime.run(spec["argv"], {**spec["env"], SERVER_MARK: "1"}, paths=spec["paths"], on_line=watch)


def _require_free(port: int) -> None:
    """Raise if the port stays in use. What holds it would answer the health check in the server's place."""
    for _ in range(20):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    raise AgentError(f"Port {port} on the VM is in use.", "Choose another with serve.port.", kind="server")


def state_of(task: Task) -> TaskState:
    state = task.state()
    state["healthy"] = False
    with contextlib.suppress(OSError):
        state["silent_seconds"] = int(time.time() - task.log.stat().st_mtime)
    # Until the port has been found free, an answer on it may come from something else.
    if state["status"] == "running" and not state.get("waiting"):
        state["healthy"] = _is_healthy(task, state)
    return state


def _is_healthy(task: Task, state: TaskState) -> bool:
    spec = task.spec()
    unanswered = task.folder / _UNANSWERED_FILE
    try:
        healthy = request(task, spec["health_path"], None, _HEALTH_SECONDS)["status"] == 200
    except AgentError as error:
        has_worked = read_json(task.folder / _ANSWERED_FILE, None) == state["run"]
        if not (error.cause == "engine_hung" and has_worked and spec["health_patience"]):
            return False
        if not unanswered.exists():
            unanswered.touch()
        quiet = min(time.time() - unanswered.stat().st_mtime, state.get("silent_seconds", 0))
        return bool(quiet < spec["health_patience"])
    unanswered.unlink(missing_ok=True)
    return healthy


def answered(layout: Layout, request: Json) -> Json:
    """Record that a server has worked, for one that has no test beyond its health check."""
    task = Task(layout, "servers", request["server"])
    write_json(task.folder / _ANSWERED_FILE, task.state()["run"])
    return {}


def request(task: Task, path: str, body: Json | None, timeout: float) -> HttpReply:
    held = secrets.load(task.layout)
    headers = {"Content-Type": "application/json"}
    if key := held.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key.strip()}"
    connection = http.client.HTTPConnection("127.0.0.1", task.spec()["port"], timeout=timeout)
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        text = response.read(1 << 20).decode(errors="replace")
        if body and response.status == 200:
            with contextlib.suppress(OSError):  # a full disk is not the server's silence
                write_json(task.folder / _ANSWERED_FILE, task.state()["run"], durable=False)
        return {"status": response.status, "text": secrets.Redactor(held.values())(text)}
    except (OSError, http.client.HTTPException) as error:
        cause = "engine_hung" if isinstance(error, TimeoutError) else None
        raise AgentError(f"The server did not answer {path}: {error}.", kind="server", cause=cause) from None
    finally:
        connection.close()
