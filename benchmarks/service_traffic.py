"""A service's HAProxy, as a controller runs it, against a replica asked directly and against vllm-router."""

import contextlib
import http.client
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import requests

from benchmarks.measuring import Figure, in_turns, start_server
from benchmarks.streams import KEY, SteadyLoad, failed_streams, first_token, headers
from tests.support import replica_server
from tests.support.haproxy import RunningProxy
from tests.support.tools import eventually, free_port
from tpuctl.agent.machine import allow_many_files
from tpuctl.service.proxy_config import REPLICA_CA

_ROUTER = "vllm-router==0.1.17"


def figures() -> Iterator[Figure]:
    allow_many_files()
    yield _first_token()
    yield from _streams()
    yield _losing_a_replica("killed", signal.SIGKILL)
    yield _losing_a_replica("frozen", signal.SIGSTOP)


def megabytes_under_streams() -> float:
    """Return the peak memory of HAProxy's processes with 1,000 streams."""
    with _serving("a", "b") as front:
        assert not failed_streams(front.url, _trusting(front))
        return sum(map(peak_megabytes, _family(front.process.pid)))


def peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 10**6


@contextlib.contextmanager
def _serving(*replicas: str) -> Iterator[RunningProxy]:
    with contextlib.closing(RunningProxy()) as front:
        front.add(*replicas)
        eventually(lambda: front.proxy.traffic().healthy == set(replicas))
        yield front


def _trusting(front: RunningProxy) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=front.trusted)


def _first_token() -> Figure:
    with _serving("a") as front:
        tls = ssl.create_default_context(cafile=front.proxy.folder / REPLICA_CA)
        tls.check_hostname = False
        replica = http.client.HTTPSConnection("127.0.0.1", front.replicas["a"][1], context=tls)
        service = http.client.HTTPSConnection("127.0.0.1", front.port, context=_trusting(front))
        key = front.home.wanted().replica_key
        direct, through = in_turns(500, lambda: first_token(replica, key), lambda: first_token(service))
    detail = f"{through * 1000:.2f} ms against {direct * 1000:.2f} ms"
    return Figure(
        "Service, added to the first token", (through - direct) * 1000, " ms", at_most=2, detail=detail
    )


def _streams() -> Iterator[Figure]:
    failed: dict[str, int] = {}

    def cpu_of(pid: int, url: str) -> Callable[[], float]:
        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in _family(pid))

        def measure() -> float:
            before = used()
            failed[url] = failed.get(url, 0) + failed_streams(url, _trusting(front))
            return used() - before

        return measure

    with _serving("a", "b") as front, _router() as (router, url):
        ours, theirs = in_turns(3, cpu_of(front.process.pid, front.url), cpu_of(router, url))
    assert not failed[url], "vllm-router has failed streams, so it has not done the same work"
    yield Figure("Service, streams that failed or lost a byte", failed[front.url], "", at_most=0)
    detail = f"{ours:.2f} s with TLS on both sides, against {theirs:.2f} s with none"
    yield Figure(
        "Service, CPU for 1,000 streams, against vllm-router", ours / theirs, "x", at_most=1, detail=detail
    )


@contextlib.contextmanager
def _router() -> Iterator[tuple[int, str]]:
    """Yield the process id and the URL of vllm-router, in front of two replicas."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([f"{folder}/bin/pip", "install", "-qq", _ROUTER], check=True)
        replicas = [free_port(), free_port()]
        for replica in replicas:
            start_server(stack, replica, sys.executable, "-P", replica_server.__file__, replica, "-", "-")
        port = free_port()
        flags = ["--host=127.0.0.1", f"--port={port}", "--log-level=error", "--prometheus-host=127.0.0.1"]
        flags += [f"--prometheus-port={free_port()}", "--worker-urls"]
        workers = [f"http://127.0.0.1:{replica}" for replica in replicas]
        pid = start_server(stack, port, f"{folder}/bin/vllm-router", *flags, *workers)
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: requests.get(f"{url}/health", headers=headers(KEY)).ok)
        yield pid, url


def _losing_a_replica(how: str, number: int) -> Figure:
    with _serving("a", "b", "c") as front:
        ending = replica_server.chunk(19)
        load = SteadyLoad(front.url, _trusting(front), KEY, ending, delay=0.5, max_tokens=20, pause=0.025)
        with load.running(clients=120):
            time.sleep(3)
            front.signal("a", number)
            eventually(lambda: "a" not in front.proxy.traffic().healthy)
            time.sleep(3)
    work = f"Service, a replica {how}: failed before a byte"
    return Figure(work, load.outcomes["failed"], "", at_most=0, detail=str(load))


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]
