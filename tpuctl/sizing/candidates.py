"""The ways to serve a load on one layout of one TPU, and what each costs. Pure."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpuctl.preflight import memory
from tpuctl.preflight.prices import MONTH_HOURS
from tpuctl.recipe.server_args import Args
from tpuctl.recipe.service import MOST_REPLICAS
from tpuctl.sizing import latency
from tpuctl.sizing.constants import IDEAL, fitted
from tpuctl.sizing.learning import Learnt
from tpuctl.sizing.scheduling import BATCHED_TOKENS, SEQUENCES, Server
from tpuctl.sizing.steps import AS_FITTED, Engine, Load

TENSOR = "tensor-parallel-size"
DATA = "data-parallel-size"
# Powers of two, since a step is padded to one.
FLAGS = {SEQUENCES: (16, 32, 64, 128, 256, 512), BATCHED_TOKENS: (512, 1024, 2048, 4096, 8192)}
_FOR_A_WHOLE_IMAGE = 4096  # batched tokens. vLLM refuses to start if an image that it cannot split has more
_FOR_EACH_DOUBLING = 0.005  # a larger flag pads more and compiles longer, and so must gain this much


@dataclass(frozen=True)
class Goal:
    rate: float
    load: Load
    targets: Mapping[str, float]  # in seconds, by names such as p95_ttft
    controller_per_hour: float
    is_a_service: bool = False  # even with one replica

    def replicas(self, rate_of_one: float) -> int | None:
        """Return how many it takes, or None if that is more than a service can have."""
        count = math.ceil(self.rate / rate_of_one - 1e-9) if rate_of_one else math.inf
        return max(int(count), 1) if count <= MOST_REPLICAS else None


@dataclass(frozen=True)
class Offer:
    """A TPU type where it would be bought."""

    tpu_type: str
    zones: tuple[str, ...]
    capacity: str
    per_hour: float  # in the dearest of its zones
    as_of: str | None
    floor_per_hour: tuple[float, ...] = ()  # of the replicas that must not be spot


@dataclass(frozen=True, eq=False)
class Candidate:
    goal: Goal
    offer: Offer
    engine: Engine
    learnt: Learnt
    unlike: tuple[str, ...] = ()

    @functools.cached_property
    def flags(self) -> dict[str, int]:
        sizes = {
            TENSOR: memory.degree(self.engine.args, "tensor"),
            DATA: memory.degree(self.engine.args, "data"),
        }
        return sizes | {flag: int(str(self.engine.args[flag])) for flag in FLAGS if flag in self.engine.args}

    @functools.cached_property
    def layout(self) -> str:
        copies = f" x dp{self.flags[DATA]}" if self.flags[DATA] > 1 else ""
        return f"{self.offer.tpu_type} tp{self.flags[TENSOR]}{copies}"

    @functools.cached_property
    def title(self) -> str:
        return f"{self.layout}, {self.flags[SEQUENCES]} seqs, {self.flags[BATCHED_TOKENS]} tokens"

    @functools.cached_property
    def server(self) -> Server:
        return Server(self.engine, self.goal.load, fitted().constants)

    @functools.cached_property
    def _rates(self) -> dict[float, float]:
        return {}

    def rate(self, slower: float = 1) -> float:
        """Return the estimate of one replica's highest rate, if it is that many times slower than thought."""
        if slower not in self._rates:
            self._rates[slower] = latency.highest_rate(
                self.server, self.goal.targets, self.learnt.slowness.times(slower)
            )
        return self._rates[slower]

    def dollars_a_month(self, rate_of_one: float) -> float:
        """Return the cost of enough replicas of that rate, which is infinite if no service has enough."""
        if not (replicas := self.goal.replicas(rate_of_one)):
            return math.inf
        is_a_service = replicas > 1 or self.goal.is_a_service
        floor = self.offer.floor_per_hour[:replicas]
        hourly = sum(floor) + (replicas - len(floor)) * self.offer.per_hour
        return (hourly + is_a_service * self.goal.controller_per_hour) * MONTH_HOURS

    @property
    def when_idle(self) -> tuple[float, str]:
        return latency.when_idle(self.server, self.goal.targets, self.learnt.slowness)

    @property
    def at_the_chips_peaks(self) -> tuple[float, str]:
        """The same for a server that wastes nothing. No published result is as fast."""
        return latency.when_idle(Server(self.engine, self.goal.load, IDEAL), self.goal.targets, AS_FITTED)

    def with_flags(self, flags: Args) -> "Candidate":
        return replace(self, engine=replace(self.engine, args={**self.engine.args, **flags}))


def with_each_flag(layout: Candidate) -> list[Candidate]:
    """Return the layout with each combination of the flags that it leaves open."""
    sequences, tokens = ([layout.flags[flag]] if flag in layout.flags else FLAGS[flag] for flag in FLAGS)
    if layout.engine.facts.modalities and not layout.engine.args.get("language-model-only"):
        tokens = [budget for budget in tokens if budget >= _FOR_A_WHOLE_IMAGE] or tokens
    pairs = [(count, budget) for count in sequences for budget in tokens]
    allowed = [pair for pair in pairs if pair[1] >= pair[0]] or [
        (pairs[0][0], max(pairs[0]))
    ]  # as vLLM requires
    return [layout.with_flags({SEQUENCES: count, BATCHED_TOKENS: budget}) for count, budget in allowed]


def best_first(candidates: list[Candidate], slower: float = 1) -> list[Candidate]:
    """Order the candidates of one layout by their rate or, where that is none, by how near they come."""

    def merit(one: Candidate) -> tuple[float, float]:
        doublings = math.log2(one.flags[SEQUENCES] * one.flags[BATCHED_TOKENS])
        rate = one.rate(slower)
        return -rate * (1 - _FOR_EACH_DOUBLING * doublings), 0 if rate else one.when_idle[0]

    return sorted(candidates, key=merit)
