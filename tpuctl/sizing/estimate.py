"""A server's speed and cost as ranges, with what bounds it and why it may be far off. Pure."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tpuctl.preflight import memory
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.sizing.constants import fitted
from tpuctl.sizing.learning import Learnt
from tpuctl.sizing.scheduling import Bound, Server
from tpuctl.sizing.steps import Engine, Load

_FITTED_CHIPS = ("v5litepod", "v6e", "tpu7x")
_FITTED_PARAMETERS = (2e9, 5e11)
_FITTED_CONTEXT = 33_000
_SPREAD_OF_THE_UNLIKE = 3


class Range(NamedTuple):
    low: float
    typical: float
    high: float

    @classmethod
    def of(cls, *values: float) -> "Range":
        return cls(*(float(f"{value:.3g}") for value in sorted(values)))


@dataclass(frozen=True)
class Estimate:
    request_throughput: Range
    output_throughput: Range
    tpot_ms: Range
    dollars_per_million_output_tokens: Range | None
    dollars_per_million_tokens: Range | None
    bound: Bound
    under_way: float
    keeps_up: str | None  # with the rate: yes, probably, unlikely or no

    def to_json(self) -> dict[str, Any]:
        return {
            name: value._asdict() if isinstance(value, Range) else value for name, value in vars(self).items()
        }


def estimate(
    engine: Engine,
    load: Load,
    learnt: Learnt,
    per_hour: float | None,
    concurrency: int | None,
    rate: float | None,
) -> Estimate:
    """Estimate at this rate or with this many clients. With neither, the server is kept full."""
    server = Server(engine, load, fitted().constants)
    ends = [learnt.slowness.times(factor) for factor in learnt.factors]
    speeds = [
        server.with_clients(min(concurrency or server.room, server.room), slowness) for slowness in ends
    ]
    keeps_up = None
    if rate:
        keeps_up = ("no", "unlikely", "probably", "yes")[sum(speed.rate >= rate for speed in speeds)]
        speeds = [
            server.at_rate(rate, slowness) if most.rate > rate else most
            for most, slowness in zip(speeds, ends, strict=True)
        ]

    def dollars(tokens: float) -> Range | None:
        if per_hour is None:
            return None
        return Range.of(*(per_hour / 3600 / (speed.rate * tokens) * 1e6 for speed in speeds))

    return Estimate(
        request_throughput=Range.of(*(speed.rate for speed in speeds)),
        output_throughput=Range.of(*(speed.rate * load.output_tokens for speed in speeds)),
        tpot_ms=Range.of(*(speed.tpot * 1000 for speed in speeds)),
        dollars_per_million_output_tokens=dollars(load.output_tokens),
        dollars_per_million_tokens=dollars(sum(load)),
        bound=speeds[1].bound,
        under_way=float(f"{speeds[1].under_way:.3g}"),
        keeps_up=keeps_up,
    )


def unlike(engine: Engine, tpu: Accelerator, load: Load) -> list[str]:
    """Return the ways in which this differs from every result that the constants were fitted to."""
    facts = engine.facts
    smallest, largest = _FITTED_PARAMETERS
    stated = " ".join(engine.args)
    ways = {
        f"it runs on a {tpu.generation}": tpu.generation not in _FITTED_CHIPS,
        "it runs on several v5e chips": tpu.generation == "v5litepod"
        and memory.devices_of_a_stage(engine.args) > 1,
        "it spans several hosts": tpu.hosts > 1,
        "it is a pipeline": memory.degree(engine.args, "pipeline") > 1,
        "the model is smaller": facts.parameters < smallest,
        "the model is larger": facts.parameters > largest,
        "the model has latent attention": facts.latent,
        "the model has state-space layers": any(word in facts.model_type for word in ("amba", "nemotron_h")),
        "its weights have under 8 bits": (facts.quantised_bits or 8) < 8,
        "its 8-bit weights are not on a TPU7x": engine.multiplies_in != "bf16" and tpu.generation != "tpu7x",
        "it decodes speculatively": "speculative" in stated,
        "it has LoRA adapters": "enable-lora" in stated,
        "the requests are longer": sum(load) > _FITTED_CONTEXT,
    }
    return [way for way, is_so in ways.items() if is_so]


def widened(learnt: Learnt, ways: list[str]) -> Learnt:
    """Return it with a wider range, if it is unlike the published results and has not been measured."""
    return (
        learnt._replace(spread=_SPREAD_OF_THE_UNLIKE) if ways and learnt.spread == Learnt().spread else learnt
    )
