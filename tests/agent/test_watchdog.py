"""The watchdog's decisions, against the sandbox's metadata server and API, on a clock that the test moves."""

import base64
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.lifecycle import Bench
from tpuctl.agent import activity, guard
from tpuctl.agent.limits import ROOT_VARIABLE, SERVICE_FOLDER, SPENT_FILE
from tpuctl.agent.watchdog import Watchdog
from tpuctl.clock import rfc3339
from tpuctl.deployment.tpu.startup import startup_script
from tpuctl.sandbox.calls import Refusal

HOUR = 3600


class Vm:
    def __init__(self, google, folder, patch, *sets):
        self.google, self.folder = google, folder
        self.root = folder / ".tpuctl" / Bench(google, folder / "laptop").acquire(*sets).record.id
        self.node = google.resources[0]
        for name, value in {**self.node.vm_environment(google.endpoint), "HOME": str(folder)}.items():
            patch.setenv(name, value)
        self.boot()

    def boot(self):
        self.watchdog = Watchdog(self.folder, self.google.clock.monotonic)

    def claim(self):
        self.root.mkdir(parents=True)
        (self.root / "claimed").touch()

    def lives_after(self, seconds):
        self.watchdog.tick()
        self.google.clock.sleep(seconds)
        self.watchdog.tick()
        return self.node.state == "ACTIVE"


@pytest.fixture
def vm(google, tmp_path, monkeypatch):
    return lambda *sets: Vm(google, tmp_path, monkeypatch, *sets)


def test_an_unclaimed_node_deletes_itself_even_with_no_lifetime_and_across_a_reboot(vm):
    vm = vm()
    assert vm.lives_after(HOUR - 10)
    vm.boot()
    assert not vm.lives_after(20)


def test_a_budget_holds_though_tpuctl_never_came_back(vm):
    vm = vm("limits.budget=1.35", "tpu.zone=us-east5-a")
    assert vm.lives_after(HOUR / 2 - 10)
    vm.boot()
    assert not vm.lives_after(20)


def test_a_controller_ends_once_its_loop_says_that_this_budget_is_spent(vm, tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    vm = vm("limits.budget=50")
    spent = tmp_path / SERVICE_FOLDER / SPENT_FILE
    spent.parent.mkdir(parents=True)
    spent.write_text("20.0")
    assert vm.lives_after(60)
    spent.write_text("50.0")
    assert not vm.lives_after(60)


def test_a_claimed_node_with_no_limits_lives_for_good(vm):
    vm = vm()
    vm.claim()
    assert vm.lives_after(1000 * HOUR)

    (vm.root / "claimed").unlink()
    vm.boot()
    assert vm.lives_after(HOUR)


def test_the_lifetime_holds_though_tpuctl_never_wrote_the_deadline(vm):
    vm = vm("limits.lifetime=10m")
    assert vm.lives_after(590)
    assert not vm.lives_after(20)


def test_the_deadline_is_the_live_nodes_and_an_unreadable_one_has_not_passed(vm, google):
    vm = vm("limits.lifetime=10m")
    vm.claim()
    vm.node.metadata["tpuctl-deadline"] = "garbled"
    assert vm.lives_after(HOUR)

    stale = {**vm.node.metadata, "tpuctl-deadline": rfc3339(google.clock.now())}
    vm.node.metadata["tpuctl-deadline"] = "2099-01-01T00:00:00Z"
    google.intercept = lambda call, answer: stale if "attributes" in call.path else answer()
    assert vm.lives_after(HOUR), "the VM's copy lags behind an extend"

    def no_metadata(call, answer):
        raise Refusal(503, "down")

    vm.node.metadata, google.intercept = stale, no_metadata
    assert vm.lives_after(HOUR)
    google.intercept = None
    google.fault("server-error", count=2)
    assert vm.lives_after(1)
    assert not vm.lives_after(1), "it tries again"


def test_a_tpu_ends_when_its_heartbeat_stops_unless_it_is_in_use(vm, google, monkeypatch):
    def beat():
        guard.touch(SimpleNamespace(root=vm.root), {"lasts": 600})
        for name in ("heartbeat", "claimed"):
            os.utime(vm.root / name, (google.clock.monotonic(),) * 2)

    def quiet_state(root):
        raise reason

    vm, reason = vm("limits.idle=10m"), activity.Busy("the server has not been started")
    monkeypatch.setattr(activity, "quiet_state", quiet_state)
    monkeypatch.setattr(activity, "started_over_ssh", list)
    vm.claim()
    for _ in range(3):
        beat()
        assert vm.lives_after(590)
    reason = activity.Serving("someone else's requests")
    assert vm.lives_after(HOUR)
    reason = activity.Busy("the server has died")
    (vm.root / "jobs" / "job-1").mkdir(parents=True)
    (vm.root / "jobs" / "job-1" / "uncollected").touch()
    assert vm.lives_after(HOUR)

    (vm.root / "jobs" / "job-1" / "uncollected").unlink()
    assert not vm.lives_after(1)


def test_idle_is_counted_from_the_last_change_or_doubt(vm, monkeypatch):
    vm, state = vm("limits.idle=10m"), [0]

    def quiet_state(root):
        if state[0] is None:
            raise activity.Busy("metrics cannot be read")
        return list(state)

    monkeypatch.setattr(activity, "quiet_state", quiet_state)
    vm.claim()
    assert vm.lives_after(590)
    state[0] = 1
    assert vm.lives_after(590)
    state[0] = None
    assert vm.lives_after(HOUR)
    state[0] = 1
    assert vm.lives_after(590)
    assert not vm.lives_after(20)


@pytest.mark.parametrize(
    ("env", "command", "chip", "parent_env", "busy"),
    [
        ("", "python3", None, "", False),
        ("SSH_CONNECTION=x", "python3\0.tpuctl/agent-1.pyz\0tunnel", None, "", False),
        ("SSH_CONNECTION=x", "-bash", None, "", True),
        ("", "python3", "/dev/vfio/0", "", True),
        ("", "python3", "/dev/accel3", "", True),
        ("", "VLLM::EngineCore", "/dev/vfio/0", "TPUCTL_SERVER=1", False),
    ],
)
def test_which_processes_are_activity(tmp_path, env, command, chip, parent_env, busy):
    for pid, parent, variables in (("1", "0", parent_env), ("2", "1", env)):
        (tmp_path / "proc" / pid / "fd").mkdir(parents=True)
        for name, text in {
            "environ": variables,
            "cmdline": command,
            "stat": f"{pid} (a b) S {parent}",
        }.items():
            (tmp_path / "proc" / pid / name).write_text(text)
    (tmp_path / "proc/2/fd/3").symlink_to(chip or "/dev/null")
    (tmp_path / "recipe.json").write_text(json.dumps({"effective": {"serve": []}}))
    (tmp_path / "claimed").touch()

    try:
        activity.quiet_state(tmp_path, tmp_path / "proc")
    except activity.Busy:
        assert busy
    else:
        assert not busy


def test_the_startup_script_is_small_and_valid_shell():
    assert len(startup_script()) < 32_000
    subprocess.run(["sh", "-n"], input=startup_script(), text=True, check=True)


def test_the_startup_script_carries_every_module_that_the_watchdog_imports(tmp_path):
    archive = tmp_path / "watchdog.pyz"
    archive.write_bytes(base64.b64decode(re.search(r"<<END\n(\S+)\nEND", startup_script())[1]))

    subprocess.run(
        [sys.executable, "-c", "import tpuctl_agent.watchdog"], env={"PYTHONPATH": archive}, check=True
    )
