"""`limits.budget`. A v6e-1 in us-east5 is $2.70 an hour, and $1.40 as spot."""

import pytest

from tests.support.controllers import Controllers
from tpuctl.agent.limits import budget_in, seconds_in
from tpuctl.recipe.values import parse_dollars

HOUR = 3600


def hours_allowed(google):
    budget = budget_in(google.resources[-1].metadata)
    return budget and pytest.approx(seconds_in(budget) / HOUR, abs=0.1)


@pytest.mark.parametrize(
    ("typed", "dollars"), [("50", 50), ("$12.50", 12.5), ("1,500 USD", 1500), (50.0, 50)]
)
def test_an_amount_is_read_as_people_write_it(typed, dollars):
    assert parse_dollars(typed) == dollars


@pytest.mark.parametrize("typed", ["0", "-5", "1,5", "50 EUR", "nan", "4h"])
def test_what_is_no_amount_is_refused(world, typed):
    assert "not an amount in dollars" in world.up(f"limits.budget={typed}", code=2).err


def test_a_replacement_gets_what_is_left_at_its_own_price(world, google):
    world.up("limits.budget=14", "tpu.capacity=spot")
    assert hours_allowed(google) == 10
    world.wait(5 * HOUR)
    google.preempt()
    world.wait(60)
    world("status")
    world.wait(20 * HOUR)

    world("up", "demo", "--set=tpu.capacity=on-demand")
    assert hours_allowed(google) == 7 / 2.70


def test_it_can_be_raised_and_removed_but_not_lowered_below_what_is_spent(world, google):
    world.up("limits.budget=27", "limits.lifetime=9h")
    world.wait(2 * HOUR)
    assert "Its budget ends it sooner" in world("extend", "5h").err
    for command in ("up", "restart"):
        assert "a budget of $5.00 is spent" in world(command, "demo", "--set=limits.budget=5", code=2).err
    assert hours_allowed(google) == 10

    assert world("up", "demo", "--set=limits.budget=54").json["budget"]["dollars"] == 54
    assert hours_allowed(google) == 20
    world("up", "demo", "--set=limits.budget=")
    assert hours_allowed(google) is None


def test_one_that_has_ended_at_its_budget_says_so_and_stays_ended(world, google):
    world.up("limits.budget=5.40")
    world.wait(2 * HOUR + 30)
    google.cloud.delete(google.resources[0], force=True)
    world.wait(30 * HOUR)

    assert "Its budget of $5.40 was spent" in world("status", code=None).json["detail"]
    assert world("events").json["events"][-1]["limit"] == "budget"
    assert world("cost").json["total"]["dollars"] == pytest.approx(5.40, abs=0.15)
    assert "is spent" in world("up", "demo", code=2).err
    world("up", "demo", "--set=limits.budget=8.10")
    assert hours_allowed(google) == 1


def test_it_is_refused_where_it_could_not_hold(world, google):
    unpriced = world(
        "up", world.recipe, "--set=tpu.type=v4-8", "--set=limits.budget=5", "--skip-checks", code=2
    )
    assert "price of a v4-8" in unpriced.err
    world.watchdog["may_delete"] = False
    assert "cannot hold" in world.up("limits.budget=5", code=3).err
    world.watchdog.update(may_delete=True, knows_budgets=False)
    assert "knows no budgets" in world.up("limits.budget=5", code=2).err


def test_a_service_counts_its_replicas_and_then_has_its_controller_ended(world, monkeypatch):
    controllers = Controllers(world, monkeypatch)
    world.up("limits.budget=3")
    controllers.run(0.8 * HOUR, step=20)
    assert len(controllers.replicas) == 2
    assert not any(budget_in(one.metadata) for one in controllers.replicas)
    assert not controllers.home.spent_budget.exists()

    controllers.restart_loop()
    controllers.run(0.5 * HOUR, step=20)
    assert (controllers.replicas, controllers.home.spent_budget.read_text()) == ([], "3.0")
    assert world("cost").json["total"]["dollars"] == pytest.approx(3, abs=0.15)


def test_a_budget_that_an_old_vm_refuses_leaves_its_lifetime(world, google):
    world.watchdog["knows_budgets"] = False
    world.up("limits.lifetime=4h")
    before = dict(google.resources[-1].metadata)
    assert "knows no budgets" in world.up("limits.budget=50", "limits.lifetime=", code=2).err
    assert google.resources[-1].metadata == before


def test_the_cost_goes_on_past_a_budget_that_does_not_hold(world):
    world.watchdog["may_delete"] = False
    world.up("limits.budget=5.40", "limits.enforce=best-effort")
    world.wait(30 * HOUR)
    assert world("status").json["cost"]["so_far"] == pytest.approx(81, abs=0.2)


def test_a_detached_job_is_told_of_the_limit_that_comes_first(world, script):
    said = world("run", script, "--tpu=v6e-1", "--detach", "--set=limits.budget=2.70").err
    assert "or the budget ends in" in said
