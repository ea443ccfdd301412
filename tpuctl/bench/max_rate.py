"""Finding the highest rate that meets the targets. Pure: the next run follows from those so far."""

import math
from collections.abc import Sequence

from tpuctl.bench.result import MaxRate, Run
from tpuctl.recipe.bench import Bench

_MOST_SHORT_RUNS = 12
_MOST_LONG_RUNS = 6
MOST_RUNS = _MOST_SHORT_RUNS + _MOST_LONG_RUNS
_PRECISION = 1.05
_RUN_SECONDS = 60
_ANSWERS_IN_A_ROW = 4  # that a run lasts at least, so that most of it is a steady state
# vLLM admits requests until its slots or its cache are full, so for minutes an overload only slows
# the answers, and no queue shows.
_LONG = 5  # times a short run
_FEWEST_REQUESTS = 40
_MOST_REQUESTS = 20_000
_BURST = 300
_LOWEST_SHARE = 1 / 32  # of the burst's throughput
_ALMOST_IDLE = 0.5  # requests under way, on average


def next_settings(settings: Bench, runs: Sequence[Run]) -> Bench | None:
    """Return the settings of the next run, or None when the search is over.

    Short runs find the rate, and a long one must bear it out. If not, the rate falls in growing steps.
    """
    short = next((n for n in range(len(runs) + 1) if not next_short_run(settings, runs[:n])), None)
    if short is None:
        return next_short_run(settings, runs)
    found, long = outcome(runs), runs[short:]
    if settings.requests or not (found.rate or long) or len(long) >= _MOST_LONG_RUNS:
        return None
    if any(run.rate == found.rate for run in long):
        return None
    lower = (found.missed_at or 0) / _PRECISION ** len(long) if long else 0
    return at_rate(settings, max(found.rate or 0, float(f"{lower:.3g}")), runs, is_long=True)


def next_short_run(settings: Bench, runs: Sequence[Run]) -> Bench | None:
    """The first is a burst, whose throughput is about the most that the server can do."""
    if not runs:
        return _at(settings, "inf", settings.requests or _BURST)
    rate = _next_rate(runs) if len(runs) < _MOST_SHORT_RUNS else None
    return at_rate(settings, float(f"{rate:.3g}"), runs) if rate else None


def at_rate(settings: Bench, rate: float, earlier: Sequence[Run], is_long: bool = False) -> Bench:
    """Return the settings of a run that is long enough to judge this rate."""
    met = [_answer_seconds(run) for run in earlier if run.rate != "inf" and not run.missed_targets]
    answer_seconds = max(met, default=min(map(_answer_seconds, earlier), default=0))
    seconds = max(_RUN_SECONDS, _ANSWERS_IN_A_ROW * answer_seconds) * (_LONG if is_long else 1)
    requests = math.ceil(rate * seconds)
    return _at(settings, rate, settings.requests or min(max(requests, _FEWEST_REQUESTS), _MOST_REQUESTS))


def outcome(runs: Sequence[Run]) -> MaxRate:
    paced = [run for run in runs if run.rate != "inf"]
    missed_at = min((float(run.rate) for run in paced if run.missed_targets), default=math.inf)
    met = [float(run.rate) for run in paced if not run.missed_targets and float(run.rate) < missed_at]
    return MaxRate(rate=max(met, default=None), missed_at=missed_at if missed_at < math.inf else None)


def _next_rate(runs: Sequence[Run]) -> float | None:
    if not (ceiling := runs[0].figures["request_throughput"]):
        return None
    found = outcome(runs)
    if found.rate and found.missed_at:
        return math.sqrt(found.rate * found.missed_at) if found.missed_at > found.rate * _PRECISION else None
    if found.rate:
        return found.rate * (1.25 if len(runs) < 4 else 2)
    if found.missed_at:
        is_idle = found.missed_at * _answer_seconds(runs[-1]) < _ALMOST_IDLE
        return None if is_idle or found.missed_at < ceiling * _LOWEST_SHARE else found.missed_at / 2
    return ceiling * 0.8


def _answer_seconds(run: Run) -> float:
    return (run.figures.get("mean_e2el_ms") or 0) / 1000


def _at(settings: Bench, rate: float | str, requests: int) -> Bench:
    # A limit on the requests in flight would hide the queue in the client.
    return settings.model_copy(update={"rates": [rate], "requests": requests, "concurrency": None})
