"""What the loop decides, over modelled TPUs."""

import itertools
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from tests.support.services import ZONES, recipe_of
from tests.support.simulated_service import FAILING, SimulatedService
from tpuctl.errors import UsageError
from tpuctl.service.ledger import MOST_FAILURES
from tpuctl.service.placing import Place

HOUR = 3600
BOTH = {"capacity": ["spot", "on-demand"]}


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def serving(tmp_path):
    def start(service, tpu=None, seconds=900, **more):
        simulated = SimulatedService(tmp_path, recipe_of(service, tpu, **more))
        simulated.run(seconds)
        return simulated

    return start


def serving_model(model, service, tpu=None):
    return recipe_of(service, tpu, serve={"model": model, "name": "m"})


def kinds(service):
    return Counter(tpu.place.capacity for tpu in service.ready)


def watch(service):
    """Return lists that get, at each step, how many replicas serve and how many TPUs may bill."""
    ready, billing = [], []

    def note():
        ready.append(len(service.ready))
        billing.append(sum(not (tpu.is_preempted or tpu.has_expired) for tpu in service.tpus.values()))

    service.each_step = note
    return ready, billing


def test_replicas_spread_and_a_replacement_avoids_the_zone_that_preempted(serving):
    service = serving({"replicas": 3})
    assert sorted(tpu.place.zone for tpu in service.ready) == ZONES
    lost = service.ready[0]
    lost.is_preempted = True
    service.run(600)
    assert len(service.ready) == 3
    assert lost.place.zone not in [tpu.place.zone for tpu in service.ready]
    assert service.events("preempted") == ["svc-1: Google has preempted it."]
    assert len(service.tpus) == 3


def test_a_frozen_replica_is_replaced_and_one_that_comes_back_is_not(serving):
    service = serving({"replicas": 2})
    slow, frozen = service.ready
    slow.is_frozen = frozen.is_frozen = True
    service.run(20)
    slow.is_frozen = False
    service.run(900)
    assert [tpu.id for tpu in service.ready] == [slow.id, "00000003"]
    assert "It has stopped answering" in service.events("crashed")[0]


def test_on_demand_covers_for_spot_only_if_it_is_listed_and_gives_way_again(serving, tmp_path):
    service = serving({"replicas": 2}, BOTH)
    service.out_of_stock = {"spot"}
    service.ready[0].is_preempted = True
    service.run(900)
    assert kinds(service) == {"spot": 1, "on-demand": 1}
    ready, _ = watch(service)
    service.run(HOUR)
    service.out_of_stock = set()
    service.run(HOUR)
    assert (kinds(service), min(ready)) == ({"spot": 2}, 2)
    assert sum(tpu.place.capacity == "on-demand" for tpu in service.bought) == 1

    service.commands.up(recipe_of({"replicas": 2}))
    service.out_of_stock = {"spot"}
    service.ready[0].is_preempted = True
    service.run(HOUR)
    assert kinds(service) == {"spot": 1}
    assert "There is no more capacity" in service.commands.report().shortage


def test_the_floor_is_never_spot_through_scaling_and_changes(serving):
    service = serving({"replicas": 4, "on_demand": 1})
    assert kinds(service) == {"on-demand": 1, "spot": 3}
    service.commands.scale(1)
    service.run(300)
    assert kinds(service) == {"on-demand": 1}
    service.commands.up(recipe_of({"replicas": 3, "on_demand": 2}))
    service.run(HOUR)
    assert kinds(service) == {"on-demand": 2, "spot": 1}
    service.commands.up(recipe_of({"replicas": 3, "on_demand": 0}))
    service.run(HOUR)
    assert kinds(service) == {"spot": 3}
    service.commands.up(recipe_of({"replicas": 3, "on_demand": 3}))
    service.run(HOUR)
    assert kinds(service) == {"on-demand": 3}
    assert service.commands.report().revision == 1


@pytest.mark.parametrize("surge", [1, 2])
def test_an_update_keeps_the_target_serving_cuts_nothing_and_stays_within_the_surge(serving, surge):
    rules = {"replicas": 4, "surge": surge}
    service = serving(rules)
    service.load = 40
    service.answer_seconds = 400
    ready, billing = watch(service)
    service.commands.up(serving_model("org/next", rules, {"type": "v6e-4"}))
    service.run(300)
    assert len(service.bought) == 5  # one, until it has answered
    service.run(2 * HOUR)
    assert {tpu.model for tpu in service.ready} == {"org/next"}
    assert (min(ready), max(billing), service.cut, len(service.bought)) == (4, 4 + surge, 0, 8)
    assert service.commands.report().is_settled

    service.commands.roll_back()
    service.run(2 * HOUR)
    assert {tpu.model for tpu in service.ready} == {"org/model"}
    assert (min(ready), service.cut, service.commands.report().serving) == (4, 0, 1)


def test_an_update_that_fails_stops_and_the_old_revision_serves_and_replaces(serving):
    service = serving({"replicas": 2})
    with pytest.raises(UsageError, match="no earlier revision"):
        service.commands.roll_back()
    ready, _ = watch(service)
    service.commands.up(serving_model(FAILING, {"replicas": 2}))
    service.run(HOUR)
    report = service.commands.report()
    assert (min(ready), len(service.bought), report.update_failed, report.serving) == (2, 3, True, 1)
    assert report.applied["recipe"]["serve"][0]["model"] == "org/model"
    assert report.failure["message"] == "The server exited with status 1."

    service.commands.scale(3)  # which is no new try
    service.ready[0].is_preempted = True
    service.run(HOUR)
    assert [tpu.model for tpu in service.bought[3:]] == ["org/model"] * 2
    assert len(service.ready) == 3


def test_an_update_for_which_there_is_no_tpu_fails(serving):
    service = serving({"replicas": 2})
    service.out_of_stock = {"spot"}
    service.commands.up(recipe_of({"replicas": 2}, {"type": "v6e-8"}))
    service.run(HOUR)
    report = service.commands.report()
    assert (report.update_failed, report.failure["kind"], len(service.ready)) == (True, "capacity", 2)


def test_only_a_change_of_what_replicas_run_replaces_them(serving):
    service = serving({"replicas": 2})
    service.commands.up(
        recipe_of({"replicas": 2, "hold": "1m"}, {"zones": [*ZONES, "us-east1-d"]}, limits={"lifetime": "9h"})
    )
    service.run(HOUR)
    assert (len(service.bought), service.commands.report().revision) == (2, 1)
    service.commands.up(recipe_of({"replicas": 2}, {"zones": ZONES[1:]}))
    service.run(HOUR)
    assert (len(service.bought), sorted(tpu.place.zone for tpu in service.ready)) == (3, ZONES[1:])
    service.commands.up(recipe_of({"replicas": 2}, {"zones": ZONES[1:]}), restarts=True)
    service.run(HOUR)
    assert (len(service.bought), service.commands.report().serving) == (5, 2)


def test_scaling_counts_replicas_that_are_starting_and_goes_down_slowly(serving):
    service = serving({"replicas": "1-8", "concurrency": 10})
    service.load = 35
    service.run(60)
    assert len(service.bought) == 4
    service.run(HOUR)
    assert (len(service.bought), len(service.ready)) == (4, 4)
    service.load = 500
    service.run(HOUR)
    assert len(service.bought) == 8
    service.load = 5
    service.run(570)
    assert len(service.ready) == 8
    service.run(300)
    assert (len(service.tpus), service.cut) == (1, 0)


def test_at_zero_a_request_wakes_it_also_if_its_client_gives_up_and_an_update_is_tried(serving):
    rules = {"replicas": {"min": 0, "max": 2}, "scale_down_after": "2m"}
    service = serving(rules)
    assert (len(service.bought), service.tpus, service.commands.report().serving) == (1, {}, 1)
    service.load = 1
    service.run(60)
    service.load = 0
    service.run(340)
    assert len(service.ready) == 1
    service.run(600)
    assert not service.tpus

    service.commands.up(serving_model("org/next", rules))
    service.run(900)
    assert (len(service.bought), service.tpus, service.commands.report().serving) == (3, {}, 2)

    service.commands.scale(0)
    service.load = 5
    service.run(900)
    assert (len(service.bought), service.proxy.front.hold) == (3, 0)


def test_a_recipe_that_always_fails_backs_off_and_stops_buying_until_the_next_up(serving):
    service = serving({"replicas": 4}, serve={"model": FAILING}, seconds=0)
    service.run(6 * HOUR)
    assert len(service.bought) == 4 + MOST_FAILURES - 1
    starts = sorted({tpu.requested_at for tpu in service.bought})
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert gaps == sorted(set(gaps))
    service.restart_loop()
    service.run(HOUR)
    assert (len(service.bought), service.tpus, service.commands.report().is_halted) == (8, {}, True)
    service.commands.up(recipe_of({"replicas": 4}))
    service.run(900)
    assert len(service.ready) == 4


def test_a_server_that_hangs_soon_after_each_start_stops_the_buying_too(serving):
    service = serving({"replicas": 1}, seconds=0)

    def freeze():
        for tpu in service.ready:
            tpu.is_frozen = service.now - tpu.granted_at > 400

    service.each_step = freeze
    service.run(8 * HOUR)
    assert (len(service.bought), service.commands.report().is_halted) == (MOST_FAILURES, True)


def test_failures_far_apart_are_forgiven(serving):
    service = serving({"replicas": 1})
    for _ in range(MOST_FAILURES + 2):
        service.ready[0].is_frozen = True
        service.run(HOUR)
    assert len(service.ready) == 1


def test_leases_are_renewed_and_end_the_replicas_of_a_dead_loop(serving):
    service = serving({"replicas": 2}, seconds=3 * HOUR)
    assert len(service.bought) == 2
    service.loop = None
    service.run(1190)
    assert len(service.ready) == 2
    service.restart_loop()
    service.run(HOUR)
    assert len(service.bought) == 2
    service.loop = None
    service.run(1810)
    assert not any(tpu.bills for tpu in service.tpus.values())


def test_a_restarted_loop_does_not_scale_down_for_want_of_history(serving):
    service = serving({"replicas": "0-4", "concurrency": 1}, seconds=0)
    service.load = 3
    service.run(900)
    service.load = 0
    service.restart_loop()
    service.run(500)
    assert len(service.ready) == 3


def test_no_lease_passes_the_lifetime_and_an_extension_is_followed(serving):
    service = serving({"replicas": 2})
    service.deadline = datetime.fromtimestamp(service.now + 600, UTC)
    service.run(60)
    assert {tpu.deadline for tpu in service.tpus.values()} == {service.deadline}
    service.deadline = datetime.fromtimestamp(service.now + HOUR, UTC)
    service.run(HOUR - 60)
    assert len(service.ready) == 2
    service.run(HOUR)
    assert (service.tpus, len(service.bought)) == ({}, 2)


def test_a_flex_start_replica_is_replaced_before_google_ends_it(tmp_path):
    service = SimulatedService(tmp_path, recipe_of({"replicas": 2}, {"capacity": "flex-start"}), step=300)
    service.run(HOUR)
    ready, _ = watch(service)
    service.run(7 * 24 * HOUR)
    assert (min(ready), len(service.bought)) == (2, 4)
    assert "run duration" in service.events("draining")[0]


@pytest.mark.parametrize("seed", range(30))
def test_whatever_happens_it_keeps_its_bounds_cuts_nothing_and_settles(tmp_path, seed):
    chance = random.Random(seed)

    def new_rules():
        fewest = chance.randint(0, 3)
        bounds = {"min": fewest, "max": fewest + chance.choice([0, 1, 3]) or 1}
        return {
            "replicas": bounds,
            "on_demand": chance.choice([0, 0, 1, 2]),
            "surge": chance.randint(1, 2),
            "concurrency": 4,
        }

    def new_tpu():
        return {"zones": chance.sample(ZONES, chance.randint(1, 3)), **chance.choice([{}, BOTH])}

    service = SimulatedService(tmp_path, recipe_of(new_rules(), new_tpu()), step=20)
    before = {"bought": 0, "ready": set()}

    def judge():
        rules = service.home.wanted().rules
        billing = [tpu for tpu in service.tpus.values() if not (tpu.is_preempted or tpu.has_expired)]
        if len(service.bought) > before["bought"]:
            assert len(billing) <= rules.replicas.max + rules.surge
        drained = [one for one in before["ready"] - {tpu.id for tpu in service.ready} if one in service.tpus]
        if any(service.tpus[one].answers_checks for one in drained):
            # The loop's own count, since it learns of a loss only at its next look.
            assert (
                sum(one.state == "ready" for one in service.loop.progress.replicas)
                > service.loop.progress.target
            )
        assert not service.cut
        assert not any(tpu.has_expired for tpu in service.tpus.values())
        before.update(bought=len(service.bought), ready={tpu.id for tpu in service.ready})

    service.each_step = judge
    for _ in range(14):
        granted = [tpu for tpu in service.tpus.values() if tpu.bills]
        match chance.choice(
            ["preempt", "freeze", "load", "stock", "update", "bad", "scale", "back", "restart"]
        ):
            case "preempt" if spot := [tpu for tpu in granted if tpu.place.capacity == "spot"]:
                chance.choice(spot).is_preempted = True
            case "freeze" if granted:
                chance.choice(granted).is_frozen = True
            case "load":
                service.load = chance.choice([0, 1, 9, 40])
            case "stock":
                service.out_of_stock = set(
                    chance.sample(["spot", "on-demand", Place(ZONES[0], "spot")], chance.randint(0, 2))
                )
            case "update":
                service.commands.up(serving_model(f"org/m{chance.randint(1, 3)}", new_rules(), new_tpu()))
            case "bad":
                service.commands.up(serving_model(FAILING, new_rules(), new_tpu()))
            case "scale":
                service.commands.scale(chance.randint(0, 5))
            case "back" if service.home.ledger().previous:
                service.commands.roll_back()
            case "restart":
                service.restart_loop()
        service.run(chance.choice([20, 100, 400, 900]))

    service.out_of_stock = set()
    rules = {**new_rules(), "replicas": 3}
    service.commands.up(serving_model("org/last", rules, tpu := new_tpu()))
    service.run(2 * HOUR)
    assert [one.model for one in service.ready] == ["org/last"] * 3
    assert len(service.tpus) == 3
    assert kinds(service)["on-demand"] == rules["on_demand"]
    assert {one.place.zone for one in service.ready} <= set(tpu["zones"])


def test_a_missed_health_check_does_not_end_the_only_replica_during_an_update(serving):
    service = serving({"replicas": 1})
    (old,) = service.ready
    service.commands.up(serving_model(FAILING, {"replicas": 1}))
    service.run(60)
    old.is_frozen = True
    service.run(20)
    old.is_frozen = False
    service.run(900)
    assert service.ready == [old]
