"""Computing a run's figures from its requests, by vLLM's definitions and under its names."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpuctl.recipe.bench import ACCEPTED_SHARE, STATISTICS, Bench, Targets, percent_of

Figures = dict[str, int | float | None]
_FEWEST_TO_SHOW_A_QUEUE = 20  # requests in a run
_OVERLOAD = 0.03  # the share of a rate by which the server may fall short of it


@dataclass
class Sample:
    """One request's outcome, with times in seconds. A chunk counts if it has a choice, even an empty one."""

    error: str | None = None
    ttft: float = 0  # from sending to the first chunk
    itls: list[float] = field(default_factory=list)  # each gap between chunks
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def e2el(self) -> float:
        return self.ttft + sum(self.itls)

    @property
    def tpot(self) -> float:
        return sum(self.itls) / (self.output_tokens - 1) if self.output_tokens > 1 else 0

    def meets(self, targets: Targets) -> bool:
        return all(getattr(self, name) <= limit for name, limit in targets.of_each_request.items())


@dataclass
class Measured:
    samples: list[Sample]
    duration: float
    notes: list[str] = field(default_factory=list)
    reported: dict[str, Any] | None = None


def figures_of(measured: Measured, targets: Targets, also: Sequence[str] = ()) -> Figures:
    """Return the usual figures, those of the targets, and those named in `also`."""
    asked = [name.split("_") for name in (*targets.percentiles, *also)]
    good = [sample for sample in measured.samples if not sample.error]
    accepted = sum(sample.meets(targets) for sample in good)
    read = sum(sample.input_tokens for sample in good)
    written = sum(sample.output_tokens for sample in good)
    found: Figures = {
        "completed": len(good),
        "failed": len(measured.samples) - len(good),
        "accepted": accepted,
        "duration": measured.duration,
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(good) / measured.duration,
        "request_goodput": accepted / measured.duration,
        "output_throughput": written / measured.duration,
        "total_token_throughput": (read + written) / measured.duration,
    }
    for name, seconds in {
        "ttft": [sample.ttft for sample in good],
        "tpot": [sample.tpot for sample in good if sample.output_tokens > 1],
        "itl": [gap for sample in good for gap in sample.itls],
        "e2el": [sample.e2el for sample in good],
    }.items():
        seconds.sort()
        for statistic in (*STATISTICS, *(words[0] for words in asked if words[1:2] == [name])):
            found[f"{statistic}_{name}_ms"] = _milliseconds(seconds, statistic)
    return found


def errors_of(measured: Measured) -> dict[str, int]:
    return dict(Counter(sample.error for sample in measured.samples if sample.error).most_common(10))


def misses(figures: Figures, settings: Bench) -> list[str]:
    """Describe each threshold that is not met. A figure that could not be measured meets none."""
    found = []
    for bounds, sign, words in ((settings.at_least, 1, "at least"), (settings.at_most, -1, "at most")):
        for name, bound in bounds.items():
            value = figures.get(name)
            if value is None or math.isnan(value) or (value - bound) * sign < 0:
                shown = "unknown" if value is None else f"{value:g}"
                found.append(f"{name} is {shown}, and must be {words} {bound:g}")
    return found


def missed_targets(measured: Measured, figures: Figures, targets: Targets, rate: float | str) -> list[str]:
    """Describe why a run does not show that the server bears its rate within the targets."""
    found = _beyond({f"{name}_ms": limit * 1000 for name, limit in targets.percentiles.items()}, figures)
    completed = figures["completed"] or 0
    if (figures["accepted"] or 0) < completed * ACCEPTED_SHARE:
        found.append(
            f"{figures['accepted']} of {completed} requests met the targets, under {ACCEPTED_SHARE:.0%}"
        )
    if figures["failed"]:
        found.append(f"{figures['failed']} requests failed")
    elif not isinstance(rate, str) and _falls_behind(measured.samples, rate):
        found.append("the server fell behind: later requests waited longer and longer")
    elif not isinstance(rate, str) and completed / rate * 1000 < (figures["median_e2el_ms"] or 0):
        found.append(
            "its requests were all sent within the time of one answer, too few to show that it keeps up"
        )
    return found


def _beyond(limits: dict[str, float], figures: Figures) -> list[str]:
    """Answers of one token have no time between tokens, and so miss no target for that."""
    return [
        f"{name} is {value:,.1f}, and the target is {limit:g}"
        for name, limit in limits.items()
        if (value := figures.get(name)) is not None and value > limit
    ]


def _falls_behind(samples: list[Sample], rate: float) -> bool:
    """Whether a queue grew from the second quarter of the run to the last. The first fills the server."""
    quarter = len(samples) // 4
    if len(samples) < _FEWEST_TO_SHOW_A_QUEUE:
        return False
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    growth = statistics.median(one.ttft for one in late) - statistics.median(one.ttft for one in early)
    noise = statistics.median(one.e2el for one in early) / 10
    return growth > max(_OVERLOAD * 2 * quarter / rate, noise)


def _milliseconds(ordered: list[float], statistic: str) -> float | None:
    if not ordered:
        return None
    if statistic == "mean":
        return statistics.fmean(ordered) * 1000
    place = percent_of(statistic) / 100 * (len(ordered) - 1)  # between two values, as in NumPy
    below = int(place)
    above = min(below + 1, len(ordered) - 1)
    return (ordered[below] + (ordered[above] - ordered[below]) * (place - below)) * 1000
