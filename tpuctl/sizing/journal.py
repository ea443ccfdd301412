"""What a measuring search has bought and found. It is on disk before each purchase and after each run."""

import json
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from tpuctl.bench import max_rate
from tpuctl.bench.result import Result, Run
from tpuctl.errors import StateError, UsageError
from tpuctl.state.files import write_atomically
from tpuctl.state.record import Prose, Stored

FORMAT = 1
FILE = "search.json"


class Lease(Stored):
    """One deployment. Until it has ended, it may cost its whole lifetime."""

    name: str
    tpu_type: str
    per_hour: float
    lifetime: int
    requested_at: datetime
    billed_seconds: float | None = None  # once it is gone


class Trial(Stored):
    """One start of a server, and the runs against it."""

    candidate: str  # its title
    confirms: float | None = None  # the rate, if this measures the winner again
    result: Result | None = None
    locked: dict[str, Any] | None = None  # its recipe
    error: Prose | None = None
    seconds: float = 0
    is_over: bool = False

    @property
    def runs(self) -> list[Run]:
        return self.result.runs if self.result else []

    @property
    def rate(self) -> float:
        """The highest that has met the targets, or 0."""
        return max_rate.outcome(self.runs).rate or 0


class Journal(Stored):
    format: int = FORMAT
    id: str = Field(default_factory=lambda: secrets.token_hex(3))
    question: str  # a digest of all that the trials depend on
    model_commit: str | None = None
    ready_limit: int = 0  # the longest `limits.ready` so far
    leases: list[Lease] = []
    trials: list[Trial] = []

    def allow_for_starting(self, seconds: int) -> None:
        """Give the servers that did not start another try, if they now have longer."""
        if seconds > self.ready_limit:
            self.ready_limit = seconds
            for trial in self.trials:
                if trial.error and not trial.runs:
                    trial.error, trial.is_over = None, False

    @property
    def open_lease(self) -> Lease | None:
        return next((lease for lease in self.leases if lease.billed_seconds is None), None)

    @property
    def spent(self) -> float:
        """The dollars of the leases that have ended."""
        return sum(lease.per_hour * (lease.billed_seconds or 0) / 3600 for lease in self.leases)


def load(folder: Path, question: str) -> Journal:
    path = folder / FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} was written by a newer tpuctl.", "Upgrade tpuctl.")
        journal = Journal.model_validate(stored)
    except FileNotFoundError:
        return Journal(question=question)
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(
            f"{path} cannot be read, so what the search has spent is unknown.",
            "See what still runs with `tpuctl list`. For a new search, choose another --output.",
        ) from None
    if journal.question != question:
        raise UsageError(
            f"{folder} holds a search for another model, software, load or target.",
            "Choose another --output.",
        )
    return journal


def save(folder: Path, journal: Journal) -> None:
    try:
        write_atomically(folder / FILE, journal.model_dump_json(indent=1).encode())
    except OSError as error:
        raise StateError(
            f"Cannot write {folder / FILE}: {error.strerror}.", "Make room, and run this again."
        ) from None
