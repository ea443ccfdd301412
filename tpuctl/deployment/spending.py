"""What a deployment has cost at list prices, day by day, from its record. Pure."""

from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from tpuctl.preflight.prices import Prices
from tpuctl.state.record import Attempt, Record, ReplicaUsage


class Charge(NamedTuple):
    day: date  # in UTC
    seconds: float
    dollars: float | None  # None if the price is unknown
    is_a_tpu: bool = True  # and not a controller


def charges(record: Record, prices: Prices, now: datetime) -> list[Charge]:
    """Return the charges of each TPU and controller that it has had. A borrowed TPU is its owner's."""
    found = []
    for attempt in record.resources:
        if attempt.borrowed or attempt.is_replica or not attempt.granted_at:
            continue
        end = _end_of(record, attempt, now)
        if not record.service:
            price = prices.per_hour(record.accelerator, attempt.zone, attempt.capacity)
            found += [_charge(day, seconds, price) for day, seconds in _by_day(attempt.granted_at, end)]
            continue
        rules = record.effective_json.get("service") or {}
        price = prices.of_controller(rules.get("controller", {}).get("machine", ""))
        found += [
            _charge(day, seconds, price)._replace(is_a_tpu=False)
            for day, seconds in _by_day(attempt.granted_at, end)
        ]
        if usage := record.service.usage.get(attempt.resource_id):
            found += _of_replicas(usage, prices, end)
    return found


def total(found: Iterable[Charge]) -> float | None:
    """Return their dollars, or None if the price of any is unknown."""
    amounts = [one.dollars for one in found]
    return None if None in amounts else round(sum(filter(None, amounts)), 2)


def _end_of(record: Record, attempt: Attempt, now: datetime) -> datetime:
    end = attempt.end.at if attempt.end else record.deleted_at or now
    # A preemption has the time when it was seen, which with the laptop off may be days after the deadline.
    was_seen_late = attempt.end and attempt.end.kind in ("preempted", "failed")
    return min(end, record.deadline) if was_seen_late and record.deadline else end


def _of_replicas(usage: ReplicaUsage, prices: Prices, end: datetime) -> Iterator[Charge]:
    """Yield what the controller has counted, and then the same replicas from its last report to its end."""
    for one in usage.counted:
        price = prices.per_hour(one.accelerator, one.zone, one.capacity)
        yield _charge(one.day or usage.seen_at.date(), one.seconds, price)
    for one in usage.running:
        price = prices.per_hour(one.accelerator, one.zone, one.capacity)
        yield from (_charge(day, seconds, price) for day, seconds in _by_day(usage.seen_at, end))


def _charge(day: date, seconds: float, per_hour: float | None) -> Charge:
    return Charge(day, seconds, per_hour and per_hour * seconds / 3600)


def _by_day(start: datetime, end: datetime) -> Iterator[tuple[date, float]]:
    while start < end:
        day = start.astimezone(UTC).date()
        until = min(end, datetime.combine(day + timedelta(days=1), time(), UTC))
        yield day, (until - start).total_seconds()
        start = until
