"""A TPU that one command makes for itself: up, use, down, whatever happens."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tpuctl.app import planner, teardown, up
from tpuctl.app.app import App
from tpuctl.app.planner import Checked, Situation
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.errors import TeardownError, TpuctlError, UsageError, as_error
from tpuctl.recipe.models import Recipe
from tpuctl.state import transitions


def plan(app: App, requested: Recipe, skip_checks: bool) -> Checked:
    """Plan a leased deployment. It will be deleted, so it must not have the name of one in use."""
    namesake = app.context.store.named(requested.name)
    if namesake and namesake.state != "deleted":
        raise UsageError(
            f"{requested.name} exists already, and this would delete it.", "Choose another --name."
        )
    if requested.service and requested.service.expose:
        app.warn("service.expose is left out, since this service is only for this program. Its tunnel works.")
    return planner.plan(app, requested, Situation(skip_checks=skip_checks))


@contextlib.contextmanager
def lease(
    app: App,
    checked: Checked,
    options: up.Options | None = None,
    *,
    logs_to: Path | None = None,
    hand_over: bool = False,
    for_a_job: bool = False,
    retrying_job: str | None = None,
) -> Iterator[Deployment]:
    """Yield a new deployment once it is ready, and delete it when the block ends, also by a signal.

    With `hand_over` it stays if the block succeeds, and is then the caller's to delete.
    One that is `for_a_job` ends with the last job on it.
    For a `retrying_job`, a TPU that is preempted while it is set up is replaced.
    """
    deployment = up.register(app, checked)
    with deleted_afterwards(deployment, logs_to=logs_to, unless_it_succeeds=hand_over):
        if for_a_job:
            deployment.apply(transitions.set_made_for_a_job, True)
        if retrying_job:
            deployment.apply(transitions.add_retrying_job, retrying_job)
        up.start(deployment, checked.plan, options or up.Options())
        if retrying_job:
            deployment.apply(transitions.remove_retrying_job, retrying_job)
        yield deployment


@contextlib.contextmanager
def deleted_afterwards(
    deployment: Deployment, *, logs_to: Path | None = None, unless_it_succeeds: bool = False
) -> Iterator[None]:
    """Delete the deployment when the block ends. A failure of the block is told that nothing bills."""
    try:
        yield
    except BaseException as cause:
        error = as_error(cause)
        if isinstance(error, TeardownError) and deployment.record.intent == "down":
            raise  # `up` has tried already, and has left it to the reaper
        try:
            teardown.end_lease(deployment, error, logs_to)
        except TpuctlError as unconfirmed:  # what may be billing matters most
            unconfirmed.message = "\n".join(dict.fromkeys([error.message, unconfirmed.message]))
            raise
        if error.billing is not False or not error.aftermath:
            ownership_of(deployment).conclude(error, was_torn_down=True)
        raise error from error.__cause__
    if not unless_it_succeeds:
        teardown.end_lease(deployment, None, logs_to)
