"""The Python API. It imports the rest only when it is used."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, cast

from tpuctl import masking
from tpuctl.errors import Terminated, TpuctlError, UsageError, as_error, interrupt_behind
from tpuctl.events import Emit, Event

if TYPE_CHECKING:
    from tpuctl.app.app import App
    from tpuctl.jobs.job import StartedJob

P = ParamSpec("P")
R = TypeVar("R")
_Path = str | os.PathLike[str]


class Deployment:
    """A deployment or a service. Leaving its `with` block deletes it if `up` made it, and not otherwise."""

    def __init__(self, summary: Mapping[str, Any], on_event: Emit | None = None) -> None:
        self._on_event = on_event
        self._is_ours = True
        self._take(summary)

    def _take(self, summary: Mapping[str, Any]) -> None:
        self.name: str = summary["name"]
        self.id: str = summary["id"]
        self.url: str | None = summary["url"]  # None for a bare TPU
        self.models: list[str] = summary["models"]
        self.sandbox: bool = summary["sandbox"]

    def __repr__(self) -> str:
        where = " in the sandbox" if self.sandbox else ""
        return f"<Deployment {self.name} ({self.id}){where}, models={self.models}, url={self.url!r}>"

    def __enter__(self) -> Self:
        self._leaving = contextlib.ExitStack()
        if self._is_ours:
            self._leaving.enter_context(_unwinding_on_sigterm())
            self._leaving.push(self._leave)
        return self

    def __exit__(self, *details: Any) -> None:
        self._leaving.__exit__(*details)

    def status(self) -> dict[str, Any]:
        """Look at it, and return what `tpuctl status --json` prints."""
        from tpuctl.deployment.status import status

        with _app(self._on_event) as app:
            summary: dict[str, Any] = masking.masked_data(status(app.deployment(self.id)).to_json())
        self._take(summary)
        return summary

    def logs(
        self,
        *,
        tail: int | None = None,
        step: str | None = None,
        model: str | None = None,
        worker: int | str = 0,
        replica: str | None = None,
    ) -> str:
        """Return the server's log, or another, as the options of `tpuctl logs` choose it."""
        from tpuctl.app import reading_logs

        wanted = reading_logs.Wanted(step=step, model=model, worker=str(worker), replica=replica, tail=tail)
        with _app(self._on_event) as app, reading_logs.opened(app.deployment(self.id), wanted) as (_, lines):
            return masking.masked("".join(f"{line}\n" for line in lines))

    def restart(
        self, *, sets: Sequence[str] = (), skip_checks: bool = False, drain: str | timedelta | None = None
    ) -> None:
        """Start the server anew, or replace a service's replicas, with these changes to the recipe.

        `drain` is how long requests under way may take first. Default: two minutes.
        """
        from tpuctl.app.up import restart
        from tpuctl.deployment.summary import summarise

        with _app(self._on_event) as app:
            deployment = app.deployment(self.id)
            seconds = None if drain is None else _seconds(drain, "drain", may_be_zero=True)
            restart(app, deployment, _listed(sets), skip_checks, seconds)
            self._take(summarise(deployment).to_json())

    def extend(self, duration: str | timedelta) -> datetime | None:
        """Move the deadline by a time such as "2h", and return the new one."""
        from tpuctl.app.extending import extend

        with _app(self._on_event) as app:
            seconds = _seconds(duration, "duration")
            deployment = app.deployment(self.id)
            extend(deployment, seconds)
            return deployment.record.deadline

    def down(self) -> None:
        """Delete the TPU, and raise `tpuctl.Error` unless Google confirms it."""
        from tpuctl.app import teardown
        from tpuctl.deployment.failure import timeouts_after

        with _app(self._on_event) as app:
            deployment = app.work_on(app.context.store.choose(self.id))
            teardown.save_and_delete_one(deployment, timeouts_after(None), is_its_maker=self._is_ours)

    def _leave(self, _kind: object, raised: BaseException | None, _traceback: object) -> None:
        from tpuctl.app import teardown

        with _app(self._on_event, unwinding=raised) as app:
            deployment = app.work_on(app.context.store.choose(self.id))
            teardown.end_lease(deployment, as_error(raised) if raised else None)


def up(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    *,
    name: str | None = None,
    project: str | None = None,
    zone: str | None = None,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    skip_checks: bool = False,
    on_event: Callable[[Event], None] | None = None,
) -> Deployment:
    """Make a new deployment, with a unique name and always with a lifetime. If that fails, it is deleted.

    `on_event` gets the steps, notices and warnings that are otherwise printed on stderr.
    """
    from tpuctl import paths
    from tpuctl.app import lease, recipes
    from tpuctl.deployment.summary import summarise
    from tpuctl.plan.short_lived import USUAL_LIFETIME, short_lived
    from tpuctl.recipe.loader import Overrides, from_mapping

    with _app(on_event) as app:
        app.sandbox = sandbox
        app.nothing_bills_yet = True
        overrides = Overrides(_listed(sets), name, project, zone)
        if isinstance(recipe, Mapping):
            requested = from_mapping(recipe, overrides, paths.defaults_file())
        else:
            requested = recipes.load(os.fspath(recipe), overrides, skip_checks)
        checked = lease.plan(app, short_lived(requested, name, USUAL_LIFETIME), skip_checks)
        with lease.lease(app, checked, hand_over=True) as deployment:
            return Deployment(summarise(deployment).to_json(), on_event)


def connect(name: str | None = None, *, on_event: Callable[[Event], None] | None = None) -> Deployment:
    """Return a deployment or service that this machine knows, by its name or id, with its tunnel up."""
    from tpuctl.deployment.hosts import tunnel
    from tpuctl.deployment.summary import summarise

    with _app(on_event) as app:
        deployment = app.deployment(name)
        deployment.require_wanted()
        if deployment.record.model_names and deployment.record.hosts:
            tunnel.ensure(deployment)
        found = Deployment(summarise(deployment).to_json(), on_event)
    found._is_ours = False
    return found


@dataclass(frozen=True)
class BatchResult:
    """How a batch stands. Rows that failed are in the file `errors`."""

    total: int
    succeeded: int
    failed: int
    input_tokens: int
    output_tokens: int
    dollars: float | None
    output: str
    errors: str
    sandbox: bool


def batch(
    input: _Path,
    output: _Path,
    *,
    on: str | Deployment | None = None,
    url: str | None = None,
    recipe: _Path | None = None,
    tpus: int | None = None,
    errors: _Path | None = None,
    model: str | None = None,
    concurrency: int | None = None,
    retry_failed: bool = False,
    ordered: bool = False,
    patience: str | timedelta = "30m",
    price: float | None = None,
    project: str | None = None,
    zone: str | None = None,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    skip_checks: bool = False,
    on_event: Callable[[Event], None] | None = None,
) -> BatchResult:
    """Answer a file of requests, each exactly once, as `tpuctl batch` does. A second call goes on."""
    from pathlib import Path

    from tpuctl.app import batch as use_case
    from tpuctl.app.batch_source import Where

    with _app(on_event) as app:
        if any(count is not None and count < 1 for count in (tpus, concurrency)):
            raise UsageError("tpus and concurrency must be at least 1.")
        where = Where(
            on=on.id if isinstance(on, Deployment) else on, url=url, tpus=tpus, project=project, zone=zone,
            recipe=os.fspath(recipe) if recipe else None, sets=_listed(sets), price=price, sandbox=sandbox,
            skip_checks=skip_checks,
        )  # fmt: skip
        request = use_case.Request(
            input=Path(input), output=Path(output), where=where, errors=Path(errors) if errors else None,
            model=model, concurrency=concurrency, patience=_seconds(patience, "patience"),
            retry_failed=retry_failed, ordered=ordered,
        )  # fmt: skip
        with use_case.opened(app, request) as work:
            work.run()
        found = work.document()
        if found["failed"]:
            app.warn(f"{found['failed']:,} of {found['total']:,} rows failed. {work.results.first_failure}")
    found["dollars"] = found["cost"]["total"]
    return BatchResult(**{field.name: found[field.name] for field in fields(BatchResult)})


class Job(Generic[R]):
    """A function that was submitted. Another process on this machine gets it with `tpuctl.attach(job.id)`."""

    def __init__(self, job_id: str, on_event: Emit | None = None) -> None:
        self.id = job_id
        self._on_event = on_event

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> str:
        """Return running, succeeded, failed, cancelled or lost."""
        with self._open() as job:
            job.refresh()
            return job.record.state

    def logs(self) -> str:
        """Return what it has written so far."""
        written = bytearray()
        with self._open() as job:
            job.refresh()
            job.show(lambda _host, _stream, data: written.extend(data))
        return masking.masked(written.decode(errors="replace"))

    def result(self, timeout: float | None = None) -> R:
        """Wait for it, delete a TPU that was made for it, and return its value or raise its exception."""
        from tpuctl.jobs.functions import outcome_of

        with self._open() as job:
            if not job.wait_and_collect(float("inf") if timeout is None else timeout):
                raise TimeoutError(f"{self.id} is still running.")
            return cast(R, outcome_of(job))

    def cancel(self) -> None:
        with self._open() as job:
            job.cancel()
            job.collect()

    @contextlib.contextmanager
    def _open(self) -> Iterator[StartedJob]:
        from tpuctl.app import run_job

        with _app(self._on_event) as app, run_job.opened(app, self.id) as job:
            yield job


def attach(job_id: str, *, on_event: Callable[[Event], None] | None = None) -> Job[Any]:
    """Return a job that any process on this machine has submitted."""
    job: Job[Any] = Job(job_id, on_event)
    with job._open():
        return job


class RemoteFunction(Generic[P, R]):
    """Calling it runs it on a TPU. `local` is the function itself."""

    def __init__(
        self,
        function: Callable[P, R],
        env: Sequence[str],
        use_tpu: bool,
        where: dict[str, Any],
        on_event: Emit | None = None,
        to_resume: Mapping[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.local = function
        self._env = env
        self._use_tpu = use_tpu
        self._where = where
        self._to_resume = to_resume or {}
        self._on_event = on_event

    def __repr__(self) -> str:
        where = [f"{key}={self._where[key]!r}" for key in ("tpu", "recipe", "on") if self._where.get(key)]
        return f"<RemoteFunction {', '.join([self.local.__qualname__, *where])}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        from tpuctl.app.run_job import follow_and_collect
        from tpuctl.display.job_output import Printer
        from tpuctl.jobs.functions import outcome_of

        with _app(self._on_event) as app, contextlib.closing(self._start(app, args, kwargs)) as job:
            with contextlib.closing(Printer(job.record.hosts)) as printer:
                follow_and_collect(app, job, printer)
            return cast(R, outcome_of(job))

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Return once it has started. Its result stays until it is collected, or the TPU's lifetime ends."""
        from tpuctl.app.run_job import describe_detached

        with _app(self._on_event) as app, contextlib.closing(self._start(app, args, kwargs)) as job:
            app.say(describe_detached(job))
            return Job(job.record.id, self._on_event)

    def _start(self, app: App, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StartedJob:
        from tpuctl.app.run_job import Where, start
        from tpuctl.jobs.functions import of_call
        from tpuctl.jobs.resuming import Options

        app.nothing_bills_yet = True
        submission = of_call(self.local, args, kwargs, Options(**self._to_resume))
        submission.forward(self._env)
        submission.uses_tpu = self._use_tpu
        return start(app, submission, Where(**self._where), detached=False)


def remote(
    *,
    tpu: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    on: str | Deployment | None = None,
    env: Sequence[str] = (),
    use_tpu: bool = True,
    input: _Path | Sequence[_Path] = (),
    checkpoint: _Path | None = None,
    checkpoint_every: str | int | None = None,
    retries: int = 0,
    project: str | None = None,
    zone: str | None = None,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    on_event: Callable[[Event], None] | None = None,
) -> Callable[[Callable[P, R]], RemoteFunction[P, R]]:
    """Run a module's function on a TPU of its own (`tpu` or `recipe`), or `on` a deployment.

    `input`, `checkpoint`, `checkpoint_every` and `retries` are the options of `tpuctl run`.
    """
    where = {
        "tpu": tpu,
        "recipe": recipe and os.fspath(recipe),
        "on": on.id if isinstance(on, Deployment) else on,
        "project": project,
        "zone": zone,
        "sets": _listed(sets),
        "sandbox": sandbox,
    }
    to_resume = {
        "checkpoint": checkpoint and os.fspath(checkpoint),
        "checkpoint_every": checkpoint_every,
        "retries": retries,
        "inputs": [os.fspath(one) for one in ([input] if isinstance(input, str | os.PathLike) else input)],
    }
    return lambda function: RemoteFunction(function, _listed(env), use_tpu, where, on_event, to_resume)


def _seconds(duration: str | timedelta, name: str, may_be_zero: bool = False) -> int:
    from tpuctl.recipe.values import parse_duration, parse_patience

    try:
        return (parse_patience if may_be_zero else parse_duration)(
            f"{duration.total_seconds():.0f}s" if isinstance(duration, timedelta) else duration
        )
    except ValueError as error:
        raise UsageError(f"{name}: {error}.", 'Give a time such as "2h", or a timedelta.') from None


def _listed(texts: Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM, which is how CI cancels a job, into an exception. The process still ends by it."""
    import signal
    import threading

    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    ):
        yield
        return
    received = False

    def terminate(*_: object) -> None:
        nonlocal received
        received = True
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def _app(on_event: Emit | None, unwinding: BaseException | None = None) -> Iterator[App]:
    """Run one call of the API. `unwinding` is the exception that a `with` block is being left by."""
    from tpuctl.app.app import App
    from tpuctl.display.progress import Progress

    progress = Progress()
    app = App(_shielded(on_event) if on_event else progress)
    handled_before = None if unwinding else sys.exception()
    try:
        with _unwinding_on_sigterm():
            yield app
    except (TpuctlError, KeyboardInterrupt) as cause:
        error = as_error(cause)
        app.note_failure(error)
        for note in filter(None, [*error.log, error.hint, error.aftermath]):
            error.add_note(note)
        masking.mask_exception(error, spared=unwinding or handled_before)
        if not (interrupt := interrupt_behind(error, handled_before)):
            raise
        # As an `Error`, a loop that retries would answer Ctrl-C by requesting another TPU.
        if error.aftermath:
            interrupt.add_note(error.aftermath)
            if error.billing is not False:
                app.warn("\n".join([error.message, *error.__notes__]))
        raise interrupt from None
    except Exception as other:  # a bug, or what a remote function raised
        masking.mask_exception(other, spared=unwinding or handled_before)
        raise
    finally:
        progress.pause()
        app.close()


def _shielded(on_event: Emit) -> Emit:
    """Return a callback whose own failure is logged, since it must not cut a teardown short."""

    def emit(event: Event) -> None:
        try:
            on_event(replace(event, text=masking.masked(event.text), title=masking.masked(event.title)))
        except Exception:
            import logging

            logging.getLogger("tpuctl").exception("on_event failed")

    return emit
