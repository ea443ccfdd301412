"""Seeded histories of a service, with kills and faults, after which nothing may be left."""

import json
import random
import shutil

import pytest

from tests.support.controllers import labels_of
from tests.support.discovery import check_call
from tpuctl.deployment.core import labels

FAULTS = (
    "lost-reply",
    "server-error",
    "rate-limit",
    "no-capacity",
    "quota",
    "provisioning-fails",
    "forbidden",
)


def play(world, controllers, seed):
    chance = random.Random(seed)
    api = f"--set=tpu.api={chance.choice(['tpu', 'compute'])}"
    up = ["up", world.recipe, api]
    commands = [
        up,
        [*up, "--detach"],
        [*up, "--set=tpu.type=v6e-4"],
        [*up, "--set=service.expose.allow=203.0.113.7"],
        ["scale", "demo", "1"],
        ["rollback", "demo"],
        ["gc", "--force"],
        ["down", "demo", "--force"],
        ["down", "demo", "--force", "--async"],
    ]
    for number in range(6):
        match chance.choice(["nothing", "nothing", "fault", "preempt", "controller", "loop", "state"]):
            case "fault":
                world.google.fault(chance.choice(FAULTS), count=chance.randint(1, 8))
            case "preempt" if controllers.replicas:
                world.google.cloud.suspend(chance.choice(controllers.replicas), "SERVICE")
            case "controller":
                controllers.delete_controller()
            case "loop":
                controllers.restart_loop()
            case "state":
                world.daemons.end_all()
                shutil.rmtree(world.folder / "ann", ignore_errors=True)
        command = chance.choice(commands) if number else up
        with_a_controller = {labels_of(vm.queued)[labels.ID] for vm in controllers.vms}
        serving = [one for one in controllers.replicas if labels_of(one)[labels.SERVICE] in with_a_controller]
        was_deleting = [one["state"] == "deleting" for one in _records(world)]
        first_call = len(world.google.seen)
        world.effects_left = chance.choice([None, chance.randint(0, 40), chance.randint(0, 160)])
        result = world(*command, code=None)
        print(seed, command[:1] + command[2:], result.code)

        if command[0] == "gc" and not any(was_deleting):
            deleted = [call.path for call in world.google.seen[first_call:] if call.method == "DELETE"]
            assert not [one for one in serving if any(one.id in path for path in deleted)]
        if (
            command[0] == "down"
            and result.code == 0
            and "--async" not in command
            and result.json["deployments"]
        ):
            assert not [name for name in controllers.left if result.json["id"] in name]
            assert result.json["id"] not in [labels_of(one)[labels.SERVICE] for one in controllers.replicas]
        controllers.run(chance.choice([5, 60]))
        for service in {labels_of(one)[labels.SERVICE] for one in world.google.resources}:
            its_own = [one for one in world.google.resources if labels_of(one)[labels.SERVICE] == service]
            alive = [
                one for one in its_own if one.state not in ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
            ]
            assert sum(one.is_plain_vm for one in alive) <= 1
            assert sum(not one.is_plain_vm for one in alive) <= 3  # max and surge

    world.google.clear_faults()
    if chance.random() < 0.5:
        world.daemons.end_all()
        shutil.rmtree(world.folder / "ann", ignore_errors=True)
    for listed in world("list").json["deployments"]:
        world("down", listed["id"], "--force")
    world("gc", "--force")  # for a rule that is all that is left of a service
    controllers.run(600, step=60)
    assert controllers.left == []
    requests = {
        (call.query.get("queuedResourceId") or call.body["name"], call.query["requestId"])
        for call in world.google.creates
    }
    assert len(requests) == len(dict(requests))
    for call in world.google.seen:
        if call.path.startswith("/compute/"):
            check_call(call)


def _records(world):
    return [json.loads(path.read_text()) for path in world.folder.glob("ann/deployments/*/record.json")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_nothing_leaks(world, controllers, seed):
    play(world, controllers, seed)


@pytest.mark.campaign
@pytest.mark.parametrize("seed", range(12, 400))
def test_nothing_leaks_in_many_more(world, controllers, seed):
    play(world, controllers, seed)
