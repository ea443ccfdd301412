"""What has happened to a deployment, and why, read from its record. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tpuctl import advice
from tpuctl.clock import rfc3339, span
from tpuctl.state.record import Attempt, DeadlineChange, Record


@dataclass(frozen=True)
class Happening:
    at: datetime
    kind: str
    reason: str
    resource: str | None = None
    by: str | None = None  # an account
    limit: str | None = None  # that ended it

    def to_json(self, record: Record) -> dict[str, Any]:
        reason = advice.addressed(self.reason, record.id)
        about = {"resource": self.resource, "by": self.by, "limit": self.limit}
        return {"time": rfc3339(self.at), **record.identity(), "kind": self.kind, "reason": reason, **about}


def of(record: Record) -> list[Happening]:
    """Return the deployment's history, oldest first."""
    own = [attempt for attempt in record.resources if not attempt.is_replica]  # the loop has told of those
    found = [one for attempt in own for one in _of_attempt(record, attempt)]
    # 0.1.0 kept only this time.
    if record.ready_at and not (record.service or any(one.kind == "ready" for one in found)):
        found.append(Happening(record.ready_at, "ready", "It was ready."))
    found += [_of_change(change) for change in record.deadline_changes]
    found += [Happening(one.at, one.kind, one.reason, one.resource, one.by) for one in record.incidents]
    if record.deleted_at:
        outcome = record.may_live_on or "Its deletion was confirmed."
        found.append(
            Happening(record.deleted_at, "deleted", f"{record.deletion_reason or ''} {outcome}".strip())
        )
    return sorted(found, key=lambda one: one.at)


def _of_attempt(record: Record, attempt: Attempt) -> Iterator[Happening]:
    name = attempt.resource_id
    place = record.resources.index(attempt)
    what = f"{'The controller' if record.service else record.accelerator} in {attempt.zone}"
    if attempt.sent_at and not attempt.borrowed:
        yield Happening(attempt.sent_at, "requested", f"{what}, {attempt.capacity}.", name)
    if attempt.granted_at and not attempt.borrowed:
        granted_at = max(attempt.granted_at, attempt.sent_at or attempt.granted_at)
        yield Happening(granted_at, "granted", f"{what}.", name)
        earlier = [one for one in record.resources[:place] if one.was_granted and one.end]
        if lost := [one for one in earlier if one.was_ready or one.withdrawn != "lost"][-1:]:
            yield Happening(granted_at, "replaced", f"{name} takes the place of {lost[0].resource_id}.", name)
    if attempt.ready_at and not record.service:
        yield Happening(
            attempt.ready_at, "ready", "It answered." if record.model_names else "It was set up.", name
        )
    end = attempt.end
    if not end or (end.kind == "deleted" and not attempt.withdrawn):  # that is the deployment's own deletion
        return
    # A loss may be seen only after another machine has replaced the TPU.
    later = [one.sent_at for one in record.resources[place + 1 :] if one.sent_at and attempt.was_ready]
    at = min([end.at, *(time for time in later if time > (attempt.ready_at or end.at))])
    kind = end.kind if end.kind in ("preempted", "failed") else "ended"
    yield Happening(at, kind, end.reason, name, end.by, end.kind if end.is_by_a_limit else None)


def _of_change(change: DeadlineChange) -> Happening:
    by = f" by {change.by}" if change.by else ""
    if change.kind == "extended":
        return Happening(change.at, "extended", f"Extended{by}, to {rfc3339(change.until)}.", by=change.by)
    lifetime = span(change.lifetime) if change.lifetime else "none"
    until = f", so it ends at {rfc3339(change.until)}" if change.until else ""
    return Happening(change.at, "limited", f"limits.lifetime was set to {lifetime}{by}{until}.", by=change.by)
