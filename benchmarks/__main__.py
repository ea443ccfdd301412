"""`python -m benchmarks [GROUP...]`. It exits 1 if a target is missed."""

import sys

from benchmarks import (
    batch,
    commands,
    estimates,
    gateway,
    month,
    search,
    service,
    service_traffic,
    slices,
    startup,
    tunnel,
    warm_start,
    weights,
)

_GROUPS = {
    "tunnel": tunnel.figures,
    "gateway": gateway.figures,
    "commands": commands.figures,
    "startup": startup.figures,
    "weights": weights.figures,
    "warm": warm_start.figures,
    "slices": slices.figures,
    "batch": batch.figures,
    "batch-growth": batch.growth,
    "service-traffic": service_traffic.figures,
    "service-changes": service.changes,
    "service-growth": service.growth,
    "month": month.figures,
    "estimates": estimates.figures,
    "search": search.figures,
}

missed = False
for group in sys.argv[1:] or _GROUPS:
    for figure in _GROUPS[group]():
        print(figure, flush=True)
        missed |= not figure.holds
sys.exit(missed)
