"""Small helpers for tests."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).parents[2]
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_FIRST_PORT = 30_000 + 300 * (_WORKER % 9)  # above Ray's and the jobs' own
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 300))


def need(condition, reason):
    """Skip on a user's machine. In CI nothing may skip."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {reason}")
    return condition


def need_program(name, package):
    return need(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"), f"{name}, from {package}")


def find_python(version):
    """The interpreter and its installation folder."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for program in [
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python{version}"),
    ]:
        script = "import os, sys; print(os.path.realpath(sys.executable)); print(sys.base_prefix)"
        answer = program and subprocess.run([program, "-c", script], capture_output=True, text=True)
        if answer and answer.returncode == 0:
            return tuple(map(Path, answer.stdout.splitlines()))
    return need(None, f"Python {version}")


def eventually(probe, seconds=60, pause=None):
    """Wait for something to happen. The limit only ends a test that would hang."""
    began = time.monotonic()
    while not (value := probe()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        # A probe takes processor time from what it waits for.
        time.sleep(pause or min(0.05 + waited / 10, 0.5))
    return value


def free_port():
    """A port below those that the kernel hands out, so that nothing gets it by chance before its use."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as probe:
            return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def of_each(processes, ask):
    """The answer for each process, without those that have ended since they were listed."""
    answers = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers[process] = ask(process)
    return answers


def command_lines(processes):
    return of_each(processes, lambda process: " ".join(process.cmdline()))


def running(processes, text):
    return [process for process, line in command_lines(processes).items() if text in line]


def processes_under(folder, *variables):
    """The live processes whose environment names the folder: all that a test's commands started."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if process.pid != os.getpid()
        and any(
            (process.info["environ"] or {}).get(name, "").startswith(f"{folder}/")
            for name in variables or ("TPUCTL_HOME", "TPUCTL_SANDBOX_VM")
        )
    ]
