"""Where a batch's rows are answered: what the user has said, and what each kind of place provides."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.clock import Clock
from tpuctl.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Where:
    on: str | None = None
    url: str | None = None
    recipe: str | None = None
    tpus: int | None = None
    project: str | None = None
    zone: str | None = None
    sets: Sequence[str] = ()
    price: float | None = None  # dollars an hour, of one server
    sandbox: bool = False
    run_setup: bool = False
    skip_checks: bool = False

    def require_one_meaning(self) -> None:
        if sum(map(bool, (self.on, self.url, self.recipe))) > 1:
            raise UsageError("Give only one of --on, --url and --recipe.")
        if not self.recipe and (self.tpus or self.project or self.zone or self.sets):
            raise UsageError("--tpus, --project, --zone and --set are for new TPUs.", "Add --recipe.")
        if self.run_setup and not (self.recipe and self.sandbox):
            raise UsageError("--run-setup is for --recipe with --sandbox.", "Leave it out.")
        if self.url and self.sandbox:
            raise UsageError("--sandbox does not change where --url leads.", "Leave one of them out.")


class Source(Protocol):
    clock: Clock

    def models(self, is_needed: bool) -> dict[str, Identity]:
        """Return the models that are served, by name. If rows are left, check that they can be."""

    def default_among(self, served: dict[str, Identity]) -> str:
        """Return the model for rows that name none."""

    def servers(self, rows: int) -> AbstractContextManager[Sequence[Server]]:
        """Have servers for this many rows, for as long as the block lasts."""

    def dollars(self) -> dict[str, float | None]:
        """Return what has been spent so far, by keys that are the same in a later run only for the same."""


class Taximeter:
    """The price of a server that the batch did not make, for the time that it uses it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._key = f"run-{secrets.token_hex(4)}"
        self._since: float | None = None
        self._per_hour: float | None = None

    def start(self, per_hour: float | None) -> None:
        self._since = self._clock.monotonic()
        self._per_hour = per_hour

    def dollars(self) -> dict[str, float | None]:
        if self._since is None:
            return {}
        hours = (self._clock.monotonic() - self._since) / 3600
        return {self._key: self._per_hour and self._per_hour * hours}


def where_it_runs(sandbox: bool) -> Identity:
    """Keep a rehearsal's answers apart from the real model's, which has the same name."""
    return {"runs": "the sandbox's stand-in" if sandbox else "the real model"}
