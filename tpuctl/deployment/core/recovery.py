"""Whether a preempted TPU is replaced unasked. Pure."""

from datetime import datetime

from tpuctl.state.record import Record

MAX_UNREADY_REPLACEMENTS = 5


def reason_not_to_replace(record: Record, now: datetime) -> str | None:
    """Return why a preempted TPU is not replaced unasked, or None if it is."""
    if not record.recreates_on_preemption:
        return "tpu.on_preempt is not recreate"
    if record.deadline_has_passed(now):
        return "its lifetime is over"
    if record.unready_replacements >= MAX_UNREADY_REPLACEMENTS:
        return f"{MAX_UNREADY_REPLACEMENTS} replacements in a row never got ready"
    return None


def is_owed_a_tpu(record: Record, now: datetime) -> bool:
    """Whether the deployment was preempted, and a guardian would request a TPU for it now."""
    was_preempted = record.recovering or (record.state == "preempted" and bool(record.wanted))
    return record.intent == "up" and was_preempted and not reason_not_to_replace(record, now)


def may_be_replaced_elsewhere(record: Record, now: datetime) -> bool:
    """Whether another machine's guardian may be between two requests, where no listing shows it."""
    if record.service or record.replica_of:
        return False
    if (record.has_recipe and not record.recipe_recreates) or record.deadline_has_passed(now):
        return False
    # One that was found by its labels has no request id, and may have been granted before.
    granted = [attempt for attempt in record.resources if attempt.was_granted or not attempt.request_id]
    ends = [attempt.end.kind if attempt.end else None for attempt in granted]
    # Who has attached is in the node's metadata, so it is known only of a TPU that was seen to the end.
    was_seen_to_the_end = any(one.end and one.end.kind == "deleted" and not one.withdrawn for one in granted)
    if was_seen_to_the_end and not (record.is_shared or record.attached):
        return "removed" in ends  # a guardian deletes the dead request
    return bool(record.recreations or any(kind not in ("deleted", "idle") for kind in ends))
