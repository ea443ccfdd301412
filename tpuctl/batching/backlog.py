"""The rows that wait for a server, and what becomes of a row after a try that has failed.

When a server dies, every row on it is a suspect. Suspects go again a few at a time among other rows, and
after a second death one at a time. Only a row that is alone on a server is blamed for its death.
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tpuctl.batching.rows import ModelChoice, Row

Setback = Literal["refused", "failed", "server_died"]
SUSPECTS_AT_ONCE = 32
_MOST_REFUSALS = 12
_MOST_FAILURES = 6
_DEATHS_IN_COMPANY = 2
_DEATHS_ALONE = 2  # the first may be a preemption
_LONGEST_DELAY = 30
_LAST_FEW = 16  # with so few rows left, no other may be there to show that the server works
_HELD_BYTES = 128 << 20
_MOST_WAITING = 2048  # no new row is read while so many wait for another try


@dataclass(slots=True, eq=False)
class Work:
    """A row from its first try until it is written."""

    custom_id: str
    route: str
    body: bytes
    refusals: int = 0
    failures: int = 0
    deaths: int = 0
    delay: float = 0.5  # before its next try
    first_failed: "dict[Evidence, float]" = field(default_factory=dict)  # when it was sent, by server
    companion: "Try | None" = None  # the oldest try that was under way at its last failure

    @property
    def has_had_its_last_try(self) -> bool:
        is_deadly = self.deaths >= _DEATHS_IN_COMPANY + _DEATHS_ALONE
        return is_deadly or self.refusals >= _MOST_REFUSALS or self.failures >= _MOST_FAILURES

    @property
    def must_be_alone(self) -> bool:
        """Whether other rows may be the cause of its trouble, or it of theirs."""
        # A server may be back before it is seen to have died. Then no companion lives through it.
        is_last_try = self.failures == _MOST_FAILURES - 1
        is_unclear = is_last_try and bool(self.companion and self.companion.has_failed)
        return is_unclear or self.deaths >= _DEATHS_IN_COMPANY


@dataclass(slots=True, eq=False)
class Try:
    sent_at: float
    is_alone: bool
    has_failed: bool = False


@dataclass(slots=True, eq=False)
class Evidence:
    """That one server works."""

    sent_at: float = -math.inf  # of the latest row that it has given a result


class Backlog:
    def __init__(self, rows: Iterator[Row], count: int, choice: ModelChoice) -> None:
        self._left = count
        self._rows = rows
        self._choice = choice
        self._next = next(rows, None)
        self._held_bytes = 0
        self._delayed: list[tuple[float, int, Work]] = []
        self._order = itertools.count()
        self._again: deque[Work] = deque()
        self._suspects: deque[Work] = deque()
        self._loners: deque[Work] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self._next or self._waiting)

    @property
    def _waiting(self) -> int:
        return len(self._delayed) + len(self._again) + len(self._suspects) + len(self._loners)

    def wake(self, now: float) -> None:
        """Queue the rows whose delay is over."""
        while self._delayed and self._delayed[0][0] <= now:
            self.put_back(heapq.heappop(self._delayed)[2])

    def put_back(self, work: Work) -> None:
        if work.must_be_alone:
            self._loners.append(work)
        else:
            (self._suspects if work.deaths else self._again).append(work)

    def take_loner(self) -> Work | None:
        return self._loners.popleft() if self._loners else None

    def take(self, may_be_a_suspect: bool) -> Work | None:
        if may_be_a_suspect and self._suspects:
            return self._suspects.popleft()
        if self._again:
            return self._again.popleft()
        row = self._next
        if not row or self._held_bytes > _HELD_BYTES or self._waiting > _MOST_WAITING:
            return None
        self._next = next(self._rows, None)
        work = Work(row.custom_id, row.route, row.encoded(self._choice.name_for(row.model)))
        self._held_bytes += len(work.body)
        return work

    def done(self, work: Work) -> None:
        self._held_bytes -= len(work.body)
        self._left -= 1

    def is_the_rows_fault(self, work: Work, attempt: Try, server: Evidence) -> bool:
        """Whether a failure counts against a row: its server has answered one that was sent no earlier."""
        first_sent_at = work.first_failed.setdefault(server, attempt.sent_at)
        return server.sent_at >= first_sent_at - 1 or self._left <= _LAST_FEW

    def retry(self, work: Work, setback: Setback, is_the_rows_own: bool, now: float) -> bool:
        """Queue a row for another try. Return False if it has had its last."""
        if setback == "server_died":
            work.deaths += 1
        elif setback == "refused":
            work.refusals += is_the_rows_own
        else:
            work.failures += is_the_rows_own
        if work.has_had_its_last_try:
            return False
        heapq.heappush(self._delayed, (now + work.delay * random.uniform(0.5, 1), next(self._order), work))
        work.delay = min(work.delay * 2, _LONGEST_DELAY)
        return True
