"""The search for the highest rate, against a modelled queue."""

import heapq

import pytest

from tpuctl.bench import max_rate, workload
from tpuctl.bench.figures import Measured, Sample, figures_of, missed_targets
from tpuctl.bench.result import Run
from tpuctl.recipe.bench import Bench


def run_against(settings, slots, seconds):
    """A server with so many slots, whose answers take that long after a first token of 50 ms."""
    (point,) = workload.points(settings, [])
    free_at = [0.0] * slots
    samples = []
    for due in point.arrivals():
        start = max(due, free_at[0])
        heapq.heapreplace(free_at, start + seconds)
        samples.append(Sample(ttft=start - due + 0.05, itls=[seconds - 0.05], output_tokens=101))
    measured = Measured(samples, max(free_at))
    figures = figures_of(measured, settings.targets)
    missed = missed_targets(measured, figures, settings.targets, point.rate)
    return Run(input_tokens=1, output_tokens=101, rate=point.rate, figures=figures, missed_targets=missed)


def search(targets, slots=64, seconds=4):
    settings = Bench.model_validate({"targets": targets})
    runs = []
    while following := max_rate.next_settings(settings, runs):
        runs.append(run_against(following, slots, seconds))
    assert len(runs) <= max_rate.MOST_RUNS
    return max_rate.outcome(runs)


@pytest.mark.parametrize("targets", [{}, {"p99_tpot": "1s"}, {"e2el": "600s"}], ids=str)
@pytest.mark.parametrize(("slots", "seconds"), [(64, 4), (256, 30), (8, 0.2), (1024, 2)])
def test_a_rate_that_the_server_cannot_keep_up_with_never_passes(targets, slots, seconds):
    assert 0.85 <= search(targets, slots, seconds).rate / (slots / seconds) <= 1.1


def test_a_stricter_target_gives_a_lower_rate_and_an_impossible_one_none():
    loose, strict = (search({"p95_ttft": limit}) for limit in ("1s", "60ms"))
    assert 8 < strict.rate < loose.rate <= loose.missed_at <= loose.rate * 1.05
    assert search({"ttft": "60ms"}).rate == pytest.approx(strict.rate, rel=0.05)
    assert search({"p50_ttft": "40ms"}).rate is None


def test_a_run_that_is_shorter_than_an_answer_shows_nothing():
    assert run_against(Bench(rates=[100], requests=8), slots=8, seconds=4).missed_targets


def test_an_overload_that_takes_minutes_to_show_does_not_pass():
    settings = Bench.model_validate({"targets": {"p95_ttft": "1s"}})
    runs = []
    while following := max_rate.next_settings(settings, runs):
        run = run_against(following, slots=64, seconds=4)
        is_cache_full = run.rate != "inf" and (run.rate - 12) * following.requests / run.rate > 200
        runs.append(run.model_copy(update={"missed_targets": ["full"]}) if is_cache_full else run)
    assert 10 < max_rate.outcome(runs).rate <= 12 + 200 / 300
