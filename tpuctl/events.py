"""What the lifecycle tells whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

StepStatus = Literal["running", "done", "unchanged", "failed"]


@dataclass(frozen=True)
class StepEvent:
    """The latest state of one line of the checklist."""

    title: str
    status: StepStatus
    detail: str = ""


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


Event = StepEvent | Notice
Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """An `Emit` for work that nobody watches."""


@dataclass
class Step:
    emit: Emit
    title: str
    outcome: str = ""
    changed: bool = True
    failed: bool = False  # though nothing was raised

    def progress(self, detail: str) -> None:
        self.emit(StepEvent(self.title, "running", detail))


@contextmanager
def step(emit: Emit, title: str) -> Iterator[Step]:
    """Run a block as one line of the checklist."""
    current = Step(emit, title)
    current.progress("")
    try:
        yield current
    except BaseException:
        emit(StepEvent(title, "failed"))
        raise
    status: StepStatus = "failed" if current.failed else "done" if current.changed else "unchanged"
    emit(StepEvent(title, status, current.outcome))
