"""Why a TPU has ended, from what Google still says of it. Pure."""

from datetime import datetime, timedelta

from tpuctl.clock import rfc3339, span
from tpuctl.cloud.provider import Deletion, Resource, ResourceState
from tpuctl.state.record import Attempt, End, Record

LIFETIME = "lifetime"  # the `cause` of a failure that is only the end of the lifetime
_LATE = timedelta(minutes=10)  # a deletion so long after the deadline was not for that deadline
_SLACK = timedelta(seconds=2)  # times are stated in whole seconds


def of_dead(resource: Resource, now: datetime) -> End:
    """Return the end of a resource that Google reports as preempted or failed."""
    failure = resource.failure
    reason = failure.message if failure else f"The TPU is {resource.detail}."
    if resource.state is ResourceState.PREEMPTED:
        return End(at=now, kind="preempted", reason=reason)
    return End(at=now, kind="lifetime" if failure and failure.cause == LIFETIME else "failed", reason=reason)


def of_vanished(record: Record, attempt: Attempt, deletion: Deletion | None, now: datetime) -> End:
    """Return the end of a resource that something other than this machine has deleted.

    The VM is gone with its log, and the TPU API does not say who deleted. So the time of the deletion
    is held against the limits.
    """
    at = deletion.at if deletion else now
    by = deletion.by if deletion else None
    if by and not by.endswith(".gserviceaccount.com"):
        return End(at=at, kind="removed", reason=f"The TPU was deleted by {by}.", by=by)
    could_be_idle = _has_passed(record.idle_limit, _last_use(record, attempt), at)
    idle = f"limits.idle, after {span(record.idle_limit or 0)} without use"
    spent_at = attempt.budget_ends_at
    if spent_at and spent_at <= at + _SLACK and not (record.deadline and record.deadline < spent_at):
        reason = f"Its budget of ${record.budget or 0:,.2f} was spent (limits.budget)."
        return End(at=at if deletion else spent_at, kind="budget", reason=reason)
    if (deadline := record.deadline) and deadline <= at + _SLACK and not (deletion and at > deadline + _LATE):
        reason = f"Its lifetime ended at {rfc3339(deadline)} (limits.lifetime)."
        if could_be_idle and not deletion:
            reason += f" It may have been ended before that by {idle}."
        return End(at=at if deletion else deadline, kind="lifetime", reason=reason)
    unless = "unless someone deleted it: Google does not say who did"
    if could_be_idle:
        until = None if deletion else _after(record.idle_limit, _last_use(record, attempt))
        return End(at=at, kind="idle", reason=f"The TPU was ended by {idle}, {unless}.", billed_until=until)
    was_reached = attempt.was_ready or any(host.host_key for host in record.hosts)
    if not was_reached and _has_passed(record.claim_limit, attempt.sent_at, at):
        reason = f"The TPU was ended by limits.claim, since tpuctl never reached it, {unless}."
        until = None if deletion else _after(record.claim_limit, attempt.granted_at)
        return End(at=at, kind="claim", reason=reason, billed_until=until)
    who = f"by {by}" if by else "by another machine, or outside tpuctl"
    if record.service and record.budget:  # its replicas may have spent it sooner than was last seen
        who += ", unless limits.budget ended it"
    elif record.is_shared or record.attached:
        who += ", unless a limit that another machine had set ended it"
    return End(at=at, kind="removed", reason=f"The TPU was deleted {who}.", by=by)


def _last_use(record: Record, attempt: Attempt) -> datetime | None:
    if not attempt.was_ready:
        return None
    return max(filter(None, [attempt.granted_at, attempt.sent_at, record.used_at]), default=None)


def _has_passed(limit: int | None, since: datetime | None, at: datetime) -> bool:
    return bool((end := _after(limit, since)) and end <= at + _SLACK)


def _after(limit: int | None, since: datetime | None) -> datetime | None:
    return since + timedelta(seconds=limit) if limit and since else None
