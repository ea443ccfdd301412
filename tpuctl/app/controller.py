"""tpuctl on a service's controller: `FOLDER loop`, or `FOLDER ask` with a request on stdin.

Its name and its arguments must stay, since the units and scripts on running controllers have them.
"""

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from filelock import FileLock

from tpuctl import masking
from tpuctl.agent import google_cloud
from tpuctl.agent.protocol import MARKER, Json
from tpuctl.clock import Clock, rfc3339
from tpuctl.cloud import gcloud_config
from tpuctl.cloud.provider import Provider, Target
from tpuctl.errors import CloudUnavailableError, as_error
from tpuctl.events import Emit, Event, ignore
from tpuctl.service.home import Home

if TYPE_CHECKING:
    from tpuctl.deployment.core.context import Context


class _NoProcess:
    """Stands for a helper process. The loop does their work itself."""

    def poll(self) -> int:
        return 0


def run_loop(home: Home) -> None:
    from tpuctl.cloud.google_cloud import load_lazy_modules
    from tpuctl.service import metrics
    from tpuctl.service.errands import Errands
    from tpuctl.service.loop import Loop
    from tpuctl.service.proxy_config import METRICS_SOCKET
    from tpuctl.service.replicas import Replicas
    from tpuctl.ssh import agent_client

    agent_client.preload()
    load_lazy_modules()
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # many threads share its pool

    def emit(event: Event) -> None:
        loop.note(event)
        if event.status not in ("running", "unchanged"):
            member = loop.ledger.members.get(event.deployment or "")
            words = [f"{member.name}:" if member else None, event.title, event.status, event.text]
            with contextlib.suppress(OSError):
                print(rfc3339(context.clock.now()), masking.masked(" ".join(filter(None, words))), flush=True)

    with FileLock(home.loop_lock):
        context = _context(home, emit)
        replicas = Replicas(context, _target(home), home)
        loop = Loop(context, home, replicas, Errands(context.clock), google_cloud.attributes)
        metrics.serve(home.proxy.folder / METRICS_SOCKET, metrics.Metrics(home, loop, replicas).page)
        loop.run()


def answer(home: Home) -> None:
    """Answer one request. `logs` goes on with lines after its reply, and `put_files` reads an archive."""
    from tpuctl.service.control import Control

    lines: Iterable[str] = ()
    try:
        request = json.loads(sys.stdin.buffer.readline())
        verb, details = request["verb"], request["details"]
        if verb in ("logs", "saved_logs"):
            from tpuctl.service import replica_logs

            reply: Json = {"logs": replica_logs.saved(home)} if verb == "saved_logs" else {}
            lines = replica_logs.read(_context(home, ignore), home, **details) if verb == "logs" else lines
        else:
            reply = Control(home, Clock(), sys.stdin.buffer).answer(verb, details)
    except Exception as error:
        reply = {"problem": as_error(error).to_json()}
    with contextlib.suppress(BrokenPipeError):
        print(MARKER.decode() + json.dumps(reply), flush=True)
        for line in lines:
            print(line, flush=True)


def _target(home: Home) -> Target:
    wanted = home.wanted()
    return Target(wanted.project, gcloud_config.GOOGLE_TPU_ENDPOINT, wanted.sandbox)


def _context(home: Home, emit: Emit) -> "Context":
    """Join the replicas' deployments to the cloud that this VM is in, as its service account."""
    from tpuctl.app.wiring import platform_of
    from tpuctl.cloud.credentials import with_fetched_token
    from tpuctl.cloud.google_cloud import GoogleCloud
    from tpuctl.deployment.core.context import Context
    from tpuctl.state.store import Store

    clock = Clock()

    @functools.cache
    def provider(target: Target) -> Provider:
        login = with_fetched_token(
            lambda: _from_metadata(google_cloud.token), _from_metadata(google_cloud.account)
        )
        return GoogleCloud(
            target.project, gcloud_config.tpu_endpoint(), login, clock, serves_all=target.sandbox
        )

    def spawn(
        args: Sequence[str], log: Path, descriptors: Sequence[int], hidden: Sequence[str]
    ) -> _NoProcess:
        return _NoProcess()

    store = Store(home.private.absolute(), lambda error: emit(Event("warning", error.message)))
    return Context(store, clock, emit, provider, spawn, platform=platform_of)


def _from_metadata(read: Callable[[], str | None]) -> str:
    try:
        return cast(str, read())
    except google_cloud.Unreadable as error:
        raise CloudUnavailableError(f"The controller's metadata cannot be read: {error}.") from None


def main(folder: str, role: str) -> None:
    os.chdir(folder)  # so that the sockets' paths are short
    (run_loop if role == "loop" else answer)(Home(Path(), Clock()))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # without waiting for threads that follow logs
