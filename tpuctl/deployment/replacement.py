"""Replacing a TPU that is lost: preempted, failed, expired or deleted by someone else."""

import contextlib
from datetime import datetime, timedelta

from tpuctl.cloud.provider import ResourceState
from tpuctl.deployment import down
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.tpu import budget, successors
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.errors import AccessError, CloudError, TpuctlError
from tpuctl.plan import own_folders
from tpuctl.plan.plan import Plan
from tpuctl.state import transitions
from tpuctl.state.record import Record


def has_tpu(context: Context, record: Record) -> bool:
    """Whether Google reports a live TPU or a queued request for this record."""
    found = (context.cloud(record.target).get(attempt.ref) for attempt in record.wanted)
    return any(resource and resource.is_alive for resource in found)


def prepare_for_new_tpu(deployment: Deployment, plan: Plan, is_automatic: bool) -> bool:
    """Return whether a TPU must be requested. If so, first delete any dead request, which holds quota.

    A changed project returns False, for the caller to refuse. Automatically, a TPU is requested only
    after a preemption.
    """
    record = deployment.record
    seen = [(attempt, deployment.refresh_until_settled(attempt)) for attempt in record.wanted]
    found = seen[-1][1] if seen else None
    alive = any(resource.is_alive if resource else attempt.outcome == "pending" for attempt, resource in seen)
    must_stay = bool(seen) and not ownership_of(deployment).is_replaceable
    keeps_its_tpu = alive or must_stay or plan.effective.tpu.project != record.project
    budget.require_some_left(deployment.context, deployment.record, plan.effective, is_a_change=keeps_its_tpu)
    if keeps_its_tpu:
        return False
    preempted = bool(found and found.state is ResourceState.PREEMPTED)
    if is_automatic and not (preempted or deployment.record.recovering):
        raise TpuctlError("The TPU was not preempted, so it is not replaced.")
    plan.require_token()
    own_folders.require_at_hand(plan)
    if seen:
        reason = f" {deployment.record.loss.reason}" if deployment.record.loss else ""
        deployment.context.say(
            f"The earlier TPU is {found.detail if found else 'gone'}; requesting a new one.{reason}"
        )
    if record.is_shared or record.attached:
        deployment.context.warn(
            "The new TPU gets the recipe and the deadline that this machine last saw. "
            "A machine that knows later ones says so in its `status`."
        )
    keeps_lifetime = is_automatic or _keeps_lifetime(deployment.record, deployment.clock.now())
    delete_lost_tpu(deployment, is_automatic, keeps_lifetime, was_preempted=preempted)
    return not deployment.record.wanted  # it may have turned out to live after all


def delete_lost_tpu(
    deployment: Deployment, is_automatic: bool, keeps_lifetime: bool, was_preempted: bool
) -> None:
    """Withdraw the present TPU, and wait until Google has deleted it."""
    _require_no_successor(deployment)
    if was_preempted:
        deployment.apply(transitions.begin_recovery)
    deployment.apply(transitions.begin_replacement, is_automatic, keeps_lifetime, deployment.clock.now())
    down.remove_withdrawn(deployment, patience=down.TIMEOUT_SECONDS)  # SUSPENDING can take minutes
    _require_no_successor(deployment)  # again, since that may have taken minutes


def _keeps_lifetime(record: Record, now: datetime) -> bool:
    """Whether a new TPU gets the old deadline: after a preemption, or if a new lifetime would end sooner."""
    if not record.deadline or record.deadline_has_passed(now):
        return False
    ends = [attempt.end for attempt in record.resources if attempt.was_granted and attempt.end]
    lost_by = [end.kind for end in ends if end.kind != "deleted"][-1:]  # not a replacement that failed
    return lost_by == ["preempted"] or record.deadline > now + timedelta(seconds=record.lifetime or 0)


def _require_no_successor(deployment: Deployment) -> None:
    """Raise if another machine has replaced the TPU already, or if that cannot be seen and one could have."""
    record = deployment.record
    tolerated = (AccessError,) if record.is_shared or record.attached else (AccessError, CloudError)
    with contextlib.suppress(*tolerated):
        if successors.find(deployment):
            raise successors.ReplacedElsewhereError(deployment.record)
