"""What a service's loop remembers. Only the loop writes it. If it is lost, labels rebuild it."""

import secrets
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from tpuctl.errors import TpuctlError
from tpuctl.service.placing import Place, Setbacks
from tpuctl.state.record import Exposure, Incident, Stored, Usage

MOST_FAILURES = 5  # in a row, after which no TPU is bought
STEADY_SECONDS = 600  # that a replica must serve for the failures before it to be forgiven
_FIRST_PAUSE = 15  # after a failure. Each further one makes it four times as long
_EVENTS_KEPT = 500


class Member(Stored):
    """A replica. The rest is in its deployment's record."""

    name: str
    revision: int
    accelerator: str
    zone: str
    capacity: str
    started_at: float
    joined_at: float | None = None
    draining_since: float | None = None
    trouble: str | None = None
    may_bill: bool = True
    is_deleting: bool = False
    was_found: bool = False  # by its labels, so that its failure says nothing about the recipe

    @property
    def place(self) -> Place:
        return Place(self.zone, self.capacity)


class Refusal(Stored):
    zone: str
    capacity: str
    at: float
    error: dict[str, Any]


class Ledger(Stored):
    members: dict[str, Member] = {}  # by id
    serving: int | None = None  # the latest revision that has answered
    previous: int | None = None  # the one before, for `rollback`
    attempt: str = ""
    attempt_at: float = 0
    strays_until: float = 0  # replicas that it has lost track of may live this long
    update_failed: bool = False
    failures: int = 0
    failed_at: float = 0
    failure: dict[str, Any] | None = None
    refusals: list[Refusal] = []
    preempted: dict[str, float] = {}  # by zone
    events: list[Incident] = []
    usage: list[Usage] = []
    began_at: float | None = None
    spent_budget: float | None = None  # it stays spent until it is changed
    totals: dict[str, int] = {}
    counted: dict[str, dict[str, int]] = {}  # how much of each HAProxy process's counters is in the totals

    @property
    def setbacks(self) -> Setbacks:
        return Setbacks({Place(one.zone, one.capacity): one.at for one in self.refusals}, self.preempted)

    @property
    def is_halted(self) -> bool:
        return self.failures >= MOST_FAILURES

    def may_buy(self, now: float) -> bool:
        pause = _FIRST_PAUSE * 4 ** (self.failures - 1) if self.failures else 0
        return not self.is_halted and now >= self.failed_at + pause

    def begin_attempt(self, attempt: str, now: float) -> None:
        self.attempt = attempt
        self.attempt_at = now
        self.update_failed = False
        self.refusals = []
        self.forgive()

    def forgive(self) -> None:
        self.failures = 0
        self.failure = self.failure if self.update_failed else None

    def note_failure(self, member: Member, error: TpuctlError, now: float) -> None:
        """Count a failure. Replicas that were started together, and fail of one cause, count once."""
        if not self.update_failed:
            self.failure = error.to_json()
        if member.started_at >= self.failed_at:
            self.failures += 1
            self.failed_at = now

    def note_refusal(self, place: Place, error: TpuctlError, now: float) -> None:
        self.note_grant(place)
        self.refusals.append(Refusal(zone=place.zone, capacity=place.capacity, at=now, error=error.to_json()))

    def note_grant(self, place: Place) -> None:
        self.refusals = [one for one in self.refusals if (one.zone, one.capacity) != place]

    def note_event(self, kind: str, reason: str, now: float, replica: str | None = None) -> None:
        at = datetime.fromtimestamp(now, UTC)
        event = Incident(key=secrets.token_hex(8), at=at, kind=kind, reason=reason, resource=replica)
        self.events = [*self.events, event][-_EVENTS_KEPT:]
        self.count(f"event {kind}", 1)

    def note_usage(self, member: Member, seconds: float, now: float) -> None:
        day = datetime.fromtimestamp(now, UTC).date()
        kind = (member.accelerator, member.zone, member.capacity, day)
        found = next(
            (
                one
                for one in reversed(self.usage)
                if (one.accelerator, one.zone, one.capacity, one.day) == kind
            ),
            None,
        )
        if not found:
            found = Usage(accelerator=member.accelerator, zone=member.zone, capacity=member.capacity, day=day)
            self.usage.append(found)
        found.seconds += seconds

    def requests_by(self, exposure: Exposure | None) -> dict[str, int]:
        """Return each key's count of requests, by its name."""
        return {
            key.name: self.totals.get(f"key {key.hash}", 0) for key in (exposure.all_keys if exposure else [])
        }

    def count(self, name: str, more: int) -> None:
        self.totals[name] = self.totals.get(name, 0) + more

    def note_counters(self, counters: Mapping[str, dict[str, int]]) -> None:
        """Add what HAProxy has counted since the last look. Its counters start anew with each process."""
        for process, found in counters.items():
            before = self.counted.get(process, {})
            is_another = any(found.get(name, 0) < count for name, count in before.items())
            for name, more in (Counter(found) - Counter({} if is_another else before)).items():
                self.count(name, more)
        self.counted = dict(counters)
