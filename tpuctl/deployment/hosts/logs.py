"""Reading the logs that are on the VM."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tpuctl import masking
from tpuctl.agent.messages import StatusReport
from tpuctl.agent.protocol import TaskState
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import crashes
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.state import transitions

SAVED_LINES = 5000
FOLDER = "logs"


@dataclass(frozen=True)
class LogSource:
    group: str
    name: str

    @property
    def label(self) -> str:
        if self.group == "servers":
            return "server"
        return "weights" if self.name.startswith("weights-") else self.name


def tasks(status: StatusReport) -> dict[LogSource, TaskState]:
    """Return the state of each step, and then of each server."""
    steps = {LogSource("steps", name): state for name, state in status["steps"].items()}
    return steps | {LogSource("servers", name): state for name, state in status["servers"].items()}


def sources(status: StatusReport) -> list[LogSource]:
    single = {
        LogSource("cluster", "ray"): status["cluster"],
        LogSource("gateway", "gateway"): status["gateway"],
    }
    servers_first = sorted(tasks(status), key=lambda source: source.group != "servers")
    return servers_first + [source for source, state in single.items() if state["status"] != "absent"]


def choose(vm: Vm, step: str | None, server: str | None = None) -> LogSource:
    """Return a step's log. With no `step`: that of one that failed or runs, else the server's."""
    status = vm.agent.status()
    states = tasks(status)
    found = [one for one in sources(status) if one.group != "servers" or server in (None, one.name)]
    found.sort(key=lambda source: states.get(source, {}).get("status") != "failed")
    if step:
        matching = [source for source in found if source.label == step]
    else:
        steps = [s for s in found if s.group == "steps"]
        failed = [s for s in steps if states[s]["status"] == "failed"]
        busy = [s for s in steps if states[s]["status"] == "running" and not states[s]["waiting"]]
        matching = (
            failed or busy or [s for label in ("server", "ray", "install") for s in found if s.label == label]
        )
    if not matching:
        labels = ", ".join(source.label for source in found)
        raise UsageError(
            f"The VM has no log of {step or 'a server'}.", f"It has: {labels}." if found else None
        )
    return matching[0]


def read(vm: Vm, source: LogSource, tail: int | None, follow: bool = False) -> Iterator[str]:
    if tail is not None and not follow:  # without starting a process on the VM
        yield from vm.agent.log_tail(source.group, source.name, tail).split("\n")[:-1]
        return
    yield from vm.agent.logs(source.group, source.name, tail, follow).lines()


def of_all_hosts(streams: Mapping[str, Iterator[str]], follow: bool) -> Iterator[str]:
    """Yield each line behind its host's name: host after host, or with `follow` as they come."""
    if not follow:
        yield from (f"[{worker}] {line}" for worker, stream in streams.items() for line in stream)
        return
    lines: queue.Queue[str | None] = queue.Queue(1000)

    def copy(worker: str) -> None:
        try:
            for line in streams[worker]:
                lines.put(f"[{worker}] {line}")
        except TpuctlError as error:
            lines.put(f"[{worker}] {error.message}")
        lines.put(None)

    for worker in streams:
        threading.Thread(target=copy, args=(worker,), daemon=True).start()
    for _ in streams:
        yield from iter(lines.get, None)


def save(deployment: Deployment, seconds: float) -> Path | None:
    """Keep the logs on this machine, as far as that is possible in the time."""
    folder = deployment.folder / FOLDER
    vm = Vm(deployment, 0, timeout=seconds)

    def fetch() -> None:
        with contextlib.suppress(TpuctlError, OSError):
            found = sources(vm.agent.status(seconds))
            crashes.note(deployment, vm.agent.news())
            for source in found:
                is_only = [other.label for other in found].count(source.label) == 1
                text = masking.masked("".join(f"{line}\n" for line in read(vm, source, SAVED_LINES)))
                folder.mkdir(exist_ok=True)
                (folder / f"{source.label if is_only else source.name}.log").write_bytes(text.encode())
            if deployment.record.service:
                controller = Controller(deployment, vm)
                for name, text in controller.saved_logs(seconds).items():
                    (folder / Path(name).name).write_bytes(masking.masked(text).encode())
                if report := controller.report(seconds):
                    deployment.apply(transitions.note_service_report, report)
                # Last, since a replica that hangs takes all the time that is left.
                of_all = {"replica": None, "step": None, "model": None, "worker": "0"}
                lines = controller.logs({**of_all, "tail": SAVED_LINES, "follow": False})
                text = masking.masked("".join(f"{line}\n" for line in lines))
                (folder / "replicas.log").write_bytes(text.encode())

    if deployment.record.hosts and deployment.record.hosts[0].host_key:
        fetching = threading.Thread(target=fetch, daemon=True)
        fetching.start()
        fetching.join(seconds)
        vm.close()
    return folder if folder.exists() else None
