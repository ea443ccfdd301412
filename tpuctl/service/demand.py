"""How many replicas the load asks for: more within half a minute, and fewer only after a long lull. Pure."""

import math
from collections import deque

from tpuctl.clock import span
from tpuctl.recipe.service import Service

_MEAN_SECONDS = 30


class Demand:
    def __init__(self) -> None:
        self._loads: deque[tuple[float, int]] = deque()
        self._needs: deque[tuple[float, int]] = deque()  # each one smaller and later than the one before

    def note_load(self, requests: int, rules: Service, now: float) -> None:
        """Take in the requests that are under way or held."""
        self._loads.append((now, requests))
        while self._loads[0][0] <= now - min(_MEAN_SECONDS, rules.scale_down_after):
            self._loads.popleft()
        mean = sum(load for _, load in self._loads) / len(self._loads)
        self.note_need(math.ceil(mean / rules.concurrency), now)

    def note_need(self, replicas: int, now: float) -> None:
        while self._needs and self._needs[-1][1] <= replicas:
            self._needs.pop()
        self._needs.append((now, replicas))

    def target(self, rules: Service, now: float) -> tuple[int, str]:
        """Return the number of replicas, and its reason."""
        while len(self._needs) > 1 and self._needs[0][0] <= now - rules.scale_down_after:
            self._needs.popleft()
        need = self._needs[0][1] if self._needs else 0
        bounds = rules.replicas
        if bounds.min == bounds.max:
            return bounds.max, f"service.replicas is {bounds}."
        if need <= bounds.min and bounds.min:
            return bounds.min, f"service.replicas.min is {bounds.min}, and the load needs no more."
        if not need:
            return 0, f"No request has come for {span(rules.scale_down_after)}."
        load = self._loads[-1][1] if self._loads else 0
        why = f"The load needs {need}, at {rules.concurrency} requests each. Under way or held now: {load}."
        return min(
            need, bounds.max
        ), why if need <= bounds.max else f"{why} service.replicas.max is {bounds.max}."
