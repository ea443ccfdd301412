"""A service's `limits.budget`: when its replicas and its controller will have spent it. Pure."""

import math
from collections.abc import Iterable

from tpuctl.agent.limits import Budget
from tpuctl.preflight.prices import price_key
from tpuctl.service.ledger import Member
from tpuctl.state.record import Usage


def seconds_left(budget: Budget, age: float, used: Iterable[Usage], billing: Iterable[Member]) -> float:
    """Return how long the budget lasts with these replicas. `age` is the controller's, in seconds."""
    dearest = max(budget["replicas"].values(), default=0)

    def per_second(one: Usage | Member) -> float:
        return budget["replicas"].get(price_key(one.accelerator, one.zone, one.capacity), dearest) / 3600

    spent = (
        budget["before"]
        + budget["per_hour"] * age / 3600
        + sum(per_second(one) * one.seconds for one in used)
    )
    if spent >= budget["dollars"]:
        return 0
    rate = budget["per_hour"] / 3600 + sum(map(per_second, billing))
    return (budget["dollars"] - spent) / rate if rate else math.inf
