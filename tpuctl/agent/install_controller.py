"""Setting up a service's controller: Debian's HAProxy, the copy of tpuctl that was sent, and their units."""

import os
import shlex
import sys
import zipfile
from pathlib import Path

from .controller import LOOP_UNIT, LOOP_USER, PROXY_UNIT, privileged, program, system_path
from .environment import apt_install, installer_env
from .limits import SERVICE_FOLDER
from .machine import UNPRIVILEGED, succeeds
from .protocol import Json, StepSpec, TaskResult
from .worker import Worker

ARCHIVE = "tpuctl.zip"  # in the deployment's folder
_HAPROXY = "/usr/sbin/haproxy"
_PROXY_USER = "haproxy"

_UNIT = """\
[Unit]
Description={description}
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0
ConditionPathExists={folder}/private/wanted.json

[Service]
{settings}
Restart={restart}
RestartSec=1
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=yes
PrivateTmp=yes
LimitNOFILE=65536
LogRateLimitIntervalSec=0

[Install]
WantedBy=multi-user.target
"""
# The metadata server hands the VM's token to any process, so this one may not reach its addresses.
_PROXY = """\
User={user}
WorkingDirectory={folder}/proxy
ExecStart={haproxy} -W -db -f haproxy.cfg -S unix@sockets/master,mode,660
ReadWritePaths={folder}/proxy/sockets
IPAddressDeny=link-local fd20:ce::254
KillMode=mixed"""
_LOOP = """\
User={user}
ExecStart={program} loop
ReadWritePaths={folder}"""


def units(haproxy: str) -> dict[str, str]:
    """Return the text of each unit, by its name."""
    folder = system_path(SERVICE_FOLDER)
    proxy = _PROXY.format(user=_PROXY_USER, folder=folder, haproxy=shlex.quote(haproxy))
    loop = _LOOP.format(user=LOOP_USER, folder=folder, program=shlex.quote(str(program())))
    return {
        PROXY_UNIT: _UNIT.format(
            description="tpuctl's HAProxy", settings=proxy, restart="always", folder=folder
        ),
        LOOP_UNIT: _UNIT.format(
            description="tpuctl's loop", settings=loop, restart="on-failure", folder=folder
        ),
    }


def install(worker: Worker, step: StepSpec) -> TaskResult:
    params = step["params"]
    is_own_machine = not os.environ.get(UNPRIVILEGED)
    release = program().with_name(worker.task.state()["fingerprint"])
    if is_own_machine:
        _install_packages(worker)
    _make_folders(worker, release, is_own_machine)
    with zipfile.ZipFile(worker.layout.root / ARCHIVE) as archive:
        archive.extractall(release / "code")
    python = _make_environment(worker, release, params) if is_own_machine else sys.executable
    worker.check("Compiling tpuctl", [python, "-m", "compileall", "-q", str(release / "code")])
    if is_own_machine:
        _as_root(worker, "chown", "-R", "root:root", str(release))
        _as_root(worker, "chmod", "-R", "a+rX", str(release))
    _start_using(worker, release, python, params["haproxy"] or _HAPROXY)
    return {"summary": params["summary"], "made": [str(program()), str(release)]}


def _install_packages(worker: Worker) -> None:
    worker.progress("HAProxy")
    if not (os.path.exists(_HAPROXY) and succeeds([sys.executable, "-c", "import ensurepip"])):
        apt_install(worker, "haproxy", "python3-venv")
    succeeds(privileged(["systemctl", "disable", "--now", "haproxy"]))  # the package's own unit
    if not succeeds(["id", LOOP_USER]):
        home = ["--home-dir", "/nonexistent", "--shell", "/usr/sbin/nologin"]
        _as_root(worker, "useradd", "--system", *home, "--groups", _PROXY_USER, LOOP_USER)


def _make_folders(worker: Worker, release: Path, is_own_machine: bool) -> None:
    folder = system_path(SERVICE_FOLDER)
    modes = {
        folder: "710",
        folder / "private": "700",
        folder / "proxy": "2750",
        folder / "proxy/sockets": "2770",
    }
    owner = ["-o", LOOP_USER, "-g", _PROXY_USER] if is_own_machine else []
    for path, mode in modes.items():
        _as_root(worker, "install", "-d", "-m", mode, *owner, str(path))
    _as_root(worker, "rm", "-rf", str(release))
    _as_root(worker, "install", "-d", *(["-o", str(os.getuid())] if is_own_machine else []), str(release))


def _make_environment(worker: Worker, release: Path, params: Json) -> str:
    """Install tpuctl's dependencies, at the versions that the sending machine has. Return their Python."""
    worker.progress("tpuctl's dependencies")
    python = str(release / "venv/bin/python")
    constraints = release / "constraints.txt"
    constraints.write_text("".join(f"{pin}\n" for pin in params["constraints"]))
    worker.check("Making an environment", [sys.executable, "-m", "venv", str(release / "venv")])
    pip = [
        python,
        "-m",
        "pip",
        "install",
        "--disable-pip-version-check",
        "--no-cache-dir",
        "--only-binary",
        ":all:",
    ]
    wanted = ["--constraint", str(constraints), *params["requirements"]]
    worker.check("Installing tpuctl's dependencies", [*pip, *wanted], installer_env(worker))
    return python


def _start_using(worker: Worker, release: Path, python: str, haproxy: str) -> None:
    """Point the units at this release. HAProxy is left running, so an upgrade cuts no answer."""
    argv = [python, "-P", "-m", "tpuctl.app.controller", str(system_path(SERVICE_FOLDER))]
    path = f'PYTHONPATH={shlex.quote(str(release / "code"))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    _put(worker, program(), f'#!/bin/sh\n{path} exec {shlex.join(argv)} "$@"\n', "755")
    for name, text in units(haproxy).items():
        _put(worker, system_path(f"etc/systemd/system/{name}.service"), text, "644")
    _as_root(worker, "systemctl", "daemon-reload")
    _as_root(worker, "systemctl", "enable", PROXY_UNIT, LOOP_UNIT)
    _as_root(worker, "systemctl", "try-restart", LOOP_UNIT)
    for other in release.parent.iterdir():
        if other.is_dir() and other != release:
            _as_root(worker, "rm", "-rf", str(other))


def _put(worker: Worker, target: Path, text: str, mode: str) -> None:
    draft = worker.task.folder / target.name
    draft.write_text(text)
    _as_root(worker, "mkdir", "-p", str(target.parent))
    _as_root(worker, "install", "-m", mode, str(draft), f"{target}.new")
    _as_root(worker, "mv", f"{target}.new", str(target))


def _as_root(worker: Worker, *argv: str) -> None:
    worker.check(f"`{argv[0]}`", privileged(list(argv)))
