"""Rough latencies at a load, and so the rate that a server may bear within targets. Pure.

No published result tests the queueing here. It ranks candidates, and its TTFT is never shown as a figure.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist

from tpuctl.recipe.bench import percent_of
from tpuctl.sizing.scheduling import Server, Speed
from tpuctl.sizing.steps import Slowness

_MOST_USE = 0.9  # of a server's throughput: arrivals come in bursts
_TPOT_VARIATION = 0.1  # between requests
_NEARLY_IDLE = 0.05  # requests under way
_HALVINGS = 10


def latency(server: Server, speed: Speed, target: str, slowness: Slowness) -> float:
    """Return the seconds for a target's name, such as p95_ttft."""
    statistic, _, kind = target.partition("_")
    share = min(max(percent_of(statistic) / 100, 0.01), 0.9999)
    deviations = NormalDist().inv_cdf(share)
    tpot = speed.tpot * (1 + _TPOT_VARIATION * deviations)
    if kind == "tpot" or (kind, statistic) == ("itl", "mean"):
        return tpot
    if kind == "itl":
        return speed.mixed_step if speed.mixed_share > 1 - share else speed.plain_step
    prefill = server.prefill(speed, slowness)
    busy = min(prefill.busy, 0.999)
    waits = busy if statistic == "mean" else max(math.log(busy / (1 - share)), 0)
    queue = waits * prefill.packed / (2 * (1 - busy))  # as with Poisson arrivals and equal work
    beyond_room = speed.under_way + deviations * math.sqrt(speed.under_way) - server.room
    for_a_slot = max(beyond_room, 0) / speed.rate
    ttft = speed.tpot * min(speed.under_way, 1) + queue + for_a_slot + prefill.seconds
    return ttft if kind == "ttft" else ttft + tpot * (server.load.output_tokens - 1)


def excess(
    server: Server, speed: Speed, targets: Mapping[str, float], slowness: Slowness
) -> tuple[float, str]:
    """Return the highest ratio of a latency to its target, and that target's name."""
    ratios = [(latency(server, speed, name, slowness) / limit, name) for name, limit in targets.items()]
    return max(ratios, default=(0, ""))


def when_idle(server: Server, targets: Mapping[str, float], slowness: Slowness) -> tuple[float, str]:
    return excess(server, server.with_clients(_NEARLY_IDLE, slowness), targets, slowness)


def highest_rate(server: Server, targets: Mapping[str, float], slowness: Slowness) -> float:
    """Return the most requests a second that meet the targets, or 0."""
    most = server.with_clients(server.room, slowness).rate * _MOST_USE
    found = 0.0
    low = _NEARLY_IDLE
    high = server.room
    for _ in range(_HALVINGS):
        speed = server.with_clients(math.sqrt(low * high), slowness)
        if excess(server, speed, targets, slowness)[0] > 1:
            high = speed.under_way
        elif speed.rate >= most:
            return most
        else:
            low = speed.under_way
            found = max(found, speed.rate)
    return found
