"""The measuring search, against simulated TPUs."""

import contextlib
import random
from dataclasses import replace

import pytest

from benchmarks.search import play
from tests.support import simulated_tpus
from tests.support.simulated_tpus import Killed, SimulatedTpus
from tpuctl.errors import QuotaError, ServerError
from tpuctl.sizing import answer
from tpuctl.sizing.candidates import with_each_flag


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(100), marks=pytest.mark.campaign)], ids=len)
def test_it_lands_near_the_cheapest_on_few_starts(seeds):
    outcomes = play(seeds)
    assert sum(one.excess <= 1.1 for one in outcomes) >= 0.9 * len(seeds)
    assert sum(one.excess_unmeasured <= 1.1 for one in outcomes) < 0.6 * len(seeds), "the worlds are too easy"
    assert max(one.share_of_starts for one in outcomes) <= 0.2
    assert max(one.share_of_budget for one in outcomes) <= 1


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(n, marks=pytest.mark.campaign) for n in range(15, 300))]
)
def test_a_tight_budget_holds_through_kills_and_with_the_laptop_off(seed):
    chance = random.Random(seed)
    world = SimulatedTpus(seed)
    budget = chance.choice([2, 5, 15, 50])
    for _ in range(4):
        world.calls_left = chance.randint(0, 40)
        with contextlib.suppress(Killed):
            world.search(budget)
        assert world.bill <= budget
        world.clock.seconds += chance.choice([0, 60, 86_400])
    world.calls_left = float("inf")
    world.search(budget)
    assert world.bill <= budget
    assert all(tpu.ends_at <= world.clock.seconds for tpu in world.tpus.values())


@pytest.mark.parametrize("calls", [3, 10, 15, 21])
def test_a_killed_search_repeats_at_most_the_run_that_it_had_not_written_down(calls):
    world = SimulatedTpus(0, preempts=False)
    world.calls_left = calls
    with pytest.raises(Killed):
        world.search(60)
    world.calls_left = float("inf")
    findings = world.search(60).findings
    assert findings.winner.is_confirmed
    assert len(world.runs) - sum(len(trial.runs) for _, trial in findings.trials) <= 1

    bill = world.bill
    assert world.search(60).findings.winner.candidate is findings.winner.candidate
    assert world.bill == bill


def test_a_type_that_cannot_be_had_gives_way_to_another(monkeypatch):
    world = SimulatedTpus(0)
    serve = world.serve

    def without_quota(lease, candidate):
        if lease.tpu_type.startswith("v6e"):
            raise QuotaError("No quota.")
        return serve(lease, candidate)

    monkeypatch.setattr(world, "serve", without_quota)
    search = world.search(300)
    assert (search.findings.winner.candidate.engine.generation, search.unavailable["v6e-1"]) == (
        "v5litepod",
        "No quota.",
    )


def test_a_winner_that_does_not_hold_a_second_time_gets_more_replicas_or_loses(monkeypatch):
    honest = SimulatedTpus(0, preempts=False).search(200).findings
    world = SimulatedTpus(0, preempts=False)
    measure = world.measure

    def slower_the_second_time(settings, so_far):
        result = measure(settings, so_far)
        if settings.seed and world.starts == len(honest.trials):
            result.runs[-1].missed_targets = ["a target is missed"]
        return result

    monkeypatch.setattr(world, "measure", slower_the_second_time)
    winner = world.search(200).findings.winner
    assert winner.is_confirmed and (winner.candidate, winner.rate) != (
        honest.winner.candidate,
        honest.winner.rate,
    )


@pytest.mark.parametrize(
    ("fault", "basis", "words"), [("start", "measured", "not been"), ("miss", "derated", "not run")]
)
def test_a_winner_that_was_not_confirmed_says_why(monkeypatch, fault, basis, words):
    world = SimulatedTpus(0, preempts=False)
    measure = world.measure

    def never_again(settings, so_far):
        if settings.seed and fault == "start":
            raise ServerError("It ran out of memory.")
        result = measure(settings, so_far)
        if settings.seed:
            result.runs[-1].missed_targets = ["a target is missed"]
        return result

    monkeypatch.setattr(world, "measure", never_again)
    monkeypatch.setattr(simulated_tpus, "most_starts", lambda _: 1)
    found = answer.measured(world.sized.answer, world.search(500).findings)
    assert (found.winner.basis, words in found.verdict) == (basis, True)


def test_a_layout_that_did_not_start_is_ruled_out(monkeypatch):
    world = SimulatedTpus(0, preempts=False)
    cheapest = world.sized.answer.winner.candidate.layout
    true_rate = world.true_rate
    monkeypatch.setattr(world, "true_rate", lambda one: None if one.layout == cheapest else true_rate(one))
    found = answer.measured(world.sized.answer, world.search(500).findings)
    assert "out of memory" in found.ruled_out[cheapest]
    assert cheapest not in {entry.candidate.layout for entry in found.entries}


def test_a_model_that_takes_images_gets_room_for_a_whole_one():
    one = SimulatedTpus(0).sized.layouts[0][0]
    engine = replace(
        one.engine, facts=one.engine.facts.model_copy(update={"modalities": ("image",)}), args={}
    )
    assert (
        min(each.flags["max-num-batched-tokens"] for each in with_each_flag(replace(one, engine=engine)))
        == 4096
    )
