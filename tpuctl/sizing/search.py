"""Trying candidates on leased TPUs, one at a time and within a budget, until the cheapest is known."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tpuctl.bench import max_rate
from tpuctl.bench.result import Result
from tpuctl.clock import Clock, span
from tpuctl.errors import CapacityError, PreemptedError, RecipeError, ServerError
from tpuctl.recipe.bench import Bench
from tpuctl.sizing.beliefs import Beliefs, shortlist
from tpuctl.sizing.candidates import Candidate
from tpuctl.sizing.journal import Journal, Lease, Trial

ENDING_SECONDS = 300  # that a TPU may bill beyond its lifetime, to boot and to be deleted
TRIAL_SECONDS = 1800  # until one has been timed
_MOST_STARTS = 20
_CONFIRMATIONS = 3
_LOSSES = 3  # of one type of TPU in a row, after which it is left out
_SHORTEST_LIFETIME = 600
_AFTER_A_MISS = 0.85  # of a rate that did not hold when it was measured again


class Tpus(Protocol):
    """`serve` and `measure` raise PreemptedError if the lease's TPU is lost."""

    def serve(self, lease: Lease, candidate: Candidate) -> tuple[Bench, dict[str, object]]:
        """Serve the candidate on that TPU. Return the benchmark's settings, and the locked recipe."""

    def measure(self, settings: Bench, so_far: Result | None) -> Result:
        """Return the result with one more run."""

    def age(self, lease: Lease) -> float | None:
        """Return the seconds for which its TPU has billed, or None if it has none any more."""

    def end(self, lease: Lease) -> float:
        """Delete it, and return the seconds for which it may have billed."""


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    rate: float  # of one replica
    is_confirmed: bool
    is_derated: bool  # a higher rate did not hold, and this one has not been run
    trial: Trial


class Findings:
    """What a journal's trials say."""

    def __init__(self, layouts: Sequence[list[Candidate]], journal: Journal) -> None:
        self.by_title = {one.title: one for each in layouts for one in each}
        self._journal = journal

    @property
    def trials(self) -> list[tuple[Candidate, Trial]]:
        return [
            (self.by_title[one.candidate], one)
            for one in self._journal.trials
            if one.candidate in self.by_title
        ]

    @property
    def rates(self) -> dict[Candidate, float]:
        """Each measured candidate's highest rate, lowered where it did not hold a second time."""
        found = {}
        for candidate, trial in self.trials:
            if trial.confirms and trial.runs and not trial.rate:
                found[candidate] = trial.confirms * _AFTER_A_MISS
            elif not trial.confirms and (trial.rate or (trial.is_over and trial.runs)):
                found[candidate] = trial.rate
        return found

    @property
    def winner(self) -> Winner | None:
        rates = self.rates
        best = min(rates, key=lambda one: (one.dollars_a_month(rates[one]), -rates[one]), default=None)
        if not best or best.dollars_a_month(rates[best]) == math.inf:
            return None
        own = [trial for candidate, trial in self.trials if candidate is best and trial.runs]
        latest = [trial for trial in own if trial.rate][-1]
        return Winner(best, rates[best], bool(latest.confirms), not own[-1].rate, latest)


def most_starts(layouts: Sequence[list[Candidate]]) -> int:
    """Return how many trials a search may make, with the winner's second: a fifth of all there are."""
    return min(max(sum(map(len, layouts)) // 5, 2), _MOST_STARTS)


def seconds_for(dollars: float, per_hour: float) -> float:
    """Return the longest lifetime that cannot cost more than this."""
    return dollars / per_hour * 3600 - ENDING_SECONDS if per_hour else math.inf


class Search:
    def __init__(
        self,
        layouts: Sequence[list[Candidate]],
        journal: Journal,
        tpus: Tpus,
        *,
        budget: float,
        starts: int,
        clock: Clock,
        save: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self.findings = Findings(layouts, journal)
        self.unavailable: dict[str, str] = {}  # why, by TPU type. A resumed search asks again
        self._shortlist = shortlist(layouts)
        self._journal = journal
        self._tpus = tpus
        self._budget = budget
        self._starts = starts
        self._clock = clock
        self._save = save
        self._say = say
        self._losses: Counter[str] = Counter()
        self._age = 0.0  # of the open lease
        self._fresh: Trial | None = None  # it has not been begun, so its whole time will be known

    def run(self) -> None:
        """Go on from where the journal ends. No TPU is left when this returns or raises."""
        try:
            while trial := self._next_trial():
                self._carry_on(trial)
        finally:
            self._end_lease()

    def left_untried(self) -> Candidate | None:
        """Return a candidate that would be worth a trial, with more money, starts or capacity."""
        return self._most_promising(self._shortlist)

    def _next_trial(self) -> Trial | None:
        self._look_at_the_lease()
        trials = self.findings.trials
        for candidate, trial in trials:
            if not trial.is_over and self._can_afford(candidate):
                return trial
        winner = self.findings.winner
        starts_left = self._starts - sum(trial.is_over for _, trial in trials)
        if starts_left > 1 or (starts_left and not winner):
            affordable = [
                one
                for one in self._shortlist
                if self._can_afford(one, then=winner.candidate if winner else None)
            ]
            if chosen := self._most_promising(affordable):
                return self._add(Trial(candidate=chosen.title))
        confirmations = sum(bool(trial.confirms) for _, trial in trials)
        if (
            winner
            and not winner.is_confirmed
            and confirmations < _CONFIRMATIONS
            and self._can_afford(winner.candidate)
        ):
            goal = winner.candidate.goal
            share = goal.rate / (goal.replicas(winner.rate) or 1)
            # At a much lower rate the run would only take longer.
            return self._add(Trial(candidate=winner.candidate.title, confirms=max(share, winner.rate / 2)))
        return None

    def _most_promising(self, among: list[Candidate]) -> Candidate | None:
        trials = self.findings.trials
        tried = [candidate for candidate, trial in trials if trial.is_over]
        failed = [candidate for candidate in tried if candidate not in self.findings.rates]
        return Beliefs(among, self.findings.rates).most_promising(
            [one for one in among if one not in tried], failed
        )

    def _add(self, trial: Trial) -> Trial:
        self._journal.trials.append(trial)
        self._fresh = trial
        return trial

    def _carry_on(self, trial: Trial) -> None:
        candidate = self.findings.by_title[trial.candidate]
        if not (lease := self._lease_for(candidate)):
            return
        again = " again" if trial.confirms else ""
        self._say(f"Trial {self._journal.trials.index(trial) + 1}: measuring {candidate.title}{again}.")
        age = self._age
        is_whole, self._fresh = trial is self._fresh, None
        try:
            settings, trial.locked = self._tpus.serve(lease, candidate)
            while following := self._next_run(candidate, trial, settings):
                trial.result = self._tpus.measure(following, trial.result)
                self._save()
        except (ServerError, RecipeError) as error:
            trial.error = error.message
        except (PreemptedError, CapacityError) as error:
            self._losses[lease.tpu_type] += 1
            if isinstance(error, CapacityError) or self._losses[lease.tpu_type] >= _LOSSES:
                self.unavailable[lease.tpu_type] = error.message
                if not trial.runs and trial is self._journal.trials[-1]:  # it is chosen again, or not
                    self._journal.trials.pop()
            self._say(f"{error.message} The runs so far are kept.")
            self._end_lease()
            return
        self._losses.clear()
        trial.is_over = True
        if is_whole:
            trial.seconds = (self._tpus.age(lease) or age) - age
        self._save()
        self._say(f"{candidate.title}: {outcome(trial)}")

    def _next_run(self, candidate: Candidate, trial: Trial, settings: Bench) -> Bench | None:
        if not trial.confirms:
            return max_rate.next_short_run(settings, trial.runs) or _for_one_fewer(candidate, trial, settings)
        earlier = [run for one, other in self.findings.trials if one is candidate for run in other.runs]
        other_arrivals = settings.model_copy(update={"seed": (settings.seed + len(earlier)) % 2**32})
        return None if trial.runs else max_rate.at_rate(other_arrivals, trial.confirms, earlier, is_long=True)

    @property
    def _trial_seconds(self) -> float:
        timed = [trial.seconds for trial in self._journal.trials if trial.runs]
        return max(max(timed, default=0) * 1.2 or TRIAL_SECONDS, _SHORTEST_LIFETIME)

    def _can_afford(self, candidate: Candidate, then: Candidate | None = None) -> bool:
        """Whether a whole trial of it fits the budget, and after that one of `then`."""
        if candidate.offer.tpu_type in self.unavailable:
            return False
        left = self._budget - self._journal.spent
        if lease := self._journal.open_lease:
            left -= (
                lease.per_hour * (self._age + (0 if self._suits(lease, candidate) else ENDING_SECONDS)) / 3600
            )
        if then:
            left -= then.offer.per_hour * (self._trial_seconds + ENDING_SECONDS) / 3600
        return seconds_for(left, candidate.offer.per_hour) >= self._trial_seconds

    def _suits(self, lease: Lease, candidate: Candidate) -> bool:
        return (
            lease.tpu_type == candidate.offer.tpu_type and lease.lifetime - self._age >= self._trial_seconds
        )

    def _look_at_the_lease(self) -> None:
        """End the open lease if its TPU has gone, or could outlast a budget that has been lowered."""
        if lease := self._journal.open_lease:
            age = self._tpus.age(lease)
            self._age = age or 0
            if age is None or lease.lifetime > seconds_for(
                self._budget - self._journal.spent, lease.per_hour
            ):
                self._end_lease()

    def _lease_for(self, candidate: Candidate) -> Lease | None:
        if (lease := self._journal.open_lease) and self._suits(lease, candidate):
            return lease
        self._end_lease()
        if not self._can_afford(candidate):  # the deletion took longer than was allowed for
            return None
        offer = candidate.offer
        # Not all of the budget, so that a search that is killed has some left to resume with.
        lifetime = int(
            min(
                seconds_for(self._budget - self._journal.spent, offer.per_hour),
                4 * max(self._trial_seconds, TRIAL_SECONDS),
            )
        )
        name = f"size-{self._journal.id}-{len(self._journal.leases) + 1}"
        lease = Lease(
            name=name,
            tpu_type=offer.tpu_type,
            per_hour=offer.per_hour,
            lifetime=lifetime,
            requested_at=self._clock.now(),
        )
        self._journal.leases.append(lease)
        self._save()
        spent = f"${self._journal.spent:,.2f} of ${self._budget:,.2f} is spent"
        self._say(f"Leasing a {offer.tpu_type} for at most {span(lifetime)}. {spent}.")
        return lease

    def _end_lease(self) -> None:
        if lease := self._journal.open_lease:
            lease.billed_seconds = self._tpus.end(lease)
            self._age = 0
            self._save()


def _for_one_fewer(candidate: Candidate, trial: Trial, settings: Bench) -> Bench | None:
    """Return a run at the rate that would save a replica, if that lies between those met and missed."""
    found = max_rate.outcome(trial.runs)
    replicas = candidate.goal.replicas(found.rate or 0)
    if not (replicas and replicas > 1 and found.missed_at):
        return None
    needed = candidate.goal.rate / (replicas - 1)
    return max_rate.at_rate(settings, needed, trial.runs) if needed < found.missed_at else None


def outcome(trial: Trial) -> str:
    if trial.confirms and trial.runs:
        return f"{'holds' if trial.rate else 'does not hold'} at {trial.confirms:.3g} requests a second."
    if trial.rate:
        return f"meets the targets up to {trial.rate:.3g} requests a second."
    if trial.error:
        return f"failed. {trial.error}"
    return "no rate meets the targets." if trial.is_over else "not finished."
