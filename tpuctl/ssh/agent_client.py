"""Calling the agent on the VM, and putting it there first if need be."""

import functools
import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tpuctl import agent
from tpuctl.agent.protocol import MARKER, VERSION, Failure, Json
from tpuctl.errors import (
    FlagsRefusedError,
    InstallError,
    ModelAccessError,
    OvertakenError,
    ServerError,
    SshError,
    TpuctlError,
)
from tpuctl.ssh.connection import Connection
from tpuctl.ssh.process import RemoteProcess
from tpuctl.ssh.transfer import put_bytes

_ERRORS: dict[str, type[TpuctlError]] = {
    "server": ServerError,
    "model_access": ModelAccessError,
    "flags": FlagsRefusedError,
    "overtaken": OvertakenError,
}
_NO_SUCH_SCRIPT = 2


@dataclass
class Answer:
    reply: Json
    process: RemoteProcess  # still streaming, for `logs` and `tunnel`
    streamed: bytes  # what has come after the reply so far

    def lines(self) -> Iterator[str]:
        """Yield what is streamed, line by line, until it ends."""
        self.process.drain_errors(lambda _: None)
        pending = self.streamed
        try:
            while True:
                *lines, pending = pending.split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
                if not (data := self.process.read()):
                    break
                pending += data
            self.process.wait()
        finally:
            self.process.close()


@functools.cache
def _sources(folder: str) -> dict[str, str]:
    """Return the text of each module in `agent` or `gateway`, by its name."""
    files = sorted(Path(agent.__file__).parent.with_name(folder).glob("*.py"))
    return {file.stem: file.read_text("utf-8") for file in files}


def preload() -> None:
    """Read now all files that are sent to VMs, so that a later upgrade of tpuctl cannot mix in its own."""
    _sources("agent")
    _sources("gateway")


def package(entry: str, modules: Iterable[str], more: Mapping[str, str] | None = None) -> bytes:
    """Return these modules of the agent as a zip that Python can run.

    The same sources give the same bytes.
    """
    sources = {f"tpuctl_agent/{module}.py": _sources("agent")[module] for module in modules}
    sources["__main__.py"] = f"from tpuctl_agent.{entry} import main\nmain()\n"
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as zipped:
        for name, source in {**sources, **(more or {})}.items():
            zipped.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return data.getvalue()


@functools.cache
def archive() -> bytes:
    gateway = {f"tpuctl_gateway/{module}.py": text for module, text in _sources("gateway").items()}
    modules = [module for module in _sources("agent") if module != "launch"]
    return package("main", modules, {**gateway, "__main__.py": _sources("agent")["launch"]})


def error_from(failure: Failure) -> TpuctlError:
    return _ERRORS.get(failure["kind"], InstallError)(
        failure["message"], failure["hint"], cause=failure.get("cause")
    )


def command(operation: str, deployment: str) -> list[str]:
    # Named for its content: two releases of tpuctl can work on one VM.
    digest = hashlib.sha256(archive()).hexdigest()[:12]
    return ["python3", f".tpuctl/agent-{digest}.pyz", operation, deployment]


def encode(request: Json) -> bytes:
    """Return a request as the line for the agent's stdin, where no process list shows it."""
    return json.dumps({"protocol": VERSION, **request}).encode() + b"\n"


def ask(connection: Connection, deployment: str, operation: str, request: Json, timeout: float) -> Answer:
    argv = command(operation, deployment)
    for uploaded in (False, True):
        errors = bytearray()
        with connection.guard(timeout):
            process = connection.start(argv)
            process.drain_errors(errors.extend)
            process.write(encode(request))
            if answer := _read_answer(process):
                return answer
            status = process.wait()
        if status != _NO_SUCH_SCRIPT or uploaded:
            break
        put_bytes(connection, archive(), argv[1])
    raise InstallError(
        f"tpuctl's agent exited with status {status} on the VM.",
        "It needs python3, version 3.10 or later.",
        log=errors.decode(errors="replace").splitlines()[-15:],
    )


class AgentProcess:
    """One process of the agent, for any number of operations that have a single reply."""

    def __init__(self, connection: Connection, deployment: str) -> None:
        self.connection = connection
        self._deployment = deployment
        self._process: RemoteProcess | None = None

    def call(self, operation: str, request: Json, timeout: float) -> Json:
        request = {**request, "operation": operation}
        process = self._process
        self._process = None  # not reused after a failure, when a late reply may be on its way
        answer = None
        if process:
            with self.connection.guard(timeout):
                process.write(encode(request))
                answer = _read_answer(process)
        answer = answer or ask(self.connection, self._deployment, "session", request, timeout)
        self._process = answer.process
        return answer.reply


def _read_answer(process: RemoteProcess) -> Answer | None:
    received = bytearray()
    while data := process.read():
        received += data
        if b"\n" not in data:
            continue
        line, complete, rest = received.partition(MARKER)[2].partition(b"\n")
        if not complete:
            continue
        try:
            reply = json.loads(line)
        except ValueError:
            raise SshError("The agent's reply was garbled by other output of the VM's login shell.") from None
        if "error" in reply:
            process.close()
            raise error_from(reply["error"])
        return Answer(reply, process, bytes(rest))
    return None
