"""What a user's own benchmarks say about how much slower or faster than the estimate a server is. Pure."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpuctl.bench.result import Result
from tpuctl.preflight import memory
from tpuctl.recipe import accelerators
from tpuctl.recipe.server_args import normalise_args
from tpuctl.sizing.chips import CHIPS
from tpuctl.sizing.constants import SPREAD, fitted
from tpuctl.sizing.scheduling import Server
from tpuctl.sizing.steps import AS_FITTED, Engine, Load, Slowness

_MOST_RUNS = 30
_MOST_CACHE_HITS = 0.2
_LIKE_THE_REST = 0.15  # the weight of "as fitted", against 1 for each figure of a run on the same layout
_SPREAD_ONCE_MEASURED = 1.4


@dataclass(frozen=True)
class Seen:
    """One run, as the estimate would describe it."""

    engine: Engine
    load: Load
    under_way: float
    rate: float | None  # if the server set it, and not the client
    tpot: float | None


class Learnt(NamedTuple):
    slowness: Slowness = AS_FITTED
    runs: int = 0
    spread: float = SPREAD

    @property
    def factors(self) -> tuple[float, float, float]:
        """The slownesses of the low, typical and high estimate. The chip's peaks bound the last."""
        return self.spread, 1, 1 / min(self.spread, SPREAD)


def runs_of(model: str, like: Engine, results: Iterable[Result]) -> list[Seen]:
    """Return the runs of this model on real TPUs, the latest first. `like` supplies the model's facts."""
    latest_first = sorted(results, key=lambda result: result.created_at, reverse=True)
    seen: list[Seen] = []
    for result in latest_first:
        if not result.sandbox and str(result.provenance.get("model")).lower() == model.lower():
            with contextlib.suppress(LookupError, TypeError, ValueError, ZeroDivisionError):  # edited by hand
                seen += [one for one in _runs_in(result, like) if one not in seen]
    return seen


def _runs_in(result: Result, like: Engine) -> Iterator[Seen]:
    generation = str(result.provenance.get("accelerator")).partition("-")[0]
    commands = {variant.title: variant.command for variant in result.variants if variant.command}
    for run in result.runs if generation in CHIPS and generation in accelerators.FAMILIES else []:
        command = commands.get(", ".join(f"{flag}={value}" for flag, value in run.serve_args.items()))
        figures = {name: value or 0 for name, value in run.figures.items()}
        is_clean = figures["completed"] and not figures["failed"]
        if not (command and is_clean) or (run.prefix_cache_hit_rate or 0) > _MOST_CACHE_HITS:
            continue
        flags = command[command.index("serve") if "serve" in command else 0 :]
        args = normalise_args(flags[next(n for n, word in enumerate(flags) if word.startswith("--")) :])
        load = Load(*(figures[f"total_{side}_tokens"] / figures["completed"] for side in ("input", "output")))
        on_average = figures["request_throughput"] * figures["mean_e2el_ms"] / 1000
        is_unpaced = run.rate == "inf"
        yield Seen(
            replace(like, generation=generation, args=args),
            load,
            under_way=min(run.concurrency or math.inf, figures["completed"]) if is_unpaced else on_average,
            rate=figures["request_throughput"] if is_unpaced else None,
            tpot=figures["mean_tpot_ms"] / 1000 or None,
        )


def learn(engine: Engine, runs: Sequence[Seen]) -> Learnt:
    """Fit the two slownesses to the runs. Those on another layout or chip weigh less."""
    weighed = sorted(((_likeness(engine, run.engine), run) for run in runs), key=lambda pair: -pair[0])
    if not (weighed := weighed[:_MOST_RUNS]):
        return Learnt()
    servers = [Server(run.engine, run.load, fitted().constants) for _, run in weighed]
    # However many runs another layout has, they cannot outweigh one of this.
    total = {likeness: sum(other == likeness for other, _ in weighed) for likeness, _ in weighed}

    def misfit(decoding: float, prefilling: float) -> float:
        slowness = Slowness(math.exp(decoding), math.exp(prefilling))
        found = _LIKE_THE_REST * ((decoding + prefilling) ** 2 / 4 + (decoding - prefilling) ** 2 / 4)
        for (likeness, run), server in zip(weighed, servers, strict=True):
            speed = server.with_clients(run.under_way, slowness)
            pairs = [(speed.rate, run.rate), (speed.tpot, run.tpot)]
            weight = likeness if likeness == 1 else likeness / total[likeness]
            found += weight * sum(math.log(ours / theirs) ** 2 for ours, theirs in pairs if theirs)
        return found

    best = (0.0, 0.0)
    for stride in (1, 1, 0.5, 0.25, 0.12, 0.06, 0.03):
        around = [(best[0] + a * stride, best[1] + b * stride) for a in (0, -1, 1) for b in (0, -1, 1)]
        best = min(around, key=lambda logs: misfit(*logs))
    spread = _SPREAD_ONCE_MEASURED if weighed[0][0] == 1 else SPREAD
    return Learnt(Slowness(math.exp(best[0]), math.exp(best[1])), len(weighed), spread)


def _likeness(one: Engine, other: Engine) -> float:
    if one.generation != other.generation:
        return 0.05
    layouts = [
        (
            memory.devices_of_a_stage(engine.args),
            engine.attention_ranks,
            engine.multiplies_in,
            engine.cache_value_bytes,
        )
        for engine in (one, other)
    ]
    return 1 if layouts[0] == layouts[1] else 0.15
