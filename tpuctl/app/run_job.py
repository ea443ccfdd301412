"""Getting a job onto a TPU, for `run` and for the Python API alike."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from tpuctl import advice, paths
from tpuctl.app import job_checks, job_watcher, lease, recipes, up
from tpuctl.app.app import App
from tpuctl.app.planner import Checked
from tpuctl.clock import rfc3339, span
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import Hangup, TpuctlError, UsageError
from tpuctl.jobs import launch, retries
from tpuctl.jobs.job import StartedJob
from tpuctl.jobs.logs import Show
from tpuctl.jobs.payload import Payload
from tpuctl.jobs.record import JobStore, started_by_this_process
from tpuctl.jobs.submission import Submission
from tpuctl.plan.short_lived import USUAL_LIFETIME, short_lived
from tpuctl.recipe.accelerators import hosts_of
from tpuctl.recipe.loader import Overrides, for_a_job, name_from
from tpuctl.state.record import Record


@dataclass(frozen=True)
class Where:
    on: str | None = None
    tpu: str | None = None
    recipe: str | None = None
    name: str | None = None
    project: str | None = None
    zone: str | None = None
    sets: Sequence[str] = ()
    sandbox: bool = False
    skip_checks: bool = False


def start(app: App, submission: Submission, where: Where, detached: bool) -> StartedJob:
    """Start a job on a deployment, or on a TPU of its own. That TPU is deleted if the job does not start."""
    makes_one = bool(where.tpu or where.recipe)
    if (where.on and makes_one) or (where.tpu and where.recipe):
        raise UsageError("Give only one of --on, --tpu and --recipe.")
    if not makes_one and (where.sets or where.name or where.zone):
        raise UsageError("--set, --name and --zone are for a new TPU.", "Add --tpu or --recipe.")
    if not (makes_one or where.on):
        raise UsageError(
            "Say where to run it.", "Give --tpu TYPE or --recipe RECIPE for a TPU of its own, or --on NAME."
        )
    app.sandbox = where.sandbox
    app.nothing_bills_yet = True
    deployment = None if makes_one else _existing(app, where)
    data = submission.resuming
    data.require_apart_from(submission.outputs)
    if app.sandbox:
        _require_no_bucket(submission)
    for part in (submission, data, submission.bundle, submission.needs):
        for warning in part.warnings:
            app.warn(warning)
    if app.sandbox:
        app.say(
            "In the sandbox the job runs on this machine's CPU, as you. JAX is the CPU's, "
            "and vllm-tpu is left out."
        )
    job_id = launch.new_id()
    with job_checks.claim_checkpoint(app, job_id, data.checkpoint):
        if deployment:
            return _start_on(app, job_id, deployment, submission, detached)
        return _start_on_a_new_tpu(app, job_id, where, submission, detached)


def _start_on(
    app: App, job_id: str, deployment: Deployment, submission: Submission, detached: bool
) -> StartedJob:
    data = submission.resuming
    record = deployment.record
    if data.retries:
        job_checks.require_replaceable(record.borrowed_tpu, record)
    job_checks.check(app, data, record.target, len(record.hosts) if submission.uses_tpu else 1)
    return _launch(app, job_id, deployment, submission, owns_tpu=False, detached=detached)


def _start_on_a_new_tpu(
    app: App, job_id: str, where: Where, submission: Submission, detached: bool
) -> StartedJob:
    data = submission.resuming
    checked = _plan(app, submission, where)
    tpu = checked.plan.effective.tpu
    if data.retries:
        job_checks.require_replaceable(tpu.existing)
    job_checks.require_room(data, tpu)
    job_checks.check(app, data, checked.target, hosts_of(tpu.type) if submission.uses_tpu else 1)
    options = up.Options(with_tunnel=False, with_guardian=False)
    retrying_job = job_id if data.retries else None
    with lease.lease(
        app, checked, options, hand_over=True, for_a_job=True, retrying_job=retrying_job
    ) as deployment:
        return _launch(app, job_id, deployment, submission, owns_tpu=True, detached=detached)


def _require_no_bucket(submission: Submission) -> None:
    data = submission.resuming
    in_buckets = {
        "--output": any(output.in_a_bucket for output in submission.outputs),
        "--input": any(one.in_a_bucket for one in data.inputs),
        "--checkpoint": data.checkpoint and data.checkpoint.in_a_bucket,
    }
    if options := [option for option, is_in_one in in_buckets.items() if is_in_one]:
        raise UsageError("The sandbox has no buckets.", f"Give {options[0]} a path on this machine.")


@contextlib.contextmanager
def opened(app: App, job_id: str | None) -> Iterator[StartedJob]:
    """Yield a job that this machine has started."""
    store = JobStore(paths.home())
    with contextlib.closing(StartedJob(app.context, store, store.choose(job_id))) as job:
        app.current = job.place.deployment_if_known
        app.sandbox = job.record.sandbox
        if app.current:
            job.notes.follow()
            job_watcher.ensure(job)
            app.resume_recovery(app.current)
        yield job


def _launch(
    app: App, job_id: str, deployment: Deployment, submission: Submission, owns_tpu: bool, detached: bool
) -> StartedJob:
    store = JobStore(paths.home())
    record = launch.new_record(job_id, deployment, submission, owns_tpu)
    started_by_this_process.add(record.id)
    job = StartedJob(app.context, store, record)
    try:
        _start_first_attempt(job, store, launch.new_payload(deployment, submission, detached))
        try:
            _have_it_watched(job)
        except Hangup:  # it has started, so a closed terminal must not end it. Only one such signal counts
            job.missed_a_hangup = True
            _have_it_watched(job)
    except BaseException:
        job.discard()
        job.close()
        raise
    app.current = job.place.deployment
    return job


def _have_it_watched(job: StartedJob) -> None:
    job.notes.follow()
    job_watcher.ensure(job)  # before a guardian can, which may lack the job's secrets
    retries.begin(job.record, job.place.deployment)


def _start_first_attempt(job: StartedJob, store: JobStore, payload: Payload) -> None:
    """Send the job's files, save its record, and only then start it. Preempted before that, it may wait."""
    record = job.record
    deployment = job.place.deployment

    def save() -> None:
        store.save(record)
        if record.retries:
            payload.save(job.folder)

    try:
        launch.send(deployment, job.place.hosts, payload, record)
        save()
        launch.start(deployment, job.place.hosts, payload, record, is_on_a_new_tpu=record.owns_tpu)
    except TpuctlError:
        if not (record.retries and job.place.has_gone() and job.place.was_preempted):
            raise
        deployment.context.warn("The TPU was preempted before the job could start. It gets a new one.")
        record.attempts = 0
        record.is_waiting = True
        save()


def follow_and_collect(app: App, job: StartedJob, show: Show) -> None:
    """Wait for the job's end, and collect it.

    Ctrl-C or a closed pipe cancels it. A closed terminal or a lost network does not.
    """
    _follow(app, job, show)
    while not job.collect():
        _follow(app, job, show)


def _follow(app: App, job: StartedJob, show: Show) -> None:
    try:
        if job.missed_a_hangup:
            raise Hangup
        job.follow(show)
    except (KeyboardInterrupt, BrokenPipeError) as interrupt:
        if isinstance(interrupt, Hangup):
            app.say(f"{job.record.id} goes on. To collect it: tpuctl jobs wait {job.record.id}")
        else:
            app.say("Cancelling the job.")
            with contextlib.suppress(TpuctlError):
                job.cancel()
            job.collect()
        raise
    except TpuctlError as error:
        wait = f"tpuctl jobs wait {job.record.id}"
        advice_given = error.hint if wait in (error.hint or "") else f"To collect it: {wait}"
        error.hint = f"{job.record.id} goes on. {advice_given}"
        raise


def describe_detached(job: StartedJob) -> str:
    """Return what becomes of a job that nobody follows, and of its TPU."""
    deployment = job.place.deployment
    record = job.record
    limit, deadline = _first_limit(deployment.record)
    wait_for_it = f"`tpuctl jobs wait {record.id}`"
    if record.is_watched:
        return _describe_watched(job)
    if launch.ends_its_own_tpu(record):
        return (
            f"{record.id} has started. When it ends, its outputs and logs go to the bucket and its TPU "
            f"deletes itself. {wait_for_it} confirms that."
        )
    until = f"until {wait_for_it} collects it"
    if deadline:
        left = span((deadline - deployment.clock.now()).total_seconds())
        until += f", or the {limit} ends in {left}, at {rfc3339(deadline)}"
    idle = " limits.idle does not end the TPU before then." if deployment.record.idle_limit else ""
    return (
        f"{record.id} has started. "
        f"Its result stays{', and its TPU bills,' if record.owns_tpu else ''} {until}.{idle}"
    )


def _first_limit(record: Record) -> tuple[str, datetime | None]:
    """Return the limit that ends the TPU first, and when."""
    spent_at = record.budget_ends_at
    if spent_at and not (record.deadline and record.deadline <= spent_at):
        return "budget", spent_at
    return "lifetime", record.deadline


def _describe_watched(job: StartedJob) -> str:
    record = job.record
    limit, deadline = _first_limit(job.place.deployment.record)
    duties = ["fetches its checkpoints"] if record.checkpoint_here else []
    if record.retries:
        duties.append("starts it again after a preemption")
    end = ", and its TPU deleted" if record.owns_tpu else ""
    at_most = f" The {limit} ends at {rfc3339(deadline)}." if deadline else ""
    return (
        f"{record.id} has started. A background process {' and '.join(duties)}, for as long as this machine "
        f"is awake. When the job ends, it is collected{end}.{at_most} "
        f"`tpuctl jobs wait {record.id}` gives its status."
    )


def _existing(app: App, where: Where) -> Deployment:
    deployment = app.deployment(where.on)
    deployment.require_one_tpu("a job", "Give the job a TPU of its own, with --tpu.")
    deployment.require_wanted()
    record = deployment.record
    if where.sandbox and not record.sandbox:
        raise UsageError(f"{record.name} is on Google Cloud.", "Leave out --sandbox.")
    if not (record.hosts and record.tpu_was_ready):
        raise UsageError(f"{record.name} is not set up: it is {record.state}.", advice.SEE_PROGRESS)
    return deployment


def _plan(app: App, submission: Submission, where: Where) -> Checked:
    overrides = Overrides(where.sets, where.name, where.project, where.zone)
    if where.recipe:
        requested = recipes.load(where.recipe, overrides, where.skip_checks)
    else:
        name = name_from(submission.what.removesuffix(".py")) or "job"
        requested = for_a_job(name, str(where.tpu), overrides, paths.defaults_file())
    if requested.service:
        raise UsageError(
            "A job runs on one TPU, and this recipe has `service`.", "Leave it out with --set service="
        )
    if requested.serve and submission.uses_tpu:
        raise UsageError(
            f"The server of {requested.name} would hold the TPU's chips.",
            "Use --no-tpu to run beside it, or leave it out with --set serve=",
        )
    if requested.tpu.on_preempt == "recreate" and not submission.resuming.retries:
        app.warn(
            "tpu.on_preempt: recreate holds only until the job starts. A job is not started again "
            "without --retries, so from then on a preempted TPU is not replaced."
        )
    return lease.plan(app, short_lived(requested, where.name, USUAL_LIFETIME), where.skip_checks)
