"""A fresh Python environment, made by uv. The TPU images have Python 3.10 and vllm-tpu needs 3.12."""

import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import prefetched
from .layout import locked, write_private
from .machine import as_root, succeeds, sync_disks
from .package_names import package_name
from .prefetch import UV_SETTINGS, uv_places, uv_program
from .protocol import AgentError, Json, TaskResult
from .runtime import LIBRARIES, Runtime
from .tasks import Task
from .worker import Worker, require_success

UV = "uv==0.13.15"
LIST_OPTIONS = {"constraints": "--constraint", "exclude": "--excludes", "overrides": "--overrides"}
_FOR_INSTALLERS = ("UV_", "PIP_", "GIT_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_NETWORK_TROUBLE = ("Failed to fetch", "Failed to download", "error sending request", "timed out")
_TRIES = 3
_CHOOSES_AN_INDEX = re.compile(r"UV_(TORCH_BACKEND|(DEFAULT_|EXTRA_|NO_)?INDEX|OFFLINE)")
_COUNT = re.compile(r"Found (\d+) incompatibilit")
_UNMET = re.compile(r"The package `[^`]+` requires `([^`]+)`, but ")
_TORCH_WORKS = (
    "import importlib.util as u; [__import__(m) for m in ('torch', 'torchvision') if u.find_spec(m)]"
)


def configures_installers(variable: str) -> bool:
    return variable.upper().startswith(_FOR_INSTALLERS)


def installer_env(worker: Worker) -> dict[str, str]:
    """Return the part of the recipe's env and secrets that configures installers."""
    chosen = {key: value for key, value in worker.env.items() if configures_installers(key)}
    return {**UV_SETTINGS, "GIT_TERMINAL_PROMPT": "0", **chosen}


def resolver_args(worker: Worker, params: Json) -> list[str]:
    """Return the installer's options for the recipe's links and pins. Only uv takes the last two lists."""
    args = [word for link in params["find_links"] for word in ("--find-links", link)]
    for field, option in LIST_OPTIONS.items():
        if lines := params.get(field):
            path = worker.task.folder / f"{field}.txt"
            path.write_text("".join(f"{line}\n" for line in lines))
            args += [option, str(path)]
    return args


def keep_frozen(worker: Worker, lines: list[str]) -> None:
    redacted = map(worker.redact, lines)  # a URL may hold a password
    worker.layout.frozen.write_text("".join(f"{line}\n" for line in redacted))


def tool(worker: Worker, requirement: str) -> Path:
    """Install one package for the VM's own Python, once for all deployments, and return its folder."""
    target = worker.layout.root.parent / "tools" / requirement.replace("==", "-")
    target.parent.mkdir(exist_ok=True)
    with locked(target.with_name(f"{target.name}.lock")):
        if not (target / "complete").exists():
            name = requirement.partition("==")[0]
            worker.progress(name)
            if not succeeds([sys.executable, "-m", "pip", "--version"]):
                apt_install(worker, "python3-pip")
            pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--upgrade"]
            pip += ["--only-binary", ":all:", "--target", str(target), requirement]
            status = worker.run(pip, installer_env(worker))
            require_success(f"Installing {name}", status, "Check that the VM can reach the package index.")
            sync_disks()
            (target / "complete").touch()
    return target


def _find_uv(worker: Worker, fetched: Path | None) -> Path:
    if fetched and uv_program(fetched, UV).exists():
        return uv_program(fetched, UV)
    return tool(worker, UV) / "bin" / "uv"


def apt_install(worker: Worker, *packages: str) -> None:
    package = " and ".join(packages)
    # In a file: sudo drops variables, and a proxy's address may hold a password.
    settings = worker.task.folder / "apt.conf"
    write_private(settings, apt_settings(os.environ))
    variables = ["DEBIAN_FRONTEND=noninteractive", f"no_proxy={os.environ.get('no_proxy', '')}"]
    apt = as_root(["env", *variables, "apt-get", "--config-file", str(settings)])
    if not apt:
        raise AgentError(f"The VM has no {package}, and there is no sudo to install it with.")
    for _ in range(30):  # `update` does not wait for the lock that unattended-upgrades holds at boot
        if worker.run([*apt, "update"], installer_env(worker)) == 0:
            break
        time.sleep(10)
    worker.check(f"Installing {package}", [*apt, "install", "-y", *packages], installer_env(worker))


def apt_settings(env: Mapping[str, str]) -> str:
    """Return apt's configuration.

    Ubuntu's archives are HTTP, and use the HTTPS proxy if there is no other.
    """
    secure = env.get("https_proxy")
    settings = {
        "DPkg::Lock::Timeout": "900",
        "Acquire::http::Proxy": env.get("http_proxy") or secure,
        "Acquire::https::Proxy": secure,
    }
    return "".join(f'{name} "{value}";\n' for name, value in settings.items() if value)


def are_all_meant(report: Sequence[str], meant: Sequence[str]) -> bool:
    """Whether all that `uv pip check` has found are unmet requirements of the packages in `meant`."""
    counts = [int(found[1]) for line in report if (found := _COUNT.match(line))]
    unmet = [package_name(found[1]) for line in report if (found := _UNMET.match(line))]
    return counts == [len(unmet)] and set(unmet) <= set(map(package_name, meant))


class Environment:
    def __init__(self, worker: Worker, params: Json, folder: Path | None = None) -> None:
        self._worker = worker
        self._params = params
        fetched = prefetched.own_folder()
        self._env = {**(uv_places(fetched) if fetched else {}), **installer_env(worker)}
        self._uv = str(_find_uv(worker, fetched))
        # A folder for each install, so that a server keeps running until its successor is complete.
        self.folder = folder or worker.layout.root / "envs" / worker.task.state()["fingerprint"]
        self._venv = self.folder / "venv"
        self._interpreter = self._venv / "bin" / "python"
        self._python = ["--python", str(self._interpreter)]

    def create(self) -> None:
        if self._worker.task.group == "steps":
            self._remove_unused()
        version = self._params["python"]
        self._worker.progress(f"Python {version}")
        self._run(
            f"Getting Python {version}", ["venv", "--clear", "--seed", "--python", version, str(self._venv)]
        )

    def install(self, what: str, requirements: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._worker.progress(what)
        self._run(f"Installing {what}", self._install_args(requirements), env)

    def install_without_cuda(self, what: str, requirements: Sequence[str]) -> None:
        """Install with PyTorch's CPU builds if they work, as upstream's image does. That spares 3 GB."""
        own_index = any(_CHOOSES_AN_INDEX.match(name) for name in {**os.environ, **self._env})
        if not (own_index or any("torch" in requirement.lower() for requirement in requirements)):
            self._worker.progress(what)
            cpu = [self._uv, *self._install_args(requirements), "--torch-backend", "cpu"]
            works = [str(self._interpreter), "-c", _TORCH_WORKS]
            is_installed = self._worker.run(cpu, {**self._env, "UV_HTTP_RETRIES": "1"}) == 0
            if is_installed and self._worker.run(works) == 0:
                return
            self.create()
        self.install(what, requirements)

    def _install_args(self, requirements: Sequence[str]) -> list[str]:
        options = [*self._python, "--compile-bytecode", *resolver_args(self._worker, self._params)]
        return ["pip", "install", *options, *requirements]

    def pin(self, pins: Sequence[str]) -> None:
        """Move the packages that are installed to these versions."""
        frozen = self._freeze()
        if wanted := [pin for pin in pins if package_name(pin) in map(package_name, frozen)]:
            self.install("install.constraints", ["--no-deps", *wanted])

    def is_consistent(self) -> bool:
        """Whether every requirement is met, but for those that the recipe leaves out or overrides."""
        self._worker.progress("checking dependencies")
        lines: list[str] = []
        check = [self._uv, "pip", "check", "--color", "never", *self._python]
        status = self._worker.run(check, self._env, on_line=lines.append)
        meant = [*self._params.get("exclude", []), *self._params.get("overrides", [])]
        return status == 0 or are_all_meant(lines, meant)

    def link_libpython(self) -> None:
        """Link libpython where the loader looks, since torch_xla needs it and uv keeps it elsewhere."""
        if any(self._venv.glob("lib/*/site-packages/torch_xla")):
            (self._venv / LIBRARIES).mkdir(exist_ok=True)
            for library in self._interpreter.resolve().parents[1].glob("lib/libpython3.*.so.1.0"):
                (self._venv / LIBRARIES / library.name).unlink(missing_ok=True)
                (self._venv / LIBRARIES / library.name).symlink_to(library)

    def finish(self, summary: str) -> TaskResult:
        frozen = self._freeze()
        keep_frozen(self._worker, frozen)
        self.link_libpython()
        return {
            "runtime": Runtime(self._worker, venv=str(self._venv)).to_json(),
            "made": [str(self._interpreter)],
            "summary": f"{summary}, {len(frozen)} packages",
        }

    def _freeze(self) -> list[str]:
        freeze = [self._uv, "pip", "freeze", "--quiet", *self._python]
        return self._worker.check("Listing packages", freeze, self._env)

    def _run(self, what: str, args: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        for tries_left in reversed(range(_TRIES)):
            lines: list[str] = []
            status = self._worker.run([self._uv, *args], {**self._env, **(env or {})}, on_line=lines.append)
            is_temporary = any(sign in line for line in lines[-20:] for sign in _NETWORK_TROUBLE)
            if not (status and is_temporary and tries_left):
                break
            time.sleep(5)
        require_success(what, status)

    def _remove_unused(self) -> None:
        servers = Task.all(self._worker.layout, "servers")
        in_use = {server.state().get("result", {}).get("venv") for server in servers if server.alive()}
        if any(job.alive() for job in Task.all(self._worker.layout, "jobs")):  # it may run in any
            return
        for folder in self.folder.parent.glob("*"):
            if str(folder / "venv") not in in_use:
                shutil.rmtree(folder, ignore_errors=True)
