"""Putting this copy of tpuctl on a controller, with the versions of its dependencies that are here."""

import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tpuctl.agent.environment import configures_installers
from tpuctl.agent.install_controller import ARCHIVE
from tpuctl.agent.messages import ApplyRequest
from tpuctl.agent.protocol import StepSpec
from tpuctl.clock import span
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import explain
from tpuctl.deployment.hosts.logs import LogSource
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.errors import InstallError
from tpuctl.plan import host_plan
from tpuctl.plan.plan import Plan
from tpuctl.ssh import transfer
from tpuctl.ssh.agent_client import error_from
from tpuctl.version import __version__

_STEP = "install"
_PYTHON = "3.11.2"  # Debian 12's


def archive() -> bytes:
    """Return the installed package as a zip. The same files give the same bytes."""
    package = Path(__file__).parents[1]
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as zipped:
        for file in sorted(package.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                name = file.relative_to(package.parent).as_posix()
                zipped.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return data.getvalue()


def requirements() -> list[Requirement]:
    """Return what tpuctl depends on. It is on no package index itself, so its own name is never asked for."""
    return _needed_by("tpuctl", set())


def constraints() -> list[str]:
    """Return the installed version of each dependency, unless the controller's Python cannot run it."""
    pins = set()
    seen = set()
    waiting = requirements()
    for needed in waiting:
        name = canonicalize_name(needed.name)
        if (name, frozenset(needed.extras)) not in seen:
            seen.add((name, frozenset(needed.extras)))
            waiting += _needed_by(name, needed.extras)
            found = metadata.distribution(name)
            if _PYTHON in SpecifierSet(",".join(found.metadata.get_all("Requires-Python") or [])):
                pins.add(f"{name}=={found.version.partition('+')[0]}")
    return sorted(pins)


def install(deployment: Deployment, plan: Plan, vm: Vm) -> None:
    """Install HAProxy and this tpuctl, unless they are there."""
    code = archive()
    params = {
        "code": hashlib.sha256(code).hexdigest(),
        "requirements": [str(needed) for needed in requirements()],
        "constraints": constraints(),
        "haproxy": deployment.platform.haproxy(),
        "summary": f"HAProxy, and tpuctl {__version__}",
    }
    step: StepSpec = {
        "name": _STEP,
        "kind": "controller",
        "params": params,
        "hints": {},
        "uses": [],
        "after": [],
    }
    for_installers = {
        name: value for name, value in plan.secret_values.items() if configures_installers(name)
    }
    request: ApplyRequest = {
        "steps": [step],
        "only": None,
        "surroundings": host_plan.surroundings(plan.effective),
        "recipe": {},
        "secret_names": list(for_installers),
        "secret_values": for_installers,
        "worker": 0,
    }
    with deployment.step("setup", "Install") as line:
        transfer.put_bytes(vm.connect(), code, f".tpuctl/{deployment.record.id}/{ARCHIVE}")
        line.changed = bool(vm.agent.apply(request))
        for _ in deployment.clock.polls(plan.effective.limits.ready, slowest=1):
            deployment.require_wanted()
            state = vm.agent.status()["steps"][_STEP]
            if state["status"] == "done":
                line.outcome = state["result"]["summary"]
                return
            if state["status"] == "failed":
                raise explain.explained(
                    error_from(state["error"]), deployment.record, vm, LogSource("steps", _STEP)
                )
            if state["status"] != "running":  # as after a reboot
                vm.agent.apply(request)
            line.progress(state.get("detail", ""))
        raise InstallError(f"The controller was not set up after {span(plan.effective.limits.ready)}.")


def _needed_by(name: str, extras: set[str]) -> list[Requirement]:
    stated = [Requirement(line) for line in metadata.requires(name) or []]
    return [
        one
        for one in stated
        if not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in {"", *extras})
    ]
