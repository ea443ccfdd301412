"""The sandbox's `systemctl` and `journalctl`: enough of them to run a controller's units as the user."""

import configparser
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from tpuctl.agent.controller import system_path
from tpuctl.agent.layout import is_locked, locked

_ENABLED = "etc/systemd/enabled"


def _file(unit: str, kind: str) -> Path:
    folder = system_path("run")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{unit}.{kind}"


def _settings(unit: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(system_path(f"etc/systemd/system/{unit}.service"))
    return {**parser["Unit"], **parser["Service"]}


def _start(unit: str) -> None:
    with locked(_file(unit, "starting")):
        if is_locked(_file(unit, "lock")) or not os.path.exists(_settings(unit)["conditionpathexists"]):
            return
        with locked(_file(unit, "lock")) as lock, _file(unit, "log").open("ab") as log:
            environment = {name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"}
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "tpuctl.sandbox.systemd", "supervise", unit],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
            _file(unit, "pid").write_text(str(supervisor.pid))


def _stop(unit: str) -> bool:
    was_running = is_locked(_file(unit, "lock"))
    while is_locked(_file(unit, "lock")):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(_file(unit, "pid").read_text()), signal.SIGKILL)
        time.sleep(0.02)
    return was_running


def _supervise(unit: str) -> None:
    settings = _settings(unit)
    while True:
        status = subprocess.call(
            shlex.split(settings["execstart"]), cwd=settings.get("workingdirectory", "/")
        )
        if not status and settings["restart"] != "always":
            return
        time.sleep(float(settings["restartsec"]))


def _systemctl(verb: str, *words: str) -> None:
    enabled = system_path(_ENABLED)
    enabled.mkdir(parents=True, exist_ok=True)
    for unit in (word for word in words if not word.startswith("-")):
        if verb == "enable":
            (enabled / unit).touch()
        if verb == "disable":
            (enabled / unit).unlink(missing_ok=True)
        was_running = verb in ("disable", "stop", "try-restart") and _stop(unit)
        if verb == "start" or (verb == "try-restart" and was_running):
            _start(unit)


def _journalctl(*words: str) -> None:
    options = dict(word.removeprefix("--").partition("=")[::2] for word in words)
    log = _file(options["unit"], "log")
    log.touch()
    lines = "+1" if options["lines"] == "all" else options["lines"]
    os.execvp("tail", ["tail", "-n", lines, *(["-f"] if "follow" in options else []), str(log)])


def main(program: str, *words: str) -> None:
    if program == "boot":
        _systemctl("start", *(path.name for path in system_path(_ENABLED).glob("*")))
    elif program == "supervise":
        _supervise(*words)
    else:
        (_systemctl if program == "systemctl" else _journalctl)(*words)


def has_units(root: Path) -> bool:
    return any((root / _ENABLED).glob("*"))


if __name__ == "__main__":
    main(*sys.argv[1:])
