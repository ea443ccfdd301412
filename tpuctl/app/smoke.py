"""One run of `smoke`: its cases in order, and a teardown that nothing skips."""

import codecs
import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tpuctl import masking
from tpuctl.app import bench_results, lease
from tpuctl.app.app import App
from tpuctl.app.benchmark import Benchmark, require_measurable
from tpuctl.bench.measure import require_room
from tpuctl.bench.prompt_file import read_prompts
from tpuctl.bench.result import Result
from tpuctl.client import features
from tpuctl.client.endpoint import Http
from tpuctl.client.probes import NAMES, NotOffered, Probes
from tpuctl.client.request_form import Prompt
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import logs
from tpuctl.deployment.serving import clients
from tpuctl.deployment.summary import summarise
from tpuctl.errors import (
    AccessError,
    CheckFailedError,
    CloudError,
    PreemptedError,
    ServerError,
    TpuctlError,
    UsageError,
    as_error,
)
from tpuctl.events import step
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight.memory import context_length
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Attempt

_KEPT_CHARACTERS = 100_000  # of each of the command's streams


@dataclass
class Case:
    name: str
    status: Literal["pass", "fail", "skipped"] = "skipped"
    message: str = "An earlier step failed."
    seconds: float = 0
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Options:
    folder: Path  # for results and logs
    command: list[str]
    show_output: Callable[[str, bytes], None]  # takes that command's stream, by name, and a piece of it
    end_output: Callable[[], None]
    with_bench: bool
    show_bench: Callable[[Result], None]
    skip_checks: bool


class _Tail:
    """The end of a stream. It is masked before it is cut, or the end of a secret could stay."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stream = masking.Stream()
        self._text = ""
        self._length = 0

    def add(self, data: bytes) -> None:
        self._keep(self._stream.feed(self._decoder.decode(data)))

    def text(self) -> str:
        self._keep(self._stream.finish())
        left_out = self._length - len(self._text)
        return f"[{left_out:,} earlier characters are left out]\n{self._text}" if left_out else self._text

    def _keep(self, text: str) -> None:
        self._length += len(text)
        self._text = (self._text + text)[-_KEPT_CHARACTERS:]


class Smoke:
    def __init__(self, app: App, recipe: Recipe, options: Options) -> None:
        self._app = app
        self._recipe = recipe
        self._options = options
        benches = options.with_bench or recipe.bench.at_least or recipe.bench.at_most
        if benches and not recipe.serve:
            raise UsageError(
                f"{recipe.name} has no server to benchmark.",
                "Add `serve`, or leave out --bench and the thresholds.",
            )
        if benches:
            require_measurable(recipe.serve[0], on_the_vm=not recipe.service)
        self._last_cases = [
            *(["Bench"] if benches else []),
            *(["Command"] if options.command else []),
            "Down",
        ]
        self.cases: dict[str, Case] = {}
        self._list_cases(Resolved.of_recipe(recipe))
        self._deployment: Deployment | None = None
        self._prompts: list[Prompt] = []
        self._lease = contextlib.ExitStack()
        self._url: str | None = None
        self.printed: dict[str, dict[str, str]] = {}  # by case and stream
        self.found: dict[str, Any] = {"command_exit": None, "bench": None}

    def run(self) -> TpuctlError | None:
        """Run every case that can be run, and return what failed."""
        error = None
        try:
            self._case("Up", self._up)
            self._use()
        except BaseException as cause:
            error = as_error(cause)
        try:
            self._case("Down", functools.partial(self._down, error))
        except TpuctlError as teardown:  # what may be billing matters most
            error = teardown
        return error

    def _list_cases(self, resolved: Resolved) -> None:
        """List the cases in order. What a model takes besides text is known only once it is planned."""
        checks = [
            self._title(name, server)
            for server in resolved.recipe.serve
            for name in (*NAMES, *features.names(server, resolved.facts_of(server)))
        ]
        self.cases = {name: self.cases.get(name) or Case(name) for name in ("Up", *checks, *self._last_cases)}

    def _title(self, check: str, server: Server) -> str:
        return f"{check} of {server.served_name}" if len(self._recipe.serve) > 1 else check

    def _case(self, name: str, work: Callable[[], str | None]) -> None:
        case = self.cases[name]
        start = time.monotonic()
        try:
            case.message = masking.masked(work() or "")
            case.status = "pass"
        except NotOffered as reason:
            case.message = str(reason)
        except BaseException as cause:
            error = as_error(cause)
            case.status = "fail"
            case.message = masking.masked(self._app.addressed(error.message))
            case.detail = "\n".join([*error.log, self._app.addressed(error.hint or "")]).strip()
            raise error from error.__cause__
        finally:
            case.seconds = round(time.monotonic() - start, 3)

    def _up(self) -> str:
        recipe = self._recipe
        if self._options.command:
            clients.require_program(self._options.command)
        checked = lease.plan(self._app, recipe, self._options.skip_checks)
        self._list_cases(Resolved(checked.real))
        if "Bench" in self.cases:
            running = checked.plan.effective
            self._prompts = read_prompts(running.bench)
            require_room(running.bench, self._prompts, context_length(running.serve[0].args))
        logs_to = self._options.folder / logs.FOLDER
        self._deployment = self._lease.enter_context(lease.lease(self._app, checked, logs_to=logs_to))
        self._url = summarise(self._deployment).url
        return f"{recipe.tpu.type} in {self._deployment.record.zone}"

    def _use(self) -> None:
        """Make all of the endpoint's checks and, if they pass, run the benchmark and the command."""
        deployment = self._deployment
        assert deployment
        tpu = deployment.record.wanted[-1]
        failures = []
        for server in self._recipe.serve:
            http = Http(str(self._url), clients.api_key(deployment))
            runs = clients.entry_of(deployment, server.served_name)
            record = deployment.record
            probes = Probes(http, runs, bool(record.gateway_port or record.service)).all()
            probes |= features.Features(http, runs, is_a_stand_in=record.sandbox).all()
            for check, probe in probes.items():
                name = self._title(check, server)
                try:
                    if name in self.cases:
                        self._case(name, functools.partial(self._shown, name, probe))
                except (CheckFailedError, ServerError) as error:
                    failures.append(f"{name}: {error.message}")
        for name, work in (("Bench", self._bench), ("Command", self._user_command)):
            try:
                if name in self.cases and not failures:
                    self._case(name, work)
            except (CheckFailedError, ServerError) as error:
                failures.append(f"{name}: {error.message}")
        if failures:
            self._blame_a_lost_tpu(tpu, failures)
            raise CheckFailedError("\n".join(failures), f"The logs are in {self._options.folder}.")

    def _blame_a_lost_tpu(self, tpu: Attempt, failures: list[str]) -> None:
        """Raise if the TPU has ended, and give that as the reason of each case that has failed."""
        deployment = self._deployment
        assert deployment
        with contextlib.suppress(CloudError, AccessError):
            deployment.refresh_until_settled(tpu)
        if not (end := deployment.reload().attempt(tpu.resource_id).end):
            return
        for case in self.cases.values():
            if case.status == "fail":
                case.detail = f"{case.message}\n{case.detail}".strip()
                case.message = end.reason
        kind = PreemptedError if end.kind == "preempted" else CloudError
        raise kind("\n".join([f"The TPU was lost during the run. {end.reason}", *failures]))

    def _shown(self, name: str, probe: Callable[[], str]) -> str:
        with step(self._app.emit, "probe", name) as line:
            try:
                line.outcome = probe()
                return line.outcome
            except NotOffered as reason:
                line.outcome = f"skipped: {reason}"
                skipped = reason
        raise skipped

    def _bench(self) -> str:
        assert self._deployment
        settings = self._deployment.record.effective.bench
        settings = settings.model_copy(update={"at_most": {"failed": 0, **settings.at_most}})
        side: Literal["client", "vm"] = "client" if self._recipe.service else "vm"
        result = bench_results.new_result(self._app, self._recipe.name, side, settings, None)
        benchmark = Benchmark(self._app, self._deployment, settings, self._prompts, result)
        work = functools.partial(benchmark.run, self._options.skip_checks)
        files, error = bench_results.measure_and_save(result, self._options.folder / "bench", work)
        self.found["bench"] = result.model_dump(mode="json")
        self._options.show_bench(result)
        if error:
            raise error
        return files["html"]

    def _user_command(self) -> str:
        assert self._deployment
        env = clients.environment(self._deployment, self._url)
        tails = {"stdout": _Tail(), "stderr": _Tail()}

        def receive(stream: str, data: bytes) -> None:
            tails[stream].add(data)
            with contextlib.suppress(OSError):  # the report is still wanted when the terminal is gone
                self._options.show_output(stream, data)

        try:
            status = clients.run_piped(self._options.command, env, receive)
        finally:
            self.printed["Command"] = {stream: tail.text() for stream, tail in tails.items()}
            self._options.end_output()
        self.found["command_exit"] = status
        if status:
            raise CheckFailedError(f"{self._options.command[0]} exited with status {status}.")
        return "exited with status 0"

    def _down(self, failure: TpuctlError | None) -> str:
        deployment = self._app.current
        if not deployment:
            raise NotOffered("nothing was created")
        self._lease.__exit__(type(failure) if failure else None, failure, None)
        if failure and deployment.record.state != "deleted":  # `up` failed, and then so did its teardown
            raise failure
        return deployment.record.may_live_on or "confirmed gone"
