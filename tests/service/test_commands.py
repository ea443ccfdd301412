"""A service's commands in process, with the real loop making real deployments on the fake VMs."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

import tpuctl
from tests.support.controllers import labels_of
from tests.support.discovery import check_call
from tpuctl.agent.limits import PARTS_KEY, deadline_in
from tpuctl.cloud.google_cloud import GoogleCloud
from tpuctl.deployment.core import labels

ALLOW = "--allow=203.0.113.0/24"


def lose_state(world):
    world.daemons.end_all()
    shutil.rmtree(world.folder / "ann")


def revisions(world, **how):
    return [(one["state"], one["revision"]) for one in world("status", **how).json["replicas"]]


@pytest.mark.parametrize(
    "sets", [["tpu.api=tpu"], ["tpu.api=compute", "tpu.public_ip=false", "ssh.via=internal"]]
)
def test_up_makes_a_controller_and_replicas_with_valid_requests_and_down_leaves_nothing(
    world, controllers, sets
):
    up = world.up(*sets, "limits.lifetime=4h", "tpu.labels.team=search").json
    assert (up["state"], up["exposed_url"], up["accelerator"], up["healthy"]) == (
        "ready",
        None,
        "v6e-1",
        True,
    )
    assert [(one["state"], one["zone"], one["capacity"], one["revision"]) for one in up["replicas"]] == [
        ("ready", "us-east5-a", "spot", 1),
        ("ready", "us-east5-b", "spot", 1),
    ]
    cloud = world.google.cloud
    controller, *replicas = cloud.resources
    (rule,) = cloud.firewalls.values()
    (address,) = cloud.addresses.values()
    owner = labels.owner_of("ann@example.com")
    assert {labels_of(one)[labels.OWNER] for one in cloud.resources} == {owner}
    assert {labels_of(one)["team"] for one in cloud.resources} == {"search"}
    assert controller.instance["disks"][0]["initializeParams"]["labels"][labels.OWNER] == owner
    assert all(f"{labels.OWNER}={owner}" in one["description"] for one in (rule, address))
    assert address.get("addressType") == ("INTERNAL" if "tpu.public_ip=false" in sets else None)
    assert ("sourceRanges" not in rule, rule["sourceTags"]) == (True, controller.spec["node"]["tags"])
    assert all(rule["targetTags"][0] in one.spec["node"]["tags"] for one in replicas)
    assert {*cloud.firewalls, *cloud.addresses} < set(json.loads(controller.metadata[PARTS_KEY]))
    # A run duration could not be extended, and would end a lease for good.
    assert not any("runDuration" in one.body for one in cloud.resources)
    world("extend", "2h")
    later = datetime.fromisoformat(up["expires_at"]) + timedelta(hours=2)
    assert datetime.fromisoformat(world("status").json["expires_at"]) == later

    world("expose", ALLOW)
    world("list")
    world("down", "--force")
    assert controllers.left == []
    called = {
        check_call(call)
        for call in world.google.seen
        if "/quotaInfos/" not in call.path and ":" not in call.path
    }
    assert {f"addresses.{verb}" for verb in ("insert", "get", "delete", "aggregatedList")} < called
    assert "regionOperations.get" in called


def test_the_loop_replaces_a_preempted_replica_and_renews_the_leases(world, controllers):
    world.up()
    world.google.preempt()
    controllers.run(3 * 3600, step=120)
    now = datetime.fromtimestamp(world.google.clock.seconds, UTC)
    assert [one.state for one in controllers.replicas] == ["ACTIVE"] * 2
    assert all(
        timedelta(minutes=15) < deadline_in(one.metadata) - now <= timedelta(minutes=30)
        for one in controllers.replicas
    )
    assert [one.zone for one in controllers.replicas] == ["us-east5-a"] * 2
    kinds = [event["kind"] for event in world("events").json["events"]]
    assert kinds[-3:] == ["preempted", "requested", "ready"]
    assert world("gc", "--force").json["leftovers"] == []
    assert world("status").json["cost"]["per_hour"] == round(2 * 1.40 + 0.0412, 2)


def test_changes_roll_out_and_one_that_fails_leaves_the_old_serving(world, controllers):
    world.up()
    first = {one.id for one in controllers.replicas}
    world.up()
    assert {one.id for one in controllers.replicas} == first
    world.up("tpu.type=v6e-4")
    assert [one.spec["node"]["acceleratorType"] for one in controllers.replicas] == ["v6e-4"] * 2

    world.vms.fail("server", log="ValueError: no such thing")
    failed = world.up("tpu.type=v6e-8", code=5).json["error"]
    assert failed["message"].startswith("Revision 3 has failed, and 2 serves on.")
    assert (failed["billing"], "ValueError: no such thing" in failed["log"]) == (True, True)
    controllers.run(60)
    status = world("status").json
    assert (status["state"], status["accelerator"], status["service"]["update_failed"]) == (
        "ready",
        "v6e-4",
        True,
    )
    world.vms.succeed("server")

    world("up", "demo")  # from what it serves, and not from what has failed
    assert revisions(world) == [("ready", 2)] * 2
    world("rollback")
    assert (revisions(world), world("status").json["accelerator"]) == ([("ready", 1)] * 2, "v6e-1")
    assert len(world("scale", "3").json["replicas"]) == 3
    world("restart")
    assert [state for state, _ in revisions(world)] == ["ready"] * 3
    assert not first & {one.id for one in controllers.replicas}
    world("scale", "demo", "0")
    assert "It is scaled to 0" in world("status").json["detail"]


@pytest.mark.parametrize(
    ("trouble", "code"),
    [("server", 5), ("no-capacity", 4), ("quota", 4), ("address-forbidden", 3), ("firewall-forbidden", 3)],
)
def test_a_first_up_that_fails_leaves_nothing(world, controllers, trouble, code):
    world.vms.fail(trouble, log="the cause") if trouble == "server" else world.google.fault(trouble)
    error = world.up(code=code).json["error"]
    assert (controllers.left, error["billing"]) == ([], False)
    if trouble == "server":
        assert "the cause" in next(world.folder.glob("ann/deployments/*/logs/server.log")).read_text()


def test_a_detached_service_that_serves_is_not_deleted_by_a_later_failure(world, controllers):
    assert world("up", world.recipe, "--detach").json["state"] != "ready"
    assert not world.daemons.running
    controllers.run(60)
    world.google.fault("firewall-forbidden")
    world.up(code=3)
    assert len(controllers.replicas) == 2


@pytest.mark.parametrize("how", ["down", "gc"])
@pytest.mark.parametrize("lost", ["state", "controller", "both", "both and the replicas"])
def test_all_of_it_is_found_by_labels(world, controllers, how, lost):
    name = world.up().json["id"]
    world("expose", ALLOW)
    if lost != "state":
        controllers.delete_controller()
    if lost != "controller":
        lose_state(world)
    if lost == "both and the replicas":
        for one in controllers.replicas:
            world.google.cloud.delete(one, force=True)
        world.wait(60)
    (listed,) = world("list").json["deployments"]
    assert (listed["name"], listed["id"], len(listed["replicas"])) == (
        "demo",
        name,
        len(controllers.replicas),
    )
    assert world("list", user="bob").json["deployments"] == []
    everything = controllers.left
    world("gc", "--force", user="bob")
    assert controllers.left == everything
    world(how, *(["demo"] if how == "down" else []), "--force")
    assert controllers.left == (everything if (how, lost) == ("gc", "state") else [])


def test_down_stops_the_loop_before_any_replica_goes_and_async_is_finished_later(world, controllers):
    world.up()
    bought = len(world.google.creates)
    world("down", "--force", "--async")
    controllers.run(120)
    assert len(world.google.creates) == bought
    world.run_daemon("reaper")
    assert (controllers.left, world("status", "demo").json["state"]) == ([], "deleted")


def test_down_does_not_call_it_gone_while_a_zone_could_hide_a_replica(world, controllers):
    world.up()
    lose_state(world)
    world.google.fault("unreachable", zone="us-east5-b")
    assert world("down", "demo", "--force", code=7).json["error"]["billing"] is None
    world.google.clear_faults()
    world("down", "demo", "--force")
    assert controllers.left == []


def test_gc_ends_a_service_whose_lifetime_has_passed(world, controllers):
    world.up("limits.lifetime=1h")
    world.wait(2 * 3600)
    (leftover,) = world("gc", "--force").json["leftovers"]
    assert (len(leftover["resources"]), controllers.left) == (4, [])


@pytest.mark.parametrize("lost", ["ledger.json", "deployments", "both"])
def test_a_restarted_loop_rebuilds_its_view_from_labels(world, controllers, lost):
    before = {one["id"] for one in world.up().json["replicas"]}
    private = controllers.home.private
    if lost != "deployments":
        (private / "ledger.json").unlink()
    if lost != "ledger.json":
        shutil.rmtree(private / "deployments")
    controllers.restart_loop()
    controllers.run(200)
    assert {one["id"] for one in world("status").json["replicas"] if one["state"] == "ready"} == before
    assert len(world.google.creates) == 3


def test_a_new_controller_takes_over_the_address_the_keys_and_the_replicas(world, controllers):
    before = {one["id"] for one in world.up().json["replicas"]}
    world("expose", ALLOW)
    world("keys", "add", "search")
    controllers.delete_controller()
    assert "The controller has ended" in world("status").json["detail"]
    again = world("up", "demo")
    assert {one["id"] for one in again.json["replicas"]} == before
    assert (
        controllers.vms[0].queued.instance["networkInterfaces"][0]["accessConfigs"][0]["natIP"] == "127.0.0.1"
    )
    assert [key["name"] for key in world("keys", "list").json["keys"]] == ["default", "search"]
    assert "must trust" in again.err


def test_a_teammate_attaches_and_each_sees_the_others_changes(world, controllers):
    world.up()
    world("attach", "demo", user="bob")
    world("scale", "3", user="bob")
    world("keys", "add", "bobs", "--rate=60", user="bob")
    world("up", "demo", "--set=serve.args.max-num-seqs=8", user="bob")
    assert revisions(world) == [("ready", 2)] * 3
    assert [(key["name"], key["rate"]) for key in world("keys", "list").json["keys"]] == [("bobs", 60)]
    assert {labels_of(one)[labels.OWNER] for one in controllers.replicas} == {
        labels.owner_of("ann@example.com")
    }
    assert "bob@example.com" in [event["by"] for event in world("events").json["events"]]
    world("up", "demo")
    assert revisions(world) == [("ready", 2)] * 3
    world("down", "demo", "--force", user="bob")
    assert controllers.left == []


def test_nothing_is_public_until_it_is_asked_for_and_named_keys_outlive_a_closing(world, controllers):
    world.up()
    key = world("keys", "add", "search").json["api_key"]
    assert "frontend public" not in (config := controllers.home.proxy.folder / "haproxy.cfg").read_text()
    exposed = world.up("service.expose.allow=203.0.113.0/24").json
    assert (exposed["exposed_url"], exposed["allow"]) == ("https://127.0.0.1:8443/v1", ["203.0.113.0/24"])
    assert "api_key" not in world.up("service.expose.allow=203.0.113.0/24").json
    stored = "".join(path.read_text() for path in world.folder.glob("ann/deployments/*/record.json"))
    assert key not in stored and exposed["api_key"] not in stored and "PRIVATE KEY" not in stored

    assert world.up().json["exposed_url"] is None
    assert ("frontend public" not in config.read_text(), len(world.google.cloud.firewalls)) == (True, 1)
    assert [key["name"] for key in world("keys", "list").json["keys"]] == ["search"]
    for bad in (["add", "search"], ["add", "default"], ["add", "a b"], ["add", "a\nb"], ["revoke", "other"]):
        world("keys", *bad, code=2)


def test_secrets_reach_replicas_through_the_controller_and_a_new_value_is_a_new_revision(
    world, controllers, monkeypatch
):
    monkeypatch.setenv("MY_TOKEN", "first-made-up-value")
    sets = ["secrets=[MY_TOKEN, {name: MANAGED, from: 'sm://managed'}]"]
    world.up(*sets)
    on_a_replica = json.loads(next(world.vms.all[-1].home.glob(".tpuctl/*/secrets.json")).read_text())
    assert on_a_replica == {"MY_TOKEN": "first-made-up-value", "MANAGED": "sandbox-value-of-managed"}
    assert "sandbox-value" not in (controllers.home.private / "wanted.json").read_text()
    assert "made-up-value" not in json.dumps([call.body for call in world.google.seen])
    monkeypatch.delenv("MY_TOKEN")
    world("up", "demo")
    assert revisions(world) == [("ready", 1)] * 2
    monkeypatch.setenv("MY_TOKEN", "second-made-up-value")
    world.up(*sets)
    assert revisions(world) == [("ready", 2)] * 2


def test_plan_shows_the_controller_the_most_it_can_cost_and_missing_roles(world, controllers):
    world.google.fault("new-organisation")
    sets = ["--set=service.replicas=0-4", "--set=service.on_demand=1", "--set=limits.lifetime=10h"]
    plan = world("plan", world.recipe, *sets).json
    cost = plan["cost"]["service"]
    assert (cost["controller_per_month"], cost["most_tpus"]) == (30.08, 5)
    assert cost["most_for_lifetime"] == round(10 * (2 * 2.70 + 3 * 1.40 + 0.0412), 2)
    (roles,) = [one for one in plan["checks"] if one["name"] == "roles" and one["status"] == "warning"]
    assert all(
        f"roles/{role}" in roles["hint"]
        for role in ("tpu.admin", "compute.publicIpAdmin", "iam.serviceAccountUser")
    )
    kinds = [request["url"].partition("?")[0].rpartition("/")[2] for request in plan["requests"]]
    assert (kinds, controllers.left) == (["instances", "addresses", "firewalls", "queuedResources"], [])


def test_what_is_for_one_tpu_or_for_a_service_alone_is_refused_with_the_way(world, controllers, script):
    world.up()
    everything = controllers.left
    for command in (
        ["stop"],
        ["models", "list"],
        ["bench", "--from=vm"],
        ["scale", "33"],
        ["scale", "4-2"],
        ["rollback"],
    ):
        world(*command, code=2)
    assert "is a service" in world("run", script, "--on=demo", code=255).err
    assert "is a service" in world.up("service=", code=2).err
    assert "already has a controller" in world.up("service.controller.machine=e2-small", code=2).err
    assert controllers.left == everything
    world("up", world.recipe, "--name=one", "--set=service=")
    assert "not a service" in world("scale", "one", "2", code=2).err
    assert "cannot become a service" in world("up", world.recipe, "--name=one", code=2).err


def test_keys_of_an_exposed_deployment(world, controllers):
    world.up("service=")
    assert "is not exposed" in world("keys", "add", "search", code=2).err
    world("expose", ALLOW)
    world("keys", "add", "search")
    world("expose", "--rotate-key")
    assert [key["name"] for key in world("keys", "list").json["keys"]] == ["default", "search"]
    world("keys", "revoke", "default")
    public = json.loads(next(world.vms.all[0].home.glob(".tpuctl/*/gateway.json")).read_text())["public"]
    assert public["key_hashes"] == [key["hash"] for key in public["keys"]]
    # The fake gateway counts nothing, like that of the first release.
    assert "cannot limit" in world("keys", "add", "slow", "--rate=1", code=2).err


@pytest.mark.parametrize("lost", ["ledger", "controller"])
def test_what_serves_outlives_a_failed_update_and_the_loss_of_the_loops_memory(world, controllers, lost):
    before = {one["id"] for one in world.up().json["replicas"]}
    world.vms.fail("server", log="no such thing")
    if lost == "controller":
        controllers.delete_controller()
    world.up("tpu.type=v6e-8", code=5)
    if lost == "ledger":
        (controllers.home.private / "ledger.json").unlink()
        controllers.restart_loop()
    controllers.run(120)
    assert controllers.home.proxy.backends.keys() == before


def test_expose_narrows_and_closes_even_if_the_update_fails(world, controllers):
    world.up("service.expose.allow=203.0.113.0/24")
    world.vms.fail("server", log="no such thing")
    world.up("service.expose.allow=203.0.113.7", "tpu.type=v6e-8", code=5)
    rules = world.google.cloud.firewalls
    assert [rule.get("sourceRanges") for rule in rules.values()] == [None, ["203.0.113.7/32"]]
    world.up("tpu.type=v6e-4", code=5)
    assert (len(rules), world("status").json["exposed_url"]) == (1, None)


def test_a_teammates_repair_keeps_an_exposure_that_came_after_they_attached(world, controllers):
    world.up()
    world("attach", "demo", user="bob")
    world.up("service.expose.allow=203.0.113.0/24")
    assert world("up", "demo", user="bob").json["exposed_url"]


def test_a_lost_controllers_keys_come_back_from_whoever_knows_the_latest(world, controllers):
    world.up()
    world("expose", ALLOW)
    world("attach", "demo", user="bob")
    world("keys", "add", "bobs", user="bob")
    controllers.delete_controller()
    assert "has no keys" in world("up", "demo").err
    assert world("keys", "list").json["keys"] == []
    world("up", "demo", user="bob")
    assert [key["name"] for key in world("keys", "list").json["keys"]] == ["default", "bobs"]


def test_a_failed_repair_keeps_a_service_that_was_never_seen_ready_here(world, controllers):
    world("up", world.recipe, "--detach")
    controllers.run(120)
    controllers.delete_controller()
    world.vms.fail("install", log="no index")
    world("up", "demo", code=5)
    assert (len(controllers.replicas), len(world.google.cloud.addresses)) == (2, 1)


def test_a_new_controller_buys_nothing_while_a_zone_could_hide_its_replicas(world, controllers):
    world.up()
    controllers.delete_controller()
    world.google.fault("unreachable", zone="us-east5-b")
    world("up", "demo", "--detach")
    controllers.run(120)
    assert len(controllers.replicas) == 2
    world.google.clear_faults()
    controllers.run(120)
    assert (revisions(world), len(controllers.replicas)) == ([("ready", 1)] * 2, 2)


def test_down_does_not_wait_for_a_zone_that_the_service_never_used(world, controllers):
    world.up()
    world.google.fault("unreachable", zone="europe-west4-a")
    world("down", "--force")
    assert controllers.left == []


def test_a_new_value_in_secret_manager_is_a_new_revision(world, controllers, monkeypatch):
    secret = "secrets=[{name: MANAGED, from: 'sm://managed'}]"
    world.up(secret)
    world.up(secret)
    assert revisions(world) == [("ready", 1)] * 2
    monkeypatch.setattr(GoogleCloud, "read_secret", lambda *_: "another-made-up-value")
    world.up(secret)
    assert revisions(world) == [("ready", 2)] * 2


def test_the_controllers_account_cannot_change_with_the_replicas(world, controllers):
    world.up()
    other = "tpu.service_account=other@my-project.iam.gserviceaccount.com"
    assert "service.controller.service_account" in world.up(other, code=2).err


def test_a_move_to_a_zone_that_refuses_is_a_failed_update(world, controllers):
    before = {one["id"] for one in world.up().json["replicas"]}
    world.google.fault("quota", zone="us-central1-b")
    assert "and 1 serves on" in world.up("tpu.zones=us-central1-b", code=4).json["error"]["message"]
    assert {one["id"] for one in world("rollback").json["replicas"]} == before


def test_up_waits_for_a_new_floor(world, controllers):
    world.up()
    assert [
        one["capacity"] for one in world.up("service.on_demand=2").json["replicas"] if one["state"] == "ready"
    ] == ["on-demand"] * 2


def test_a_revision_that_no_replica_has_tried_is_said_to_be_so(world, controllers):
    world.up()
    assert "has not been tried" in world.up("service.replicas=0", "tpu.type=v6e-4").err


def test_a_teammates_commands_follow_a_new_controller(world, controllers):
    world.up()
    world("attach", "demo", user="bob")
    world("attach", "demo", user="cy")
    controllers.delete_controller()
    world("up", "demo")
    assert len(world("scale", "3", user="bob").json["replicas"]) == 3
    assert world("keys", "list", user="cy").json["keys"] == []


def test_list_does_not_call_a_service_ready_whose_replicas_have_all_gone(world, controllers):
    world.up()
    for one in controllers.replicas:
        world.google.cloud.delete(one, force=True)
    world.wait(60)
    assert world("list").json["deployments"][0]["state"] == "unknown"


def test_its_cost_holds_the_replicas_also_after_the_controller_is_gone(world, controllers):
    world.up("tpu.labels.team=search")
    world.wait(3600)
    with tpuctl.connect(on_event=lambda _: None) as service:
        assert len(service.status()["replicas"]) == 2
    spent = world("down", "--force").json["spent"]

    (row,) = world("cost", "--by=service,label:team").json["rows"]
    assert (row["service"], row["label:team"], row["dollars"]) == ("demo", "search", spent)
    assert (row["tpu_hours"], spent) == pytest.approx((2, 2 * 1.40 + 0.0412), rel=0.1)
