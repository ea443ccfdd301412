"""What the trials so far say about the candidates that have had none, and which to try next. Pure.

A candidate is slower than its estimate by an unknown factor. The logarithm is a sum of normal parts, each
shared by the candidates that have something in common, so that one trial informs all.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tpuctl.sizing.candidates import TENSOR, Candidate, best_first
from tpuctl.sizing.scheduling import BATCHED_TOKENS, SEQUENCES

_NOISE = 0.04  # of a measurement
_STRIDE = 0.2  # between the logarithms at which rates are worked out
_FURTHEST = 20  # strides
_WORTH_A_TRIAL = 0.002  # the share of the best cost that a trial must be expected to save
_DEVIATIONS = [step / 3 for step in range(-9, 10)]
_WEIGHTS = [math.exp(-(one**2) / 2) for one in _DEVIATIONS]
_STARTS_AFTER_FAILURES = {0: 1, 1: 0.3}  # the chance, by the failures of its layout


def shortlist(layouts: Sequence[list[Candidate]]) -> list[Candidate]:
    """Return each layout's best flags, also for each size of step, and in case the estimate is far off."""
    best = []
    for ordered in (best_first(each, slower) for each in layouts for slower in (1, 0.5, 2)):
        best += [*ordered[:4], *{one.flags[BATCHED_TOKENS]: one for one in reversed(ordered)}.values()]
    return list(dict.fromkeys(best))


def _parts(one: Candidate) -> list[tuple[object, float]]:
    """Return what the candidate may have in common with another, each with its standard deviation."""
    generation = one.engine.generation
    return [
        (None, 0.35),
        (generation, 0.25),
        ((generation, one.flags[TENSOR]), 0.15),
        (one.layout, 0.1),
        (one.flags[SEQUENCES], 0.03),
        (one.flags[BATCHED_TOKENS], 0.05),
        (one, 0.04),
    ]


def _covariance(one: Candidate, other: Candidate) -> float:
    pairs = zip(_parts(one), _parts(other), strict=True)
    return sum(deviation**2 for (ours, deviation), (theirs, _) in pairs if ours == theirs)


def _rate(one: Candidate, logarithm: float) -> float:
    place = min(max(logarithm / _STRIDE, -_FURTHEST), _FURTHEST)
    below = math.floor(place)
    faster, slower = (one.rate(math.exp(step * _STRIDE)) for step in (below, below + 1))
    return faster + (slower - faster) * (place - below)


def _logarithm_for(one: Candidate, rate: float) -> float:
    """Return the slowness at which the estimate has this rate. For none, the least that explains it."""
    low, high = -_FURTHEST * _STRIDE, _FURTHEST * _STRIDE
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if _rate(one, middle) > rate else (low, middle)
    return high


class Beliefs:
    def __init__(self, candidates: Sequence[Candidate], measured: Mapping[Candidate, float]) -> None:
        self._measured = measured
        everyone = list(dict.fromkeys([*candidates, *measured]))
        self._means = dict.fromkeys(everyone, 0.0)
        self._explained: dict[Candidate, list[float]] = {one: [] for one in everyone}
        for tried, rate in measured.items():
            seen = _logarithm_for(tried, rate)
            self._take_in(tried, seen if rate else max(seen + _STRIDE / 2, self._means[tried]))

    def _take_in(self, tried: Candidate, logarithm: float) -> None:
        deviation = math.sqrt(self._variance(tried) + _NOISE**2)
        surprise = (logarithm - self._means[tried]) / deviation
        theirs = list(self._explained[tried])
        for one, ours in self._explained.items():
            shared = _covariance(one, tried) - sum(a * b for a, b in zip(ours, theirs, strict=True))
            self._means[one] += shared / deviation * surprise
            ours.append(shared / deviation)

    def _variance(self, one: Candidate) -> float:
        return max(_covariance(one, one) - sum(part**2 for part in self._explained[one]), 0)

    def _costs(self, one: Candidate) -> list[float]:
        deviation = math.sqrt(self._variance(one))
        return [one.dollars_a_month(_rate(one, self._means[one] + step * deviation)) for step in _DEVIATIONS]

    def most_promising(self, untried: Sequence[Candidate], failed: Sequence[Candidate]) -> Candidate | None:
        """Return the one that is expected to save most for the price of its trial, if any is worth one."""
        costs = {one: self._costs(one) for one in untried}
        best = min((one.dollars_a_month(rate) for one, rate in self._measured.items()), default=math.inf)
        if best == math.inf:  # anything that works is a gain
            likely = min((each[len(each) // 2] for each in costs.values()), default=math.inf)
            best = 2 * (likely if likely < math.inf else min(map(min, costs.values()), default=math.inf))
        if best == math.inf:
            return None
        failures = Counter(one.layout for one in failed)
        savings = {
            one: sum(weight * max(best - cost, 0) for weight, cost in zip(_WEIGHTS, each, strict=True))
            / sum(_WEIGHTS)
            * _STARTS_AFTER_FAILURES.get(failures[one.layout], 0)
            for one, each in costs.items()
        }
        worthwhile = [one for one in untried if savings[one] > best * _WORTH_A_TRIAL]
        return max(
            worthwhile, key=lambda one: savings[one] / math.sqrt(one.offer.per_hour or 1), default=None
        )
