"""`batch`: check the file, find what is left of it, and have that answered."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpuctl.agent.machine import allow_many_files
from tpuctl.app.app import App
from tpuctl.app.batch_source import Source, Where
from tpuctl.batching import continuing, report
from tpuctl.batching.backlog import Backlog
from tpuctl.batching.index import Index
from tpuctl.batching.lane import Settings
from tpuctl.batching.link import HttpLink
from tpuctl.batching.results import Results
from tpuctl.batching.rows import ModelChoice
from tpuctl.batching.runner import Runner
from tpuctl.batching.state import BatchState, Identity, StateFolder
from tpuctl.errors import StateError, TpuctlError, UsageError, as_error
from tpuctl.events import step

_SHOW_SECONDS = 0.5
_SAVE_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Request:
    input: Path
    output: Path
    where: Where
    errors: Path | None = None
    model: str | None = None
    concurrency: int | None = None
    patience: float = 1800
    retry_failed: bool = False
    ordered: bool = False


@contextlib.contextmanager
def opened(app: App, request: Request) -> Iterator["Batch"]:
    """Yield a batch whose input, files and model have been checked. Nothing has been spent."""
    folder = StateFolder(continuing.output_path(request.output, request.input, "--output"))
    errors = request.errors and continuing.output_path(request.errors, request.input, "--errors")
    folder.require_free()
    source = _source(app, request.where, folder.tag)
    with contextlib.closing(Index(request.input)) as index:
        with step(app.emit, "batch-input", "Input") as line:
            index.check(lambda count: line.progress(f"{count:,} rows checked"))
            line.outcome = f"{index.total:,} rows"
        with folder.locked():
            batch = Batch(app, request, source, folder, index, errors)
            with contextlib.closing(batch.results):
                batch.choose_models()
                yield batch


def _source(app: App, where: Where, tag: str) -> Source:
    where.require_one_meaning()
    app.sandbox = where.sandbox
    if where.url:
        from tpuctl.app.batch_url import AnyUrl

        return AnyUrl(app, where)
    if where.recipe:
        from tpuctl.app.batch_tpus import OwnTpus

        return OwnTpus(app, where, tag)
    from tpuctl.app.batch_deployment import ExistingDeployment

    return ExistingDeployment(app, where)


class Batch:
    def __init__(
        self,
        app: App,
        request: Request,
        source: Source,
        folder: StateFolder,
        index: Index,
        errors: Path | None,
    ) -> None:
        self._app = app
        self._request = request
        self._source = source
        self.folder = folder
        self._index = index
        self._state: BatchState
        self._state, self._has_results = continuing.state_for(folder, index, errors, request.retry_failed)
        self.results = Results(folder.output, continuing.errors_of(folder, self._state))
        if self._has_results:
            self.results.read_back(index, with_errors=not request.retry_failed)
        self._choice = ModelChoice()
        self._listed: set[str] = set()  # the models that rows go to, and that the server is known to have

    @property
    def left(self) -> int:
        return self._index.total - self.results.tally.written

    def document(self) -> dict[str, Any]:
        return {
            **report.figures(self._index.total, self.results.tally, self._state.total_dollars),
            "output": str(self.results.output),
            "errors": str(self.results.errors),
            "models": sorted(self._state.models),
            "sandbox": self._state.sandbox,
        }

    def choose_models(self) -> None:
        """Find which model each row goes to. Raise if none is served, or the results so far are another's."""
        served: dict[str, Identity] = {}
        try:
            served = self._source.models(is_needed=bool(self.left))
        except TpuctlError:
            if self.left:
                raise
        forced = self._request.model
        if not (served or self.left or forced):
            return
        needs_default = None in self._index.models and not forced
        self._choice = ModelChoice(forced, self._source.default_among(served) if needs_default else None)
        rows_of: dict[str, int] = {}
        for own, count in self._index.models.items():
            name = str(self._choice.name_for(own))
            rows_of[name] = rows_of.get(name, 0) + count
        continuing.take_models(
            self._state, {name: served.get(name, {}) for name in rows_of}, self.folder.output
        )
        self._state.sandbox = self._state.sandbox or self._app.sandbox
        self._listed = set(rows_of) & set(served)
        if served and self.left and (unknown := [name for name in rows_of if name not in served]):
            count = sum(rows_of[name] for name in unknown)
            problem = (
                f"{count:,} rows are for {unknown[0][:100]}, and the server has {', '.join(served)[:300]}."
            )
            if not (self._listed or self._request.where.url):  # other servers may take names that they hide
                raise UsageError(problem, f"To send every row to it: --model {next(iter(served))}")
            self._app.warn(f"{problem} --model sends every row to one model.")

    def run(self) -> None:
        """Answer the rows that are left. A failure says how far the batch got."""
        if self._has_results and self.left:
            self._app.say(f"{self.results.tally.written:,} rows are written already. Going on with the rest.")
        self.folder.save(self._state)
        self.results.begin(without_errors=self._request.retry_failed or not self._has_results)
        try:
            self._answer()
        except BaseException as cause:
            error = as_error(cause)
            self._app.findings = self.document()
            if self.left:
                written = f"{self.results.tally.written:,} of {self._index.total:,} rows are written"
                error.message += f"\n{written}, and the same command goes on from there."
            raise error from error.__cause__
        if self._request.ordered:
            self.results.close()
            self.results.put_in_order(self._index, self.folder.draft)

    def _answer(self) -> None:
        allow_many_files()
        connect = functools.partial(HttpLink, models=self._listed)
        settings = Settings(connect, self._request.concurrency, self._request.patience, self._app.warn)
        try:
            with self._source.servers(self.left) as servers:
                if self.left:
                    backlog = Backlog(self._index.unwritten(), self.left, self._choice)
                    self._follow(Runner(backlog, self.results, servers, settings))
        finally:
            self._save_costs()

    def _follow(self, runner: Runner) -> None:
        """Run the loop in a thread, where no signal lands in the middle of its work, and show progress."""
        meter = report.Meter(self._index.total)
        clock = self._source.clock
        save_costs = _at_most_every(_SAVE_SECONDS, clock.monotonic, self._save_costs)
        with step(self._app.emit, "rows", "Rows") as line, ThreadPoolExecutor(1) as pool:
            try:
                loop = pool.submit(asyncio.run, runner.run())
                is_running = True
                while is_running:
                    is_running = bool(wait([loop], _SHOW_SECONDS).not_done)
                    self.results.sync()
                    save_costs()
                    dollars = None if self._state.sandbox else self._state.total_dollars
                    line.progress(meter.describe(self.results.tally, dollars, clock.monotonic()))
                loop.result()
            finally:
                runner.stopping.set()
            line.outcome = f"{self.results.tally.written:,} written"

    def _save_costs(self) -> None:
        self._state.dollars |= self._source.dollars()
        with contextlib.suppress(StateError):  # the results say that the disk is full
            self.folder.save(self._state)


def _at_most_every(seconds: float, now: Callable[[], float], work: Callable[[], None]) -> Callable[[], None]:
    due = now()

    def work_if_due() -> None:
        nonlocal due
        if now() >= due:
            due = now() + seconds
            work()

    return work_if_due
