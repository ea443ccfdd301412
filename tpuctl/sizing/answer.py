"""What `size` answers: the candidates in order, those ruled out, a verdict, and the winner's recipe. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpuctl.bench.result import Run
from tpuctl.bench.tables import Rows, number
from tpuctl.recipe.service import MOST_REPLICAS
from tpuctl.sizing.candidates import DATA, TENSOR, Candidate, Goal, best_first
from tpuctl.sizing.estimate import Range
from tpuctl.sizing.scheduling import BATCHED_TOKENS, SEQUENCES
from tpuctl.sizing.search import Findings, outcome


@dataclass(frozen=True)
class Entry:
    """A candidate, with the rate of one replica."""

    candidate: Candidate
    rate: float
    is_measured: bool = False
    is_derated: bool = False  # below a rate that was measured and did not hold

    @property
    def basis(self) -> str:
        if self.is_derated:
            return "derated"
        return "measured" if self.is_measured else "estimate"

    @property
    def replicas(self) -> int | None:
        return self.candidate.goal.replicas(self.rate)

    @property
    def dollars(self) -> float:
        return self.candidate.dollars_a_month(self.rate)

    @property
    def rates(self) -> Range:
        return Range.of(*map(self.candidate.rate, self.candidate.learnt.factors))

    @property
    def under_way(self) -> float:
        """The estimate of the requests that one replica has at its highest rate."""
        return self.candidate.server.at_rate(self.candidate.rate(), self.candidate.learnt.slowness).under_way

    @property
    def tpot_ms(self) -> float:
        """The estimate, at a replica's share of the load."""
        one = self.candidate
        return one.server.at_rate(one.goal.rate / (self.replicas or 1), one.learnt.slowness).tpot * 1000

    @property
    def how(self) -> str:
        offer = self.candidate.offer
        count = f"{self.replicas} x " if self.replicas != 1 else ""
        where = f"{offer.capacity} in {', '.join(offer.zones)}"
        return f"{count}{self.candidate.title}, {where}, at ${self.dollars:,.0f} a month"

    def to_json(self) -> dict[str, Any]:
        one = self.candidate
        return {
            "type": one.offer.tpu_type,
            "zones": list(one.offer.zones),
            "capacity": one.offer.capacity,
            "args": one.flags,
            "replicas": self.replicas,
            "dollars_per_month": round(self.dollars, 2) if self.replicas else None,
            "price_as_of": one.offer.as_of,
            "basis": self.basis,
            "estimated_rate": self.rates._asdict(),
            "measured_rate": self.rate if self.basis == "measured" else None,
            "unlike": list(one.unlike),
        }


@dataclass
class Answer:
    goal: Goal
    entries: list[Entry]  # those that meet the goal, the best first
    ruled_out: dict[str, str]  # why, by TPU type or layout
    winner: Entry | None
    verdict: str
    nearest_miss: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        goal = self.goal
        return {
            "verdict": self.verdict,
            "goal": {"rate": goal.rate, **goal.load._asdict(), "targets": dict(goal.targets)},
            "candidates": [entry.to_json() for entry in self.entries],
            "ruled_out": [{"candidate": what, "reason": why} for what, why in self.ruled_out.items()],
            "nearest_miss": self.nearest_miss,
            "notes": self.notes,
        }

    @property
    def question(self) -> str:
        goal = self.goal
        limits = [f"{name} under {number(limit * 1000)} ms" for name, limit in goal.targets.items()]
        tokens = f"{goal.load.input_tokens:,.0f} tokens in and {goal.load.output_tokens:,.0f} out"
        return (
            f"{goal.rate:g} requests a second of {tokens}{', with ' if limits else ''}{' and '.join(limits)}"
        )

    def rows(self) -> Rows:
        rows = [["$/MONTH", "COUNT", "TPU", "TP", "DP", "SEQS", "TOKENS", "REQUESTS/S OF ONE"]]
        for entry in self.entries:
            low, typical, high = map(number, entry.rates)
            rate = (
                f"{number(entry.rate)} {entry.basis}"
                if entry.is_measured
                else f"about {typical} ({low}-{high})"
            )
            flags = [str(entry.candidate.flags[flag]) for flag in (TENSOR, DATA, SEQUENCES, BATCHED_TOKENS)]
            rows.append(
                [f"{entry.dollars:,.0f}", str(entry.replicas), entry.candidate.offer.tpu_type, *flags, rate]
            )
        return rows


def estimated(goal: Goal, layouts: Sequence[list[Candidate]], unfit: dict[str, str]) -> Answer:
    best = [Entry(one, one.rate()) for one in (best_first(each)[0] for each in layouts)]
    entries = sorted((one for one in best if one.replicas), key=lambda one: (one.dollars, -one.rate))
    misses = [one for one in best if not one.replicas]
    ruled_out = {**unfit, **{one.candidate.layout: _why_not(one) for one in misses}}
    if entries:
        return Answer(
            goal, entries, ruled_out, entries[0], f"By the estimate, the cheapest is {entries[0].how}."
        )
    nearest = min(misses, key=lambda one: (-one.rate, one.candidate.when_idle[0]), default=None)
    answer = Answer(goal, [], ruled_out, None, "Nothing meets this, by the estimate.")
    if nearest:
        _add_miss(answer, nearest, _why_not(nearest))
    return answer


def measured(before: Answer, findings: Findings) -> Answer:
    """Return the answer after trials. Only what was measured can win."""
    latest = {one: trial for one, trial in findings.trials if trial.runs}
    tried = [
        Entry(one, rate, True, bool(rate and not latest[one].rate)) for one, rate in findings.rates.items()
    ]
    entries = sorted((one for one in tried if one.replicas), key=lambda one: (one.dollars, -one.rate))
    layouts = {one.candidate.layout for one in entries}
    failed = {
        one.layout: f"{one.title}: {outcome(trial)}"
        for one, trial in findings.trials
        if trial.is_over and one.layout not in layouts
    }
    layouts |= set(failed)
    entries += [one for one in before.entries if one.candidate.layout not in layouts]
    ruled_out = {what: why for what, why in before.ruled_out.items() if what not in layouts} | failed
    if winner := findings.winner:
        best = Entry(winner.candidate, winner.rate, True, winner.is_derated)
        again = "It has not been measured again, and short runs can overstate a rate."
        if winner.is_confirmed:
            again = "It held when it was measured again."
        elif winner.is_derated:
            again = "It did not hold when measured again, so this rests on a lower rate that was not run."
        return Answer(
            before.goal, entries, ruled_out, best, f"The cheapest that was measured is {best.how}. {again}"
        )
    runs = [
        (one, run)
        for one, trial in findings.trials
        for run in trial.runs
        if run.rate != "inf" and run.missed_targets
    ]
    verdict = "Nothing that was measured meets this." if tried or runs else "Nothing was measured."
    answer = Answer(before.goal, entries, ruled_out, None, verdict)
    if too_slow := max((one for one in tried if one.rate), key=lambda one: one.rate, default=None):
        _add_miss(answer, too_slow, _why_not(too_slow))
    elif runs:
        one, run = min(runs, key=lambda pair: _excess(pair[1], before.goal))
        _add_miss(
            answer,
            Entry(one, 0, is_measured=True),
            f"At {run.rate:g} requests a second, {run.missed_targets[0]}.",
        )
    return answer


def _excess(run: Run, goal: Goal) -> float:
    ratios = [(run.figures.get(f"{name}_ms") or math.inf) / limit for name, limit in goal.targets.items()]
    return max(ratios, default=0)


def _add_miss(answer: Answer, nearest: Entry, why: str) -> None:
    answer.nearest_miss = {**nearest.to_json(), "reason": why}
    answer.verdict += f" The nearest miss is {nearest.candidate.title}. {why}"


def _why_not(entry: Entry) -> str:
    one = entry.candidate
    if entry.rate:
        needed = math.ceil(one.goal.rate / entry.rate)
        return f"It would take about {needed:,} replicas, and a service has at most {MOST_REPLICAS}."
    ratio, name = one.at_the_chips_peaks
    if ratio > 1:
        return f"Even at the chips' peak speeds, one request alone would miss {name} by {ratio:.1f} times."
    ratio, name = one.when_idle
    return f"It is likely to miss {name} even with little load, by roughly {max(ratio, 1):.1f} times."
