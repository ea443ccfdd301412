"""The agent's entry point: `agent.pyz OPERATION DEPLOYMENT`, with the request on stdin."""

import contextlib
import json
import os
import select
import shutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import (
    applied,
    blobs,
    checkpoint_store,
    cluster,
    controller,
    gateway,
    gauges,
    guard,
    inputs,
    job_tpu,
    jobs,
    machine,
    secrets,
    servers,
    steps,
)
from .layout import Layout, locked, read_json, write_json
from .limits import FOLLOWER_FILE
from .logs import LogReader
from .messages import ApplyRequest, HttpReply, StatusReport
from .protocol import MARKER, VERSION, AgentError, Group, Json, TaskResult
from .tasks import Task
from .worker import Worker


def _reply(reply: Mapping[str, object]) -> None:
    _output(MARKER + json.dumps(reply).encode() + b"\n")


def _output(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _status(layout: Layout, request: Json) -> StatusReport:
    disk = shutil.disk_usage(layout.root)
    return {
        "root": str(layout.root),
        "disk": {"free_bytes": disk.free, "total_bytes": disk.total},
        "watchdog": guard.report(layout),
        "steps": {task.name: task.state() for task in Task.all(layout, "steps")},
        "servers": {task.name: servers.state_of(task) for task in Task.all(layout, "servers")},
        "cluster": cluster.task_of(layout).state(),
        "gateway": gateway.task_of(layout).state(),
        "routes": read_json(layout.routes, None),
        "commands": {task.name: (task.spec() or {}).get("argv") for task in Task.all(layout, "servers")},
        "jobs": job_tpu.open_jobs(layout),
    }


def _due_steps(layout: Layout, request: Json) -> Json:
    return {"names": list(steps.stale(layout, request["steps"]))}


def _uploads(layout: Layout, request: Json) -> Json:
    """Return the folder to send the recipe's files to, or None if the VM has them."""
    if "files" not in steps.stale(layout, request["steps"]):
        return {"folder": None}
    Task(layout, "steps", "files").stop()
    shutil.rmtree(layout.uploads, ignore_errors=True)
    layout.uploads.mkdir()
    return {"folder": str(layout.uploads)}


def _apply(layout: Layout, request: ApplyRequest) -> Json:
    machine.outlive_logout()
    job_tpu.keep(layout)
    if request["worker"]:
        (layout.root / FOLLOWER_FILE).touch()
    if request.get("only"):
        secrets.add_missing(layout, request["secret_values"])
    else:
        secrets.update(layout, request["secret_names"], request["secret_values"])
    for path, value in ((layout.surroundings, request["surroundings"]), (layout.recipe, request["recipe"])):
        if read_json(path, None) != value:
            write_json(path, value)
    return {"started": steps.apply(layout, request["steps"], request.get("only"))}


def _forget_step(layout: Layout, request: Json) -> Json:
    task = Task(layout, "steps", request["name"])
    task.stop()
    shutil.rmtree(task.folder, ignore_errors=True)
    return {}


def _holders(layout: Layout, request: Json) -> Json:
    from .holders import holders

    redact = secrets.Redactor(secrets.load(layout).values())
    return {"holders": [redact(holder) for holder in holders()]}


def _facts(layout: Layout, request: Json) -> Json:
    from .facts import read

    return read(layout, request)


def _serve(layout: Layout, request: Json) -> Json:
    return {
        "started": servers.ensure(layout, request["servers"], request["restart"], request.get("keep", ()))
    }


def _stop(layout: Layout, request: Json) -> Json:
    servers.stop_all(layout)
    cluster.stop(layout)
    return {}


def _leave(layout: Layout, request: Json) -> Json:
    """End and remove all that this deployment put on a VM that stays, and nothing else."""
    for task in [*Task.all(layout, "steps"), *Task.all(layout, "jobs"), *Task.all(layout, "gateway")]:
        task.stop()
    _stop(layout, request)
    for folder in filter(os.path.ismount, read_json(layout.mounts, [])):
        machine.succeeds(machine.as_root(["umount", "-l", folder]))
    layout.secrets.unlink(missing_ok=True)
    shutil.rmtree(layout.root, ignore_errors=True)
    if layout.root.exists():  # a container's files are root's
        machine.succeeds(machine.as_root(["rm", "-rf", "--one-file-system", "--", str(layout.root)]))
    return {}


def _request(layout: Layout, request: Json) -> HttpReply:
    server = Task(layout, "servers", request["server"])
    return servers.request(server, request["path"], request["body"], request["timeout"])


def _frozen(layout: Layout, request: Json) -> Json:
    return {"text": layout.frozen.read_text() if layout.frozen.exists() else None}


def _log_tail(layout: Layout, request: Json) -> Json:
    reader = LogReader(Task(layout, request["group"], request["name"]).log)
    return {"text": reader.tail(request["tail"]).decode(errors="replace")}


def _logs(layout: Layout, request: Json) -> None:
    reader = LogReader(Task(layout, request["group"], request["name"]).log)
    _reply({})
    _output(reader.tail(request["tail"]))
    # Stdin becomes readable when the caller hangs up.
    while request["follow"] and not select.select([0], [], [], 0.2)[0]:
        _output(reader.more())


def _tunnel(layout: Layout, request: Json) -> None:
    from .mux import LinkLost, Multiplexer

    machine.allow_many_files()
    _reply({})
    with contextlib.suppress(LinkLost):
        Multiplexer(0, 1, patience=120, port=lambda: gateway.front_port(layout, request["port"])).run()


_OPERATIONS: dict[str, Callable[[Layout, Any], Mapping[str, object] | None]] = {
    "status": _status,
    "claim": guard.claim,
    "touch": guard.touch,
    "remember": applied.remember,
    "forget_step": _forget_step,
    "holders": _holders,
    "facts": _facts,
    "applied": applied.read,
    "news": applied.news,
    "take_turn": applied.take_turn,
    "end_job": job_tpu.end_job,
    "uploads": _uploads,
    "due_steps": _due_steps,
    "apply": _apply,
    "serve": _serve,
    "due_servers": servers.due,
    "adopt": servers.adopt,
    "answered": servers.answered,
    "gateway": gateway.ensure,
    "exposure": gateway.exposure,
    "stop": _stop,
    "leave": _leave,
    "request": _request,
    "reject_server": servers.reject,
    "frozen": _frozen,
    "cluster": cluster.ensure,
    "cluster_token": cluster.token,
    "missing_blobs": blobs.missing,
    "put_blobs": blobs.put,
    "missing_inputs": inputs.missing,
    "put_inputs": inputs.put,
    "hold_checkpoint": checkpoint_store.hold,
    "read_checkpoint": checkpoint_store.read,
    "job_output": jobs.output,
    "job_files": jobs.files,
    "stop_job": jobs.stop,
    "gauges": gauges.read,
    "start_job": jobs.start,
    "job": jobs.state,
    "job_file": jobs.read,
    "remove_job": jobs.remove,
    "service": controller.ask,
    "service_logs": controller.logs,
    "log_tail": _log_tail,
    "logs": _logs,
    "tunnel": _tunnel,
}
_ONE_AT_A_TIME = (
    "uploads",
    "apply",
    "serve",
    "stop",
    "reject_server",
    "start_job",
    "gateway",
    "cluster",
    "cluster_token",
    "take_turn",
    "remember",
    "end_job",
)
_BODIES: dict[Group, Callable[[Worker], TaskResult | None]] = {
    "steps": steps.perform,
    "servers": servers.supervise,
    "cluster": cluster.supervise,
    "gateway": gateway.supervise,
    "jobs": jobs.perform,
}


def main() -> None:
    operation, deployment, *rest = sys.argv[1:]
    layout = Layout(deployment)
    os.environ.pop("SSH_CONNECTION", None)  # to the watchdog, it marks a person's command
    if operation == "task":
        group = next(group for group in _BODIES if group == rest[0])
        Worker(Task(layout, group, rest[1])).work(_BODIES[group])
        os._exit(0)  # without waiting for download threads that are stuck on the network
    with contextlib.suppress(BrokenPipeError):
        # Starting Python costs more than most operations, so a session answers one after another.
        while line := sys.stdin.buffer.readline():
            _answer(layout, operation, line)
            if operation != "session":
                return


def perform(layout: Layout, operation: str, request: Json) -> Mapping[str, object] | None:
    layout.prepare()
    with locked(layout.lock) if operation in _ONE_AT_A_TIME else contextlib.nullcontext():
        applied.require_turn(layout, request)
        return _OPERATIONS[operation](layout, request)


def _answer(layout: Layout, operation: str, line: bytes) -> None:
    try:
        request = json.loads(line)
        operation = request.get("operation", operation)
        if request["protocol"] != VERSION:
            raise AgentError(f"The agent speaks protocol {VERSION}, not {request['protocol']}.")
        reply = perform(layout, operation, request)
    except AgentError as error:
        reply = {"error": error.to_json()}
    except BrokenPipeError:
        raise
    except Exception as error:
        text = secrets.Redactor(secrets.load(layout).values())(f"{type(error).__name__}: {error}")
        reply = {"error": AgentError(f"On the VM: {text}.").to_json()}
    if reply is not None:
        _reply(reply)
