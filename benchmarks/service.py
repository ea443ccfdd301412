"""A whole service in the sandbox: changes under load, and what 32 replicas ask of a controller."""

import contextlib
import ssl
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import requests

from benchmarks.measuring import Figure, new_user
from benchmarks.service_traffic import megabytes_under_streams, peak_megabytes
from benchmarks.streams import SteadyLoad
from tests.support import batch_server
from tests.support.cli import Cli
from tests.support.cloud import FakeClock, WatchedCloud
from tests.support.controllers import Controllers
from tests.support.in_process import World
from tests.support.tools import running
from tpuctl.recipe.service import MOST_REPLICAS

_VM_MEGABYTES = 4096 * 2**20 / 10**6  # of an e2-medium
_SYSTEM_MEGABYTES = 500  # assumed for Debian, Google's agents, the watchdog and a command over SSH
_FEW = 4


def changes() -> Iterator[Figure]:
    with _service(3) as (cli, up):
        tls = ssl.create_default_context(cafile=up["certificate"])
        url = up["exposed_url"].removesuffix("/v1")
        for change, command in (
            ("a rolling update", ["up", "demo", "--set=tpu.type=v6e-4"]),
            ("a scale-down", ["scale", "1"]),
        ):
            load = SteadyLoad(url, tls, up["api_key"], b"[DONE]\n\n", max_tokens=200)
            with load.running(clients=100):
                time.sleep(3)
                cli(*command)
            lost = load.outcomes["cut"] + load.outcomes["failed"]
            yield Figure(
                f"Service, requests failed or cut in {change}", lost, "", at_most=0, detail=str(load)
            )


def growth() -> Iterator[Figure]:
    few, many = (_loop_megabytes(count) for count in (_FEW, MOST_REPLICAS))
    linear = MOST_REPLICAS / _FEW
    detail = f"{many:.0f} MB against {few:.0f} MB"
    yield Figure(
        "Service, the loop's memory, 32 replicas against 4", many / few, "x", at_most=linear, detail=detail
    )
    haproxy = megabytes_under_streams()
    share = (many + haproxy + _SYSTEM_MEGABYTES) / _VM_MEGABYTES
    detail = f"HAProxy has {haproxy:.0f} MB at 1,000 streams; {_SYSTEM_MEGABYTES} MB is assumed for the rest"
    yield Figure(
        "Service, the controller's memory, of an e2-medium's", share, "x", at_most=0.5, detail=detail
    )
    calls = zip(_api_calls(_FEW), _api_calls(MOST_REPLICAS), strict=True)
    for when, (few, many) in zip(("to start", "in an hour"), calls, strict=True):
        work = f"Service, API calls {when}, 32 replicas against 4"
        yield Figure(work, many / few, "x", at_most=linear, detail=f"{many} against {few}")


@contextlib.contextmanager
def _service(replicas: int) -> Iterator[tuple[Cli, dict[str, Any]]]:
    launcher = [sys.executable, "-P", batch_server.__file__, "256", "0.025"]
    recipe = {
        "tpu": {"type": "v6e-1"},
        "serve": {"model": "any/model", "name": "m", "launcher": launcher},
        "service": {"replicas": replicas, "expose": {"allow": "127.0.0.1"}},
    }
    with new_user() as cli:
        try:
            yield cli, cli("up", cli.recipe(recipe), "--sandbox", "--run-setup", "--json").json
        finally:
            cli("down", "--force")


def _loop_megabytes(replicas: int) -> float:
    """Return the loop's peak, after it has started all replicas at once and has been scraped."""
    with _service(replicas) as (cli, up):
        assert [one["state"] for one in up["replicas"]] == ["ready"] * replicas
        requests.get(up["url"].replace("/v1", "/metrics")).raise_for_status()
        (loop,) = running(cli.processes(), "tpuctl.app.controller")
        return peak_megabytes(loop)


def _api_calls(replicas: int) -> tuple[int, int]:
    """Return the loop's calls to Google until all replicas serve, and in the hour after."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        google = stack.enter_context(contextlib.closing(WatchedCloud(clock=FakeClock(), pace=10)))
        world = World(google, folder, patch)
        controllers = Controllers(world, patch)
        # In process they start one after another, which takes longer than the usual lease.
        world.up(f"service.replicas={replicas}", "service.lease=2h")
        to_start = len(controllers.loop_calls)
        world.up(f"service.replicas={replicas}")
        controllers.run(7200, step=60)
        before = len(controllers.loop_calls)
        controllers.run(3600, step=60)
        assert len(google.creates) == replicas + 1
        return to_start, len(controllers.loop_calls) - before
