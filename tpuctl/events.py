"""What tpuctl tells whoever is watching: the steps of its work, notices and warnings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

StepStatus = Literal["running", "done", "unchanged", "failed"]
Kind = Literal[
    "notice", "warning",
    "checks", "tpu", "key", "ssh", "limits", "setup", "ray", "server", "first-completion", "cache", "tunnel",
    "gateway", "firewall", "load", "drain", "unload", "stop", "files", "environment", "probe", "benchmark",
    "delete", "inputs", "checkpoint", "rows", "batch-input", "address", "replica", "upload",
]  # fmt: skip


@dataclass(frozen=True)
class Event:
    """A notice, a warning, or the latest state of a step. `text` and `title` are for people only."""

    kind: Kind
    text: str = ""
    title: str = ""  # of a step
    status: StepStatus | None = None  # None unless it is a step
    stage: str | None = None  # within a step that has several, such as `queued` or `compiling`
    deployment: str | None = None  # its id, once there is one
    sandbox: bool = False


Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """An `Emit` for work that nobody watches."""


@dataclass
class Step:
    """One line of the checklist, while it runs."""

    emit: Emit
    kind: Kind
    title: str
    outcome: str = ""
    changed: bool = True
    failed: bool = False  # though nothing was raised

    def progress(self, text: str, stage: str | None = None) -> None:
        self.emit(Event(self.kind, text, self.title, "running", stage))

    def end(self, status: StepStatus, text: str = "") -> None:
        self.emit(Event(self.kind, text, self.title, status))


@contextmanager
def step(emit: Emit, kind: Kind, title: str) -> Iterator[Step]:
    """Run a block as one line of the checklist."""
    current = Step(emit, kind, title)
    current.progress("")
    try:
        yield current
    except BaseException:
        current.end("failed")
        raise
    if current.failed:
        current.end("failed", current.outcome)
    else:
        current.end("done" if current.changed else "unchanged", current.outcome)
