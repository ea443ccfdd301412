"""Keeping one server full: sending it rows, and judging each reply."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from tpuctl.batching import rows
from tpuctl.batching.backlog import SUSPECTS_AT_ONCE, Backlog, Evidence, Setback, Try, Work
from tpuctl.batching.link import Link, Load, Reply, key_refused
from tpuctl.batching.pace import Pace
from tpuctl.batching.results import Results
from tpuctl.batching.server import Server
from tpuctl.client.endpoint import Http
from tpuctl.clock import span
from tpuctl.errors import ServerError

_QUICK_LOOK = 0.05  # seconds, while the pace grows
_STALE_LOOK = 0.2
_LOOK = 1
_SLOW_LOOK = 15  # at a server that has no figures to read
_GONE_SECONDS = 60  # of being down, after which its open connections are given up
_STUCK_SECONDS = 60
_SICK_AFTER = 16  # failures in a row that are not the rows' own
_TIMED_OUT = 408
_TOO_MANY = 429
_UNAVAILABLE = 503


@dataclass(frozen=True)
class Settings:
    connect: Callable[[Http], Link]
    concurrency: int | None  # for each server. None follows the server's own figures
    patience: float  # seconds without a sign of work
    warn: Callable[[str], None]


class Lane:
    """One server at one address. Its tasks end with `group`."""

    def __init__(
        self,
        server: Server,
        http: Http,
        backlog: Backlog,
        results: Results,
        settings: Settings,
        group: asyncio.TaskGroup,
    ) -> None:
        self.server = server
        self.http = http
        self._backlog = backlog
        self._results = results
        self._settings = settings
        self._group = group
        self._link = settings.connect(http)
        self._now = asyncio.get_running_loop().time
        self._pace = Pace(settings.concurrency)
        self._tries: dict[Try, asyncio.Timeout | None] = {}  # with what can cut its request short
        self._suspects = 0
        self._loner: Work | None = None  # it waits for the others to end, or is under way
        self._doubts: list[asyncio.Future[bool]] = []  # of tries that wait to hear whether the server is up
        self._woken = asyncio.Event()
        self._is_up = False
        self._is_closing = False
        self._worked_at = self._seen_up_at = self._answered_at = self._now()
        self._unexplained: Work | None = None  # the last row whose failure may be the server's
        self._next_trial_at = 0.0
        self._failing_since: float | None = None  # with no result in between
        self._last_failure = ""
        self._blameless_failures = 0  # in a row, that counted against no row
        self._evidence = Evidence()
        self._has_answered = False  # since its figures were last read
        self._tokens = 0.0
        group.create_task(self._watch())

    @property
    def is_idle(self) -> bool:
        return not (self._tries or self._loner)

    def close(self) -> None:
        """Give the rows back, and end."""
        self._is_closing = True
        self._note_down()
        self._cut_short()
        self._woken.set()

    def fill(self) -> None:
        """Send as many rows as there is room for."""
        if not self._is_up or self._doubts or self._results.refusal or self.server.is_hung:
            return
        self._loner = self._loner or self._backlog.take_loner()
        while self._pace.has_room(len(self._tries), self._now()):
            if self._loner:
                work = None if self._tries else self._loner
            else:
                work = self._backlog.take(may_be_a_suspect=self._suspects < SUSPECTS_AT_ONCE)
            if not work:
                return
            if not self._tries:
                self._worked_at = self._now()
            attempt = Try(self._now(), is_alone=work is self._loner)
            self._tries[attempt] = None
            self._suspects += bool(work.deaths)
            self._group.create_task(self._send(work, attempt))

    async def _send(self, work: Work, attempt: Try) -> None:
        reply = Reply(problem="The server stopped working while it had this row.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._is_closing else None) as self._tries[attempt]:
                reply = await self._link.post(work.route, work.body)
        self._tries[attempt] = None
        attempt.has_failed = not reply.is_answer
        if attempt.has_failed:  # a try that was sent later may have come after a restart
            work.companion = next(iter(self._tries))
        setback = await self._setback(reply) if attempt.has_failed else None
        del self._tries[attempt]
        self._suspects -= bool(work.deaths)
        if attempt.is_alone:
            self._loner = None
        self._settle(work, attempt, reply, setback)
        self.fill()

    async def _setback(self, reply: Reply) -> Setback | None:
        """Return why a reply is not the row's result, or None if it is a refusal of the row itself."""
        status = reply.status
        if status == 401:
            raise key_refused(self.http)
        if status == _TOO_MANY:
            return "refused"
        is_the_rows_own = bool(status and status < 500 and status != _TIMED_OUT)
        if is_the_rows_own and status not in (403, 404):  # which a proxy may say to every row
            return None
        if not await self._ask_whether_up():
            return "server_died"
        if status == _UNAVAILABLE:
            return "refused"
        return None if is_the_rows_own else "failed"

    async def _ask_whether_up(self) -> bool:
        if self._is_closing or not self._is_up:
            return False
        self._doubts.append(asyncio.get_running_loop().create_future())
        self._woken.set()
        return await self._doubts[-1]

    def _settle(self, work: Work, attempt: Try, reply: Reply, setback: Setback | None) -> None:
        now = self._now()
        counts = True
        if not setback:
            self._note_result(attempt)
            self._answered_at = now
        elif setback != "server_died":
            counts = self._backlog.is_the_rows_fault(work, attempt, self._evidence)
            self._failing_since = self._failing_since or now
            self._last_failure = reply.in_words
            self._blameless_failures += not counts
            if setback == "failed" and not counts:
                self._unexplained = work
            # A sick server fails quickly, and would draw the rows away from the others.
            if setback == "refused" or (not counts and self._blameless_failures > _SICK_AFTER):
                self._pace.refused(len(self._tries), reply.retry_after, now)
            elif self._blameless_failures > _SICK_AFTER:
                self._pace.answered(now)
        if setback and self._backlog.retry(work, setback, counts, now):
            return
        self._backlog.done(work)
        if setback == "server_died":
            died = Reply(problem="The server died or hung each time that it had this row, also alone.")
            self._results.add(work.custom_id, died, "server_crashed")
            self._settings.warn(
                f"The row {work.custom_id[:80]!r} kills or hangs the server, so it is left as failed."
            )
        else:
            self._results.add(work.custom_id, reply, None if reply.status else "no_answer")

    def _note_result(self, attempt: Try) -> None:
        self._worked_at = self._now()
        self._pace.answered(self._worked_at)
        self._evidence.sent_at = max(self._evidence.sent_at, attempt.sent_at)
        self._failing_since = None
        self._blameless_failures = 0
        self._has_answered = True

    async def _watch(self) -> None:
        """Ask whether the server is up when there is cause to, and set the pace by its figures."""
        try:
            measured_at = -float(_SLOW_LOOK)
            has_figures = True
            while not self._is_closing:
                self._woken.clear()
                load = None
                is_due = has_figures or self._now() - measured_at >= _SLOW_LOOK
                if self._doubts or not self._is_up or (is_due and not has_figures):
                    await self._look()
                if self._is_up and is_due:
                    load = await self._measure()
                    measured_at = self._now()
                    if has_figures and not load:
                        await self._look()
                    has_figures = bool(load)
                await self._try_a_plain_request()
                pause = self._set_the_pace(load)
                self._judge_silence()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
        finally:
            await self._link.close()

    async def _try_a_plain_request(self) -> None:
        """When every row has failed for a while, find out whether that is the rows or the server."""
        attempt = Try(self._now(), is_alone=False)
        is_stuck = attempt.sent_at - self._answered_at > min(_STUCK_SECONDS, self._settings.patience / 2)
        if not (self._unexplained and self._is_up and is_stuck and attempt.sent_at >= self._next_trial_at):
            return
        work, self._unexplained = self._unexplained, None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STUCK_SECONDS):
                if (await self._link.post(work.route, rows.plainest_like(work.route, work.body))).is_answer:
                    self._note_result(attempt)
                    self._pace = Pace(self._settings.concurrency)
                    return
        self._next_trial_at = self._now() + _SLOW_LOOK

    def _set_the_pace(self, load: Load | None) -> float:
        """Return the seconds until the next look."""
        self.fill()
        under_way = len(self._tries)
        has_answered, self._has_answered = self._has_answered, False
        # vLLM's figures move with its steps, and stand still while it compiles.
        if load and load.known is not None and load.known < under_way / 2 and not has_answered:
            return _STALE_LOOK
        is_growing = self._pace.measured(under_way, load.waiting if load else None)
        self.fill()
        return _QUICK_LOOK if is_growing else _LOOK

    async def _look(self) -> None:
        asked = list(self._doubts)  # a try that fails meanwhile needs a later answer
        is_up = await self._link.is_up()
        if self._is_closing or not is_up:
            self._note_down()
            return
        if self.server.is_down:
            self._pace = Pace(self._settings.concurrency)
        self._is_up = True
        self.server.is_down = False
        self._seen_up_at = self._now()
        self._answer(asked, True)

    async def _measure(self) -> Load | None:
        load = await self._link.load()
        if not load:
            return None
        self._seen_up_at = self._now()
        if load.tokens != self._tokens:
            self._tokens = load.tokens
            self._worked_at = self._now()
        return load

    def _note_down(self) -> None:
        self._is_up = False
        self._failing_since = None
        self.server.is_down = not self._is_closing
        self._answer(list(self._doubts), False)
        if self._loner and not any(attempt.is_alone for attempt in self._tries):
            self._backlog.put_back(self._loner)
            self._loner = None

    def _answer(self, doubts: list[asyncio.Future[bool]], is_up: bool) -> None:
        del self._doubts[: len(doubts)]
        for doubt in doubts:
            if not doubt.done():
                doubt.set_result(is_up)

    def _judge_silence(self) -> None:
        now = self._now()
        patience = self._settings.patience
        if self._is_up:
            if self._failing_since and now - self._failing_since > patience:
                self._fail(f"has failed every row for {span(patience)} ({self._last_failure})")
            elif self._tries and now - self._worked_at > patience:
                self._settings.warn(f"{self.server.name} has done no work for {span(patience)}.")
                self.server.is_hung = self.server.is_kept
                self._note_down()
                self._cut_short()
            return
        silent_for = now - max(self._worked_at, self._seen_up_at)
        if silent_for > min(_GONE_SECONDS, patience):
            self._cut_short()
        if silent_for > patience and not self.server.is_kept:
            self._fail(f"has been down for {span(patience)}")

    def _cut_short(self) -> None:
        for timeout in self._tries.values():
            if timeout and not timeout.expired():
                timeout.reschedule(self._now())

    def _fail(self, what: str) -> None:
        self.server.failure = self.server.failure or ServerError(
            f"{self.server.name} {what}.", "Once it works, run this again."
        )
