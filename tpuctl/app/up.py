"""`up` and `restart`: the one way from a recipe to a deployment that is ready."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tpuctl.app import planner, recipes
from tpuctl.app.app import App
from tpuctl.app.planner import Checked, Situation
from tpuctl.clock import span
from tpuctl.deployment import attach, converge, down, guarding, registration
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import Helper
from tpuctl.deployment.failure import Verdict
from tpuctl.deployment.hosts import tunnel
from tpuctl.deployment.serving import applied, gateway
from tpuctl.errors import Hangup, HangupError, TpuctlError, UsageError
from tpuctl.plan import own_folders
from tpuctl.plan.plan import Plan
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.service import rollout
from tpuctl.state import transitions
from tpuctl.state.record import Phase, Record


@dataclass(frozen=True, kw_only=True)
class Options:
    on_failure: Verdict = "delete"  # of a TPU that has never been ready
    ask: Callable[[Deployment, TpuctlError], Verdict] | None = None  # asks the user, in place of that
    with_tunnel: bool = True
    local_port: int | None = None
    with_guardian: bool = True  # for `tpu.on_preempt: recreate`
    detach: bool = False
    resumes: bool = False  # the caller tries again after a failure that may pass


def up(
    app: App, requested: Recipe, options: Options, skip_checks: bool = False, run_setup: bool = False
) -> tuple[Deployment, list[Phase]]:
    """Make, resume, repair or change the deployment that has the recipe's name."""
    situation = Situation(skip_checks=skip_checks, run_setup=run_setup)
    return _up(
        app, requested.name, functools.partial(_with_a_longer_lifetime, app, requested), situation, options
    )


def _with_a_longer_lifetime(app: App, requested: Recipe, existing: Record | None) -> Recipe:
    """Return the recipe with the lifetime that another machine has raised, if the file's has not changed."""
    stated = requested.limits.lifetime
    if not (existing and stated and stated == existing.lifetime_given_here):
        return requested
    if existing.lifetime and existing.lifetime <= stated:
        return requested
    app.warn(
        f"Another machine has raised limits.lifetime, and that stays. To go back to {span(stated)}: "
        f"tpuctl up {existing.id} --set limits.lifetime={stated}s"
    )
    limits = requested.limits.model_copy(update={"lifetime": existing.lifetime})
    return requested.model_copy(update={"limits": limits})


def up_again(
    app: App, record: Record, overrides: Overrides, options: Options, skip_checks: bool, run_setup: bool
) -> tuple[Deployment, list[Phase]]:
    """Like `up`, from what a deployment last ran. A deleted one, or another name, gives a new deployment."""
    name = overrides.name or record.name
    namesake = app.context.store.named(name)
    if namesake and namesake.id != record.id and namesake.intent == "up":
        raise UsageError(f"Another deployment is called {name} ({namesake.id}).", "Choose another --name.")
    situation = Situation(
        skip_checks=skip_checks,
        run_setup=run_setup or record.sandbox_runs_commands,
        is_from_record=True,
        keeps_folders=not any(one.startswith(("serve", "cache")) for one in overrides.sets),
    )

    def recalled(latest: Record | None) -> Recipe:
        recipe = recipes.recall(latest or record, overrides)
        if not latest:
            own_folders.require_our_own(record, recipe)
        return recipe

    return _up(app, name, recalled, situation, options)


def _up(
    app: App, name: str, recipe_of: Callable[[Record | None], Recipe], situation: Situation, options: Options
) -> tuple[Deployment, list[Phase]]:
    app.nothing_bills_yet = not app.context.store.unreadable()
    _finish_pending_deletion(app, name)
    deployment = planner.find_existing(app, name)
    # The lock is taken before planning, or the plan could undo what another command has just done.
    with _holding(deployment) if deployment else contextlib.nullcontext():
        if deployment:
            has_tpu = _follow_and_pull(deployment, situation.is_from_record)
            situation = replace(situation, existing=deployment.record, has_tpu=has_tpu)
        _require_free_port(deployment, options.local_port)
        checked = planner.plan(app, recipe_of(situation.existing), situation)
        deployment = deployment or register(app, checked)
        deployment.apply(transitions.set_made_for_a_job, False)
        with _outliving_the_terminal(deployment, options):
            phases = (_queue_and_detach if options.detach else start)(deployment, checked.plan, options)
        if checked.plan.effective.service and not gateway.public_url(deployment.record):
            app.new_api_key = rollout.apply_exposure(deployment, checked.plan)
    return deployment, phases


def register(app: App, checked: Checked) -> Deployment:
    """Write the record of a new deployment. Nothing is requested yet."""
    app.current = registration.new_deployment(app.context, checked.plan, checked.target)
    return app.current


def start(deployment: Deployment, plan: Plan, options: Options) -> list[Phase]:
    """Take a recorded deployment to its plan, and start its background processes."""
    bring_about = rollout.up if deployment.record.service else converge.converge
    phases = bring_about(deployment, plan, options.ask or options.on_failure, resumes=options.resumes)
    if options.with_guardian:
        ensure_guardian(deployment, plan)
    _update_tunnel(deployment, options)
    return phases


def restart(
    app: App, deployment: Deployment, sets: Sequence[str], skip_checks: bool, drain: float | None = None
) -> list[Phase]:
    """Start the servers anew on the same TPU, with these changes to the recipe that it runs.

    `drain` is how many seconds their requests may still take.
    """
    if drain is not None and deployment.record.service:
        raise UsageError(
            "A service drains each replica by itself, while the others serve.", "Leave out --drain."
        )
    with deployment.exclusive():
        _follow_and_pull(deployment, is_from_record=True)
        requested = reload(deployment.record.requested_json, Overrides(sets))
        if requested.name != deployment.record.name:
            raise UsageError(
                "A deployment cannot be renamed.",
                f"For a second one: tpuctl up {deployment.record.id} --name {requested.name}",
            )
        plan = planner.plan(app, requested, Situation.of_running(deployment.record, skip_checks)).plan
        plan = plan if drain is None else replace(plan, drain_seconds=drain)
        deployment.apply(transitions.set_made_for_a_job, False)
        phases = (rollout.restart if deployment.record.service else converge.restart)(deployment, plan)
    ensure_guardian(deployment, plan)
    _update_tunnel(deployment, Options(with_tunnel=False))
    return phases


def ensure_guardian(deployment: Deployment, plan: Plan) -> None:
    """Start the guardian if `tpu.on_preempt` is `recreate`, or a job may be retried.

    If this command has every secret, one that runs is restarted, so that it gets their present values.
    """
    if plan.effective.service or (
        plan.effective.tpu.on_preempt != "recreate" and not deployment.record.retrying_jobs
    ):
        return
    guardian = Helper(deployment, "guardian")
    if plan.secret_names and set(plan.secret_names) <= set(plan.secret_values):
        guardian.stop()
    if plan.can_set_up_a_new_tpu:
        guardian.ensure()
    if not guardian.is_running:
        deployment.context.warn(f"A preempted TPU will not be replaced. {guarding.state_of(deployment)[1]}")


def _finish_pending_deletion(app: App, name: str) -> None:
    record = app.context.store.named(name)
    if record and record.intent == "down" and record.state != "deleted":
        sandbox = app.sandbox
        down.down(app.work_on(record))
        app.current = None
        app.sandbox = sandbox


@contextlib.contextmanager
def _holding(deployment: Deployment) -> Iterator[None]:
    """Hold the lock. After a failure, the recovery from preemptions goes on or is said to be off."""
    try:
        with deployment.exclusive():
            yield
    except TpuctlError:
        guarding.resume(deployment)
        raise


def _follow_and_pull(deployment: Deployment, is_from_record: bool) -> bool:
    """Bring the record up to date with Google and the VM, and return whether there is a TPU or a request."""
    has_tpu = attach.follow_if_replaced(deployment)
    if not has_tpu:
        applied.pull_limits(deployment)  # a preempted node may still be there
    elif deployment.record.service:
        rollout.catch_up(deployment, is_from_record)
    elif is_from_record:
        applied.pull_to_change(deployment)
    else:
        applied.pull(deployment)
    return has_tpu


def _require_free_port(deployment: Deployment | None, local_port: int | None) -> None:
    """Try the tunnel's port now, and not after an hour's wait for a TPU."""
    link = tunnel.running(deployment) if deployment else None
    if local_port and not (link and link.port == local_port):
        tunnel.listen_on(local_port).close()


@contextlib.contextmanager
def _outliving_the_terminal(deployment: Deployment, options: Options) -> Iterator[None]:
    """If the terminal is closed during the block, leave the rest to the guardian."""
    try:
        yield
    except (Hangup, HangupError):
        if deployment.record.intent == "up":
            _carry_on_in_the_background(deployment, options)
        raise


def _queue_and_detach(deployment: Deployment, plan: Plan, options: Options) -> list[Phase]:
    if deployment.record.service:  # its controller carries on
        return rollout.up(deployment, plan, options.ask or options.on_failure, detach=True)
    phases = converge.converge(deployment, plan, options.ask or options.on_failure, only_queue=True)
    _carry_on_in_the_background(deployment, options)
    return phases


def _carry_on_in_the_background(deployment: Deployment, options: Options) -> None:
    """Restart the guardian, and give it the options of the `up` that it is to finish."""
    deployment.apply(transitions.set_awaits_guardian, True)
    guardian = Helper(deployment, "guardian")
    guardian.stop()
    guardian.ensure([json.dumps([options.on_failure, options.with_tunnel, options.local_port])])


def _update_tunnel(deployment: Deployment, options: Options) -> None:
    """Start the tunnel if it is wanted, or check the one that runs. With no server, stop it."""
    before = tunnel.running(deployment)
    if not deployment.record.servers:
        tunnel.stop(deployment)
    elif options.with_tunnel or before:
        with deployment.step("tunnel", "Tunnel") as line:
            link = tunnel.ensure(deployment, options.local_port)
            line.outcome = f"127.0.0.1:{link.port}"
            line.changed = not before or before.pid != link.pid
