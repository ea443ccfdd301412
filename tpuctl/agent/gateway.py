"""Running the gateway, and telling it what to serve. It is the one part that needs a library."""

import contextlib
import http.client
import json
import os
import random
import socket
import sys
import time

from . import secrets
from .layout import Layout, read_json, write_json, write_private
from .machine import allow_many_files, succeeds
from .messages import GatewayReply, GatewayRequest
from .protocol import AgentError, Json, TaskResult
from .tasks import Task
from .worker import Worker, describe_exit

_AIOHTTP = "aiohttp==3.14.5"
_HAS_AIOHTTP = "import aiohttp; assert (3, 13) <= tuple(map(int, aiohttp.__version__.split('.')[:2])) < (4,)"
_START_SECONDS = 600
_STEADY_SECONDS = 5
_CLOSED_FILE = "closed-until.json"


def task_of(layout: Layout) -> Task:
    return Task(layout, "gateway", "gateway")


def exposure(layout: Layout, request: Json) -> Json:
    """Return the last exposure that any machine set, or nothing on a new VM."""
    return dict(read_json(layout.root / "exposure.json", {}))


def front_port(layout: Layout, default: int) -> int:
    """Return the port that the tunnel leads a new connection to. It is 0 while the one server drains."""
    is_closed = time.time() < read_json(layout.root / _CLOSED_FILE, 0)
    return 0 if is_closed else int(read_json(layout.front, default))


def ensure(layout: Layout, request: GatewayRequest) -> GatewayReply:
    """Route requests to these models, through a gateway if there are several ports or a public side."""
    task = task_of(layout)
    models = request["models"]
    if tls := request.get("tls"):
        write_private(layout.root / "tls.pem", tls)
    if "exposure" in request:
        write_json(layout.root / "exposure.json", {"exposure": request["exposure"]})
    public = exposure(layout, {}).get("exposure")
    ports = {model["port"] for model in models.values()}
    write_json(layout.routes, list(models))
    (layout.root / _CLOSED_FILE).unlink(missing_ok=True)
    for model in models.values():
        if seconds := model.get("closed_for"):
            model["closed_until"] = time.time() + seconds
    if not public:
        (layout.root / "tls.pem").unlink(missing_ok=True)
    # One that is no longer needed stays for as long as streams may be passing through it.
    if not (public or len(ports) > 1 or (request["keep"] and task.alive())):
        write_json(layout.front, next(iter(ports), 0))  # nothing listens on port 0
        if closed := [model["closed_until"] for model in models.values() if "closed_until" in model]:
            write_json(layout.root / _CLOSED_FILE, max(closed))
        if task.folder.exists():
            task.stop()
        return {"port": None, "running": {}, "requests": None}
    config = {
        "models": models,
        "server_key": secrets.load(layout).get("VLLM_API_KEY"),
        "public": public and {**public, "tls": str(layout.root / "tls.pem")},
    }
    write_json(layout.root / "gateway.json", config)
    if task.state()["status"] != "running":
        task.start({"port": _free_port()}, "")
    reply = _reload(task)
    write_json(layout.front, task.spec()["port"])
    return {"port": task.spec()["port"], "running": reply["running"], "requests": reply.get("requests")}


def supervise(worker: Worker) -> TaskResult:
    from .environment import tool

    paths = [os.path.abspath(sys.argv[0]), os.environ.get("PYTHONPATH", "")]
    if not succeeds([sys.executable, "-c", _HAS_AIOHTTP]):
        paths.insert(0, str(tool(worker, _AIOHTTP)))
    allow_many_files()
    argv = [sys.executable, "-m", "tpuctl_gateway", str(worker.layout.root / "gateway.json")]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    quick_exits = 0
    while quick_exits < 3:
        worker.progress("")
        started = time.monotonic()
        status = worker.run([*argv, str(worker.task.spec()["port"])], env, cwd=worker.task.folder)
        quick_exits = quick_exits + 1 if time.monotonic() - started < _STEADY_SECONDS else 0
        time.sleep(0.5)
    raise AgentError(f"The gateway {describe_exit(status)}.", kind="server")


def _reload(task: Task) -> Json:
    deadline = time.monotonic() + _START_SECONDS
    while (state := task.state())["status"] == "running" and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", task.spec()["port"], timeout=30)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("POST", "/tpuctl/reload")
            reply: Json = json.load(connection.getresponse())
            if reply["problem"]:
                raise AgentError(reply["problem"], "Choose another with --port.", kind="server")
            return reply
        time.sleep(0.05)
    reason = state["error"]["message"] if "error" in state else "The gateway does not answer."
    raise AgentError(reason, "Look with: tpuctl logs <id> --step gateway", kind="server")


def _free_port() -> int:
    """Return a free port below those that the kernel hands out, so that it is still free after a crash."""
    for port in random.sample(range(30000, 32000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AgentError("The VM has no free port for the gateway.", kind="server")
