"""`size --measure` against simulated TPUs whose true speeds differ from its estimate."""

import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.measuring import Figure
from tests.support.simulated_tpus import SimulatedTpus

_BUDGET_HOURS = 24  # of what the estimate's own winner costs


class Outcome(NamedTuple):
    excess: float  # the true cost of what it chose, over that of the truly cheapest
    excess_unmeasured: float  # the same for the estimate's choice of layout and flags
    share_of_starts: float
    share_of_budget: float


def play(seeds: Iterable[int]) -> list[Outcome]:
    found = []
    for seed in seeds:
        world = SimulatedTpus(seed)
        by_estimate = world.sized.answer.winner
        budget = by_estimate.dollars / 730 * _BUDGET_HOURS
        winner = world.search(budget).findings.winner
        cheapest = world.cheapest()
        # It pays for the replicas that it thinks it needs, or for those that it does, whichever are more.
        paid = winner and max(
            winner.candidate.dollars_a_month(winner.rate), world.true_cost(winner.candidate)
        )
        found.append(
            Outcome(
                (paid or float("inf")) / cheapest if cheapest < float("inf") else 1 + bool(winner),
                world.true_cost(by_estimate.candidate) / cheapest if cheapest < float("inf") else 1,
                world.starts / sum(map(len, world.sized.layouts)),
                world.bill / budget,
            )
        )
    return found


def figures() -> Iterator[Figure]:
    found = play(range(100))
    detail = f"the estimate's own choice is in {sum(one.excess_unmeasured <= 1.1 for one in found)}"
    near = sum(one.excess <= 1.1 for one in found)
    yield Figure("Search, of 100 worlds within 10% of the cheapest", near, "", at_least=90, detail=detail)
    starts = [one.share_of_starts for one in found]
    detail = f"the median is {statistics.median(starts):.3f}"
    yield Figure("Search, most starts, of the full grid's", max(starts), "x", at_most=0.2, detail=detail)
    spent = [one.share_of_budget for one in found]
    detail = f"the median is {statistics.median(spent):.2f}"
    yield Figure("Search, most spent, of the budget", max(spent), "x", at_most=1, detail=detail)
