"""When a batch's own TPU is replaced, on the cloud's stand-in and a clock that the test moves."""

import pytest

from tpuctl.app import recipes
from tpuctl.app.app import App
from tpuctl.app.batch_source import Where
from tpuctl.app.batch_tpu import OwnTpu
from tpuctl.app.batch_tpus import OwnTpus
from tpuctl.batching.server import Server
from tpuctl.errors import CloudError, CloudUnavailableError, PreemptedError
from tpuctl.events import ignore
from tpuctl.recipe.loader import Overrides


@pytest.fixture
def tpu(world):
    """One whose waits take no real time, and whose steps the test calls in place of its threads."""
    sets = ["tpu.capacity=spot", "limits.idle=10m", "limits.lifetime=1d"]
    tpu = OwnTpu(App(ignore), Server("demo"), recipes.load(str(world.recipe), Overrides(sets), True))
    tpu.server.released.wait = world.wait
    return tpu


def lose_it(world, deployment, how):
    if how == "preempted":
        world.google.preempt()
    else:
        deployment.provider.delete(deployment.record.current.ref)
    world.wait(120)


def beat_for(world, tpu, deployment, minutes):
    for _ in range(minutes):
        world.wait(60)
        tpu._heart.beat(deployment)


@pytest.mark.parametrize(
    ("how", "asleep", "is_replaced"), [("preempted", 0, True), ("deleted", 0, False), ("deleted", 3600, True)]
)
def test_it_is_replaced_after_a_preemption_or_the_laptops_sleep_but_not_a_deletion(
    world, tpu, how, asleep, is_replaced
):
    deployment = tpu._get_ready(None)
    beat_for(world, tpu, deployment, 1)
    world.wait(3600)  # a sleep that it has outlived is no excuse later
    beat_for(world, tpu, deployment, 12)
    world.wait(asleep)
    lose_it(world, deployment, how)

    if is_replaced:
        tpu._replace(deployment)
        assert deployment.record.state == "ready"
    else:
        with pytest.raises(CloudError, match="is not replaced"):
            tpu._replace(deployment)
    assert len(world.google.creates) == 1 + is_replaced


def test_a_killed_runs_tpu_is_taken_over_unless_it_is_of_another_kind(world, tpu):
    first = tpu._get_ready(None).record.id
    assert tpu._get_ready(None).record.id == first

    tpu._recipe = recipes.load(str(world.recipe), Overrides(["tpu.type=v6e-4"]), True)
    assert tpu._get_ready(None).record.accelerator == "v6e-4"
    assert (len(world.google.creates), len(world.google.resources)) == (2, 1)


def test_it_is_not_replaced_after_its_lifetime(world, tpu):
    deployment = tpu._get_ready(None)
    world.wait(86400)
    lose_it(world, deployment, "preempted")

    with pytest.raises(CloudError, match="lifetime"):
        tpu._replace(deployment)


def test_five_tpus_in_a_row_that_are_preempted_before_they_serve_end_it(world, tpu, monkeypatch):
    def preempt(deployment, *_, **__):
        lose_it(world, deployment, "preempted")
        deployment.require_tpu()

    monkeypatch.setattr("tpuctl.deployment.converge._bring_up", preempt)

    with pytest.raises(PreemptedError):
        tpu._get_ready(None)
    assert (len(world.google.creates), world.google.resources) == (5, [])


def test_a_down_between_two_tries_brings_no_new_tpu(world, tpu, monkeypatch):
    def lose_the_network(*_, **__):
        raise CloudUnavailableError("No network.")

    monkeypatch.setattr("tpuctl.deployment.converge._bring_up", lose_the_network)
    tpu.server.released.wait = lambda _: world("down", "demo", "--force")

    with pytest.raises(CloudError, match="has been deleted"):
        tpu._get_ready(None)
    assert (len(world.google.creates), world.google.resources) == (1, [])


def test_a_budget_is_shared_out_among_the_tpus(world, monkeypatch):
    budgets = []
    monkeypatch.setattr(
        OwnTpu, "start", lambda tpu: (budgets.append(tpu._recipe.limits.budget), tpu.has_ended.set())
    )
    where = Where(recipe=str(world.recipe), tpus=4, sets=["serve.model=/m", "limits.budget=50"])
    with OwnTpus(App(ignore), where, "b1234567").servers(rows=100):
        assert budgets == [12.5] * 4
