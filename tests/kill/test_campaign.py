"""The real process gets SIGKILL at one point after another, and another command finishes the job."""

import shutil
import signal
import sys

import pytest

from tests.kill import victim
from tests.support.cloud import PROJECT, ZONE, WatchedCloud
from tests.support.tools import eventually, free_port
from tests.support.wheels import GUEST
from tpuctl.sandbox.machines import LocalMachines

BARE = {
    "tpu": {"type": "v6e-1"},
    "install": {"method": "none", "check_devices": False},
    "limits": {"lifetime": "1h"},
}
RACE = ["--zone", f"{ZONE},us-east5-b,us-east1-d", "--set", "tpu.race=true"]
FAILING = ["--set", "install.setup.host=false"]
# For each scenario, the effects at which it is killed. A point past a run's end is reported as skipped.
POINTS = {
    "up": range(1, 66),
    "race": range(1, 71),
    "failing-up": range(40, 86, 2),
    "recreate": range(1, 61, 2),
    "down": range(1, 21),
    "gc": range(1, 26),
    "expose": range(1, 25),
    "down-exposed": range(1, 37),
}
RECOVERIES = ["down", "up", "gc", "lost-state"]


class Campaign:
    def __init__(self, cli, hub, api):
        self.cli = cli
        self.cloud = WatchedCloud(lambda endpoint: LocalMachines(cli.folder / "cloud", endpoint), pace=0.3)
        cli.env |= {**self.cloud.environment(), "HF_ENDPOINT": hub.endpoint}
        hub.publish("acme/tiny")
        self.foreign = self.cloud.cloud.add(
            PROJECT,
            ZONE,
            "foreign",
            {"tpu": {"nodeSpec": [{"nodeId": "f", "node": {"acceleratorType": "v6e-1"}}]}},
            None,
        )
        self.foreign.state = "SUSPENDED"
        self.up = ["up", cli.recipe(BARE), f"--set=tpu.api={api}"]

    @property
    def ours(self):
        return [queued for queued in self.cloud.resources if queued is not self.foreign]

    def run(self, *args, kill_at=None):
        return victim.command(self.cli, *args, kill_at=kill_at)

    def prepare(self, scenario):
        """Return the command to kill."""
        if scenario in ("up", "expose", "down-exposed"):
            launcher = [sys.executable, str(GUEST / "fake_vllm.py"), "serve"]
            self.cli.recipe(
                {**BARE, "serve": {"model": "acme/tiny", "port": free_port(), "launcher": launcher}}
            )
        if "expose" in scenario:
            expose = ["expose", "--allow=203.0.113.0/24", f"--port={free_port()}"]
            self.run(*self.up, "--no-tunnel")
            if scenario == "expose":
                return expose
            self.run(*expose)
            return ["down", "--force"]
        if scenario == "race":
            self.up += RACE
        elif scenario not in ("up", "failing-up"):
            self.run(*self.up)
        if scenario in ("recreate", "gc"):
            self.cloud.preempt()
            eventually(lambda: all(queued.state == "SUSPENDED" for queued in self.ours))
        if scenario in ("down", "gc"):
            return [scenario, "--force"]
        return [*self.up, *(FAILING if scenario == "failing-up" else [])]

    def recover(self, how):
        if how == "up":
            self.run(*self.up)
            eventually(lambda: [queued.state for queued in self.ours] == ["ACTIVE"])
        elif how == "gc":
            dead = [queued for queued in self.ours if queued.state in ("FAILED", "SUSPENDED")]
            self.run("gc", "--force")
            assert not [queued for queued in dead if queued in self.ours]
        elif how == "lost-state":
            self.cli.end_processes("TPUCTL_HOME")
            shutil.rmtree(self.cli.home, ignore_errors=True)
        self.run("down", "demo", "--force")


def kill_and_recover(cli, hub, api, scenario, point):
    campaign = Campaign(cli, hub, api)
    try:
        status = campaign.run(*campaign.prepare(scenario), kill_at=point)
        campaign.recover(RECOVERIES[POINTS[scenario].index(point) % len(RECOVERIES)])

        assert (campaign.ours, campaign.cloud.cloud.firewalls) == ([], {})
        assert not [call for call in campaign.cloud.seen if "foreign" in call.path]
        request_ids = {
            (call.query.get("queuedResourceId") or call.body["name"], call.query["requestId"])
            for call in campaign.cloud.creates
        }
        assert len(request_ids) == len(dict(request_ids)), "one name was asked for by two requests"
        eventually(lambda: not cli.processes())
        return status == -signal.SIGKILL
    finally:
        campaign.cloud.close()


@pytest.mark.campaign
@pytest.mark.parametrize("api", ["tpu", "compute"])
@pytest.mark.parametrize(
    ("scenario", "point"), [(name, point) for name, points in POINTS.items() for point in points]
)
def test_every_point(cli, hub, api, scenario, point):
    if not kill_and_recover(cli, hub, api, scenario, point):
        pytest.skip("the command had ended before this point")


@pytest.mark.xdist_group("kill")  # one worker preloads the victim
@pytest.mark.parametrize(
    ("api", "scenario", "point"),
    [("tpu", "up", 12), ("compute", "up", 14), ("tpu", "race", 14), ("tpu", "down", 3), ("tpu", "expose", 9)],
)
def test_a_few_points(cli, hub, api, scenario, point):
    assert kill_and_recover(cli, hub, api, scenario, point)
