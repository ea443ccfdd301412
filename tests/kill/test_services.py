"""A service's command gets SIGKILL at one point after another, in the sandbox, and nothing is left."""

import functools
import shutil
import signal

import pytest

from tests.kill import victim
from tests.support.tools import eventually, need_program, running

RECIPE = {
    "tpu": {"type": "v6e-1"},
    "serve": {"model": "any/model"},
    "service": {"expose": {"allow": "127.0.0.1"}},
    "limits": {"lifetime": "1h"},
}
POINTS = {"up": range(1, 145, 3), "update": range(1, 86, 5), "down": range(1, 90, 3)}
RECOVERIES = ["down", "up", "lost-state", "gc"]


def kill_and_recover(cli, scenario, point):
    need_program("haproxy", "haproxy")
    run = functools.partial(victim.command, cli)
    up = ["up", cli.recipe(RECIPE), "--sandbox", "--no-tunnel"]
    if scenario != "up":
        run(*up)
    killed = {"up": up, "update": [*up, "--set=tpu.type=v6e-4"], "down": ["down", "--force"]}[scenario]
    status = run(*killed, kill_at=point)

    recovery = RECOVERIES[POINTS[scenario].index(point) % len(RECOVERIES)]
    if recovery == "up":
        run(*up)
        replicas = cli("status", "--json").json["replicas"]
        assert [one["accelerator"] for one in replicas if one["state"] == "ready"] == ["v6e-1"]
    elif recovery == "gc":
        run("gc", "--force", "--sandbox")
    elif recovery == "lost-state":
        for helper in running(cli.processes(), "tpuctl.cli.daemon"):
            helper.kill()
        shutil.rmtree(cli.home / "deployments", ignore_errors=True)
    run("down", "demo", "--force", "--sandbox")

    left = cli("sandbox", "status", "--json").json
    assert (left["resources"], left["firewalls"], left["addresses"]) == ([], [], [])
    eventually(lambda: not cli.processes())
    return status == -signal.SIGKILL


@pytest.fixture
def cli(new_sandbox_user, tmp_path):
    cli = new_sandbox_user(tmp_path, real_model=False)
    yield cli
    cli.end_processes()


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("scenario", "point"), [(name, point) for name, points in POINTS.items() for point in points]
)
def test_every_point(cli, scenario, point):
    if not kill_and_recover(cli, scenario, point):
        pytest.skip("the command had ended before this point")


@pytest.mark.xdist_group("kill")
def test_a_point_at_which_the_address_is_being_reserved(cli):
    assert kill_and_recover(cli, "up", 31)
