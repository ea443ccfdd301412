"""The tunnel against OpenSSH's `ssh -L`, with its default settings, through one sshd."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import load
from benchmarks.measuring import Figure, in_turns, new_user, start_server, timed
from tests.support.hub import FakeHub
from tests.support.project import Project
from tests.support.tools import free_port
from tpuctl.agent.machine import allow_many_files

_STREAMS = 1000
_BULK_BYTES = 1 << 29
_PAUSES = {"37 ms a token": 0.037, "no pause": 0}  # the first is Google's published figure for this load


def figures() -> Iterator[Figure]:
    allow_many_files()
    with new_user() as cli, contextlib.closing(FakeHub()) as hub, contextlib.ExitStack() as stack:
        project = stack.enter_context(contextlib.closing(Project(cli, hub, rekey_limit="default")))
        cli("up", project.recipe(), "--no-tunnel")
        cli("stop")
        start_server(stack, project.port, sys.executable, "-m", "benchmarks.load", "serve", project.port)
        sshd = project.node.ssh_ports[0]
        ours, theirs = _tunnels(stack, project, sshd)
        yield from _streams(project, ours, theirs)
        same_cipher = _openssh(stack, project, sshd, "-caes128-gcm@openssh.com")
        for direction in ("down", "up"):
            mine, usual, alike = in_turns(
                9, *(_transfer(port, direction, _BULK_BYTES) for port in (ours, theirs, same_cipher))
            )
            speeds = " against ".join(f"{_BULK_BYTES / one / 1e6:.0f} MB/s" for one in (mine, usual))
            yield Figure(f"Bulk, {direction}", usual / mine, "x", at_least=0.9, detail=speeds)
            yield Figure(f"Bulk, {direction}, against ssh -L with our cipher", alike / mine, "x")
        slow = free_port()
        start_server(stack, slow, sys.executable, "-m", "benchmarks.load", "delay", slow, sshd)
        seconds = in_turns(15, *(_transfer(port, "ping", 0) for port in _tunnels(stack, project, slow)))
        detail = f"{seconds[0] * 1000:.0f} ms against {seconds[1] * 1000:.0f} ms"
        yield Figure(
            "First byte, 50 ms round trip", seconds[0] / seconds[1], "x", at_most=1.05, detail=detail
        )


def _streams(project: Project, ours: int, theirs: int) -> Iterator[Figure]:
    failed = dict.fromkeys((ours, theirs), 0)

    def run(port: int, pause: float) -> float:
        return timed(lambda: failed.update({port: failed[port] + load.streams(port, _STREAMS, pause)}))

    for name, pause in _PAUSES.items():
        seconds = in_turns(5, *(functools.partial(run, port, pause) for port in (ours, theirs)))
        detail = f"{seconds[0]:.2f} s against {seconds[1]:.2f} s"
        yield Figure(f"1,000 streams, {name}", seconds[0] / seconds[1], "x", at_most=1.1, detail=detail)
    yield Figure(
        "Streams that failed or lost a byte", failed[ours], "", at_most=0, detail=f"OpenSSH: {failed[theirs]}"
    )
    peaks = [_peak_megabytes(process.pid) for process in project.cli.processes()]
    yield Figure("The tunnel's peak resident memory", sum(peaks), " MB", at_most=150)


def _tunnels(stack: contextlib.ExitStack, project: Project, ssh_port: int) -> tuple[int, int]:
    """Ours starts with a soft limit of 256 open files, as on macOS."""
    cli, ours = project.cli, free_port()
    (path,) = cli.home.glob("deployments/*/record.json")
    record = json.loads(path.read_bytes())
    record["hosts"][0]["port"] = ssh_port
    path.write_text(json.dumps(record))
    program, cli.program = cli.program, ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *cli.program]
    cli("tunnel", "--local-port", ours)
    cli.program = program
    return ours, _openssh(stack, project, ssh_port)


def _openssh(stack: contextlib.ExitStack, project: Project, ssh_port: int, *more: str) -> int:
    cli, theirs = project.cli, free_port()
    options = [
        "-oStrictHostKeyChecking=accept-new",
        f"-oUserKnownHostsFile={cli.folder}/hosts",
        "-oLogLevel=error",
    ]
    login = ["-F", "none", "-i", next(cli.home.rglob("id_ed25519")), "-p", ssh_port, *options, *more]
    start_server(
        stack,
        theirs,
        "ssh",
        *login,
        "-NL",
        f"127.0.0.1:{theirs}:127.0.0.1:{project.port}",
        "tpuctl@127.0.0.1",
    )
    return theirs


def _transfer(port: int, kind: str, size: int) -> functools.partial[float]:
    return functools.partial(timed, functools.partial(load.transfer, port, kind, size))


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
