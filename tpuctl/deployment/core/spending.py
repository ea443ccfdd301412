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


def charges(record: Record, prices: Prices, now: datetime, without: Attempt | None = None) -> list[Charge]:
    """Return the charges of each TPU and controller that it has had. A borrowed TPU is its owner's."""
    found = []
    for attempt, start, end in _spans(record, now):
        if without and attempt.resource_id == without.resource_id:
            continue
        if not record.service:
            price = prices.per_hour(attempt.accelerator or record.accelerator, attempt.zone, attempt.capacity)
            found += [_charge(day, seconds, price) for day, seconds in _by_day(start, end)]
            continue
        rules = record.effective_json.get("service") or {}
        price = prices.of_controller(rules.get("controller", {}).get("machine", ""))
        found += [
            _charge(day, seconds, price)._replace(is_a_tpu=False) for day, seconds in _by_day(start, end)
        ]
        if usage := record.service.usage.get(attempt.resource_id):
            found += _of_replicas(usage, prices, end)
    return found


def lacks_its_replicas(record: Record) -> bool:
    """Whether it is a service whose controller has never told this machine of them."""
    return bool(
        record.service and not record.service.usage and any(one.is_replica for one in record.resources)
    )


def total(found: Iterable[Charge]) -> float | None:
    """Return their dollars, or None if the price of any is unknown."""
    amounts = [one.dollars for one in found]
    return None if None in amounts else round(sum(filter(None, amounts)), 2)


def _spans(record: Record, now: datetime) -> Iterator[tuple[Attempt, datetime, datetime]]:
    """Yield each request that was granted, with the times from and until which it has billed."""
    own = [one for one in record.resources if not (one.borrowed or one.is_replica)]
    granted = [one for one in own if one.was_granted]
    # 0.1.0 kept no grants or ends, and a machine that attaches knows only the present TPU.
    granted = granted or (own[-1:] if record.booted_at else [])
    starts = [one.granted_at or one.sent_at or record.created_at for one in granted]
    if granted and record.booted_at and (not granted[0].granted_at or record.booted_at < starts[0]):
        is_of_the_first = len(starts) == 1 or record.booted_at < starts[1]
        starts[0] = record.booted_at if is_of_the_first else starts[0]
    for attempt, start, following in zip(granted, starts, [*starts[1:], None], strict=False):
        if attempt.end:
            yield attempt, start, attempt.end.billed_until or attempt.end.at
        else:
            limits = [record.deadline, attempt.budget_ends_at] if attempt.outcome == "gone" else []
            yield attempt, start, min(filter(None, [following, *limits, record.deleted_at, now]))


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
