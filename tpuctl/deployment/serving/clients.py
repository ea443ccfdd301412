"""What a client of a deployment needs: its endpoint, and a local command run against it."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import IO, Any

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import UsageError
from tpuctl.plan import secret_values
from tpuctl.plan.resolved import Resolved, model_pin
from tpuctl.preflight.model_traits import CLASSIFY, EMBED
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Record, ServerRecord

PLACEHOLDER_KEY = "not-needed"
_KEY = "VLLM_API_KEY"
_GRACE_SECONDS = 2
_PIPE_BYTES = 1 << 20  # the most that a pipe holds, so one read empties it


def api_key(deployment: Deployment) -> str | None:
    recipe = deployment.record.effective
    return secret_values.read(recipe, lambda name: deployment.provider.read_secret(name), [], _KEY).get(_KEY)


def served(deployment: Deployment, name: str | None) -> ServerRecord:
    """Return the server with this served name or adapter, or with no name the first."""
    record = deployment.record
    base = record.adapter_bases.get(name or "", name)
    if found := [server for server in record.servers if base in (None, server.name)]:
        return found[0]
    names = ", ".join([*(server.name for server in record.servers), *record.adapter_bases])
    raise UsageError(
        f"{record.name} serves no model{f' called {name}' if name else ''}.",
        f"It has: {names}." if names else "Look with: tpuctl status <id>",
    )


def entry_of(deployment: Deployment, name: str | None) -> Server:
    """Return the running recipe's entry for a served name, or with no name the first."""
    servers = deployment.record.effective.serve
    wanted = served(deployment, name).name if name else servers[0].served_name
    return next(server for server in servers if server.served_name == wanted)


def pooling_route(record: Record) -> str | None:
    """Return the route of the first model, if it embeds or classifies in place of generating text."""
    recipe = record.requested
    task = Resolved.of_record(record, recipe).task_of(recipe.serve[0]) if recipe.serve else None
    return {EMBED: "/v1/embeddings", CLASSIFY: None if record.sandbox else "/classify"}.get(task or "")


def endpoint_variables(deployment: Deployment, url: str, model: str | None = None) -> dict[str, str]:
    server = entry_of(deployment, model)
    tokenizer = server.args.get("tokenizer")
    name = model or server.served_name
    pin = None if tokenizer else deployment.record.pins.get(model_pin(server)[0])
    return {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": PLACEHOLDER_KEY,
        "OPENAI_MODEL": name,
        "TPUCTL_MODEL": name,
        "TPUCTL_TOKENIZER": str(tokenizer or server.label),
        "TPUCTL_TOKENIZER_REVISION": pin.value["commit"] if pin else "main",
    }


def environment(deployment: Deployment, url: str | None, model: str | None = None) -> dict[str, str]:
    """Return a client's variables. The user's OPENAI_API_KEY is replaced, so that the VM never gets it."""
    found = {"TPUCTL_NAME": deployment.record.name}
    if url:
        direct = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        found |= endpoint_variables(deployment, url, model)
        found["OPENAI_API_KEY"] = api_key(deployment) or PLACEHOLDER_KEY
        found |= {"no_proxy": direct, "NO_PROXY": direct}
    return found


def require_program(command: list[str]) -> None:
    if not shutil.which(command[0]):
        hint = "For a shell line, use: -- sh -c '...'" if " " in command[0] else "It runs on this machine."
        raise UsageError(f"There is no program called {command[0]} that can be run.", hint)


def run(argv: Sequence[str], env: dict[str, str], output: IO[str]) -> int:
    """Run a local command on this terminal, and return its status as a shell would.

    Ctrl-C is left to the command. Any other signal ends it.
    """
    return _run(argv, env, output, None, patient=True)


def run_piped(argv: Sequence[str], env: dict[str, str], receive: Callable[[str, bytes], None]) -> int:
    """Run a local command, and give `receive` its "stdout" and "stderr" in pieces. Any signal ends it."""
    with _pipe_to(receive, "stdout") as stdout, _pipe_to(receive, "stderr") as stderr:
        # Python would otherwise keep its output from a pipe until it exits.
        unbuffered = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"), **env}
        return _run(argv, unbuffered, stdout, stderr, patient=False)


@contextlib.contextmanager
def _pipe_to(receive: Callable[[str, bytes], None], stream: str) -> Iterator[int]:
    """Yield a descriptor to write to. What a leftover child writes after the block is not waited for."""
    reading, writing = os.pipe()
    has_ended = threading.Event()

    def copy() -> None:
        with open(reading, "rb", buffering=0) as pipe, selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            is_last = False
            while not is_last:
                is_last = has_ended.is_set()
                if selector.select(0 if is_last else 0.1):
                    if not (data := pipe.read(_PIPE_BYTES)):
                        return
                    receive(stream, data)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    seconds: float | None = _GRACE_SECONDS  # after a signal, a stalled terminal must not delay the teardown
    try:
        yield writing
        seconds = None
    finally:
        os.close(writing)
        has_ended.set()
        copier.join(seconds)


def _run(
    argv: Sequence[str], env: dict[str, str], stdout: IO[str] | int, stderr: int | None, patient: bool
) -> int:
    # On a terminal it must stay in our process group, to read keys and get Ctrl-C.
    group = None if _has_the_terminal() else 0
    process: Future[subprocess.Popen[bytes]] = Future()

    def start() -> None:
        if process.set_running_or_notify_cancel():
            try:
                process.set_result(
                    subprocess.Popen(
                        argv, env={**os.environ, **env}, stdout=stdout, stderr=stderr, process_group=group
                    )
                )
            except Exception as error:
                process.set_exception(error)

    try:
        threading.Thread(target=start).start()  # a signal that landed inside Popen would lose the process
        status = _wait(process.result(), patient)
    except BaseException:
        if not process.cancel():
            _end(process.result(), whole_group=group == 0)
        raise
    return 128 - status if status < 0 else status


def _end(process: "subprocess.Popen[Any]", whole_group: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number) if whole_group else process.send_signal(number)
            process.wait(_GRACE_SECONDS)


def _wait(process: "subprocess.Popen[Any]", patient: bool) -> int:
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt as interrupt:
            if not (patient and type(interrupt) is KeyboardInterrupt and _has_the_terminal()):
                raise


def _has_the_terminal() -> bool:
    """Whether this process is in the foreground, where its children get the same Ctrl-C."""
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
