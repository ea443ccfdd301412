"""How rows are paced, retried and spread, against modelled servers, on a clock that jumps."""

import asyncio
import json
import random
import selectors
from collections import Counter

import pytest

from tests.support.batch_server import answer_to
from tests.support.batches import entries, ids
from tpuctl.batching import results, runner
from tpuctl.batching.backlog import Backlog
from tpuctl.batching.lane import Settings
from tpuctl.batching.link import Load, Reply
from tpuctl.batching.rows import ModelChoice, Row
from tpuctl.batching.server import Server
from tpuctl.client.endpoint import Http
from tpuctl.errors import ServerError, StateError, TpuctlError

ROW_SECONDS = 5


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        loop = self
        self.now = 0.0

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None and loop.now < 100_000, "it would never end"
                loop.now += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self.now


def now():
    return asyncio.get_running_loop().time()


class Engine:
    """A server with a number of slots. `react` may return a reply, or kill it."""

    def __init__(self, name="one", slots=64, has_figures=True, is_kept=False):
        self.server = Server(name, is_kept, Http(f"http://{name}/v1"))
        self.react = lambda number: None
        self.restart_seconds = 30
        self.chance = random.Random(0)  # of the order in which a death fails the requests
        self.sent, self.answered = Counter(), Counter()
        self.deaths = self.under_way = self.most = 0
        self.answered_at = None
        self._size, self._has_figures = slots, has_figures
        self._slots = asyncio.Semaphore(slots)
        self._down_until = -1
        self._requests = []

    def die(self):
        self.deaths += 1
        self._down_until = now() + self.restart_seconds
        for request in self.chance.sample(self._requests, len(self._requests)):
            request.cancel()

    async def post(self, route, body):
        if now() < self._down_until:
            return Reply(problem="refused")
        number = json.loads(body)["prompt"]
        if number == "Hello":
            return self.react(-1) or Reply(200, {})
        self.sent[number] += 1
        await asyncio.sleep(0.01)
        if isinstance(reply := self.react(number), Reply):
            return reply
        request = asyncio.create_task(self._work(number, reply))
        self._requests.append(request)
        self.under_way += 1
        self.most = max(self.most, self.under_way)
        try:
            await asyncio.wait([request])
        finally:
            self.under_way -= 1
            self._requests.remove(request)
            request.cancel()
        if request.cancelled():
            return Reply(500, {"error": {"message": "EngineDeadError"}})
        self.answered[number] += 1
        self.answered_at = now()
        return Reply(200, answer_to(route, json.loads(body)))

    async def _work(self, number, fate):
        async with self._slots:
            if fate == "kills":
                await asyncio.sleep(0.5)
                self.die()
            await asyncio.sleep(1e6 if fate == "hangs" else ROW_SECONDS * (0.5 + number * 0.618 % 1))

    async def is_up(self):
        await asyncio.sleep(0.01)
        return now() >= self._down_until

    async def load(self):
        if self._has_figures and now() >= self._down_until:
            return Load(max(self.under_way - self._size, 0), self.under_way, self.answered.total())
        return None

    async def close(self):
        pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Answer that many rows, with things that happen at given times. Return the seconds that it took."""
    monkeypatch.setattr(runner, "_TICK_SECONDS", 0.5)
    random.seed(1)
    files = results.Results(tmp_path / "out", tmp_path / "errors")

    def run(count, *engines, events=(), concurrency=None, patience=1800):
        by_url = {f"http://{engine.server.name}/v1": engine for engine in engines}
        rows = (Row(str(number), "/v1/completions", {"prompt": number}) for number in range(count))
        settings = Settings(lambda http: by_url[http.url], concurrency, patience, run.warnings.append)
        batch = runner.Runner(
            Backlog(rows, count, ModelChoice("m")), files, [engine.server for engine in engines], settings
        )
        with asyncio.Runner(loop_factory=JumpingLoop) as loop:
            for when, event in events:
                loop.get_loop().call_at(when, event)
            loop.run(batch.run())
            assert ids(files.output, files.errors) == list(range(count))
            return loop.get_loop().now

    run.warnings, run.results = [], files
    run.failed = lambda: {int(entry["custom_id"]): entry for entry in entries(files.errors)}
    yield run
    files.close()


@pytest.mark.parametrize(("slots", "has_figures"), [(4, True), (600, True), (256, False)])
def test_a_server_of_any_size_is_kept_full_and_not_flooded(run, slots, has_figures):
    engine = Engine(slots=slots, has_figures=has_figures)

    seconds = run(slots * 12, engine)

    assert seconds < (12 + 1.5) * ROW_SECONDS
    assert engine.most <= 2 * slots + 48, "rows that are still on their way count as running"


def test_concurrency_is_obeyed(run):
    engine = Engine()
    run(50, engine, concurrency=7)

    assert engine.most == 7


@pytest.mark.parametrize("status", [429, 503])
def test_it_backs_off_to_what_a_server_accepts(run, status):
    engine = Engine(has_figures=False)
    engine.react = lambda number: Reply(status, {}) if engine.under_way >= 20 else None

    seconds = run(1000, engine)

    assert not run.failed() and engine.sent.total() < 1200
    assert seconds < 1.2 * 1000 / 20 * ROW_SECONDS


def test_nothing_is_sent_until_retry_after_has_passed(run):
    engine, times = Engine(), []
    engine.react = lambda number: times.append(now()) or (now() < 1 and Reply(429, {}, retry_after=90))

    run(300, engine)

    assert not [time for time in times if 1 < time < 90] and not run.failed()


@pytest.mark.parametrize("status", [500, 429, None])
def test_rows_that_always_fail_are_given_up_and_hold_up_no_other(run, status):
    engine = Engine()
    engine.react = lambda number: Reply(status, {}, problem="dropped") if number % 500 == 7 else None

    run(3000, engine)

    assert sorted(run.failed()) == list(range(7, 3000, 500))
    assert engine.answered_at < 1.1 * 3000 / 64 * ROW_SECONDS


@pytest.mark.parametrize(("restart_seconds", "seed"), [(120, 0), *((0, seed) for seed in range(60))])
def test_only_the_rows_that_kill_the_server_are_blamed(run, restart_seconds, seed):
    engine = Engine()
    engine.chance.seed(seed)
    engine.restart_seconds = restart_seconds
    engine.react = lambda number: "kills" if number in (100, 101, 700) else None

    run(1000, engine)

    assert sorted(run.failed()) == [100, 101, 700]
    assert max(engine.answered.values()) == 1
    if restart_seconds:
        assert (
            run.failed()[100]["error"]["code"] == "server_crashed" and run.failed()[100]["response"] is None
        )
        assert engine.deaths <= 3 * 4


def test_a_sick_server_among_healthy_ones_fails_no_row(run):
    healthy, sick = Engine(), Engine("sick")
    sick.react = lambda number: now() > 10 and Reply(500, {})

    seconds = run(3000, healthy, sick)

    assert not run.failed() and seconds < 1.2 * 3000 / 64 * ROW_SECONDS


@pytest.mark.parametrize("rows", [100, 2000])
def test_two_minutes_of_errors_fail_no_row(run, rows):
    engine = Engine()
    engine.react = lambda number: now() < 120 and Reply(500, {})

    run(rows, engine)

    assert not run.failed()


@pytest.mark.parametrize(("rows", "every"), [(1, 1), (100, 3), (3000, 1)])
def test_a_batch_ends_though_many_or_all_of_its_rows_always_fail(run, rows, every):
    engine = Engine()
    engine.react = lambda number: number >= 0 and not number % every and Reply(500, {})

    seconds = run(rows, engine)

    assert sorted(run.failed()) == list(range(0, rows, every)) and seconds < 600


def test_no_more_rows_go_to_a_server_whose_figures_stand_still(run):
    engine = Engine()
    figures = engine.load

    async def load():
        return await figures() if now() > 2 else Load(0, 0, 0)

    engine.load = load
    run(1000, engine)

    assert engine.most <= 2 * 64 + 48


def test_outages_fail_no_row_and_cost_little_more_than_their_time(run):
    engine = Engine()
    engine.restart_seconds = 600

    seconds = run(3000, engine, events=[(when, engine.die) for when in (20, 700, 1400)])

    assert not run.failed() and seconds < 3 * 600 + 1.2 * 3000 / 64 * ROW_SECONDS


def test_a_row_that_never_ends_is_given_up(run):
    engine = Engine()
    engine.react = lambda number: "hangs" if number == 3 else None

    run(100, engine)

    assert list(run.failed()) == [3]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("down", "has been down for 5m"), (429, "failed every row for 5m"), (500, "failed every row for 5m")],
)
def test_a_server_that_stays_broken_stops_the_batch_with_its_rows_left(run, trouble, message):
    engine = Engine()
    engine.restart_seconds = 1e6
    engine.react = lambda number: trouble != "down" and now() > 20 and Reply(trouble, {})

    with pytest.raises(ServerError, match=message):
        run(20_000, engine, events=[(20, engine.die)] if trouble == "down" else [], patience=300)

    assert not run.failed()


def test_servers_join_when_ready_and_are_released_when_no_work_is_left_for_them(run):
    first, late, never, broken = (Engine(name, is_kept=True) for name in ("first", "late", "never", "broken"))
    http, late.server.http, never.server.http = late.server.http, None, None
    first.react = lambda number: "hangs" if number == 0 and first.sent[0] == 1 else None
    released = []
    events = [
        (10, lambda: setattr(late.server, "http", http)),
        (15, lambda: setattr(broken.server, "failure", TpuctlError("No quota."))),
        (200, lambda: released.extend(one.server.released.is_set() for one in (first, late, never))),
        (201, first.die),
    ]

    run(2000, first, late, never, broken, events=events)

    assert released == [False, True, True]
    assert late.answered.total() > 700 and not run.failed()
    assert run.warnings == ["Going on without broken. No quota."]


@pytest.mark.parametrize("freed_at", [15, 1000])
def test_answers_wait_a_while_for_a_full_disk(run, monkeypatch, freed_at):
    engine, append = Engine(), results._append

    def append_unless_full(*args):
        if 5 < now() < freed_at:
            raise OSError(28, "No space left on device")
        append(*args)

    monkeypatch.setattr(results, "_append", append_unless_full)

    if freed_at == 15:
        run(1000, engine)
        assert engine.sent.total() == 1000
    else:
        with pytest.raises(StateError, match="No space left"):
            run(1000, engine)
        assert engine.sent.total() - len(ids(run.results.output)) <= 128
