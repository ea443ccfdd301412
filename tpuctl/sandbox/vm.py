"""A sandbox VM: a folder, and the processes that were started in it."""

import contextlib
import hashlib
import os
import shlex
import shutil
import site
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tpuctl.agent.limits import HOME_VARIABLE, ROOT_VARIABLE
from tpuctl.agent.machine import UNPRIVILEGED
from tpuctl.sandbox import systemd

_MARK = "TPUCTL_SANDBOX_VM"  # inherited by all that the VM starts, however it detaches
_PASSED_ON = (
    "PIP_INDEX_URL", "PIP_CERT", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_NATIVE_TLS",
    "LANG", "LC_ALL", "PYTHONPATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE",
    "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
)  # fmt: skip
# JAX, libtpu, tpu-inference, google-auth and gcloud would otherwise ask the real metadata address.
OFF_GOOGLE_CLOUD = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_NAME": "none",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
}


class VmFolder:
    def __init__(self, folder: Path, shared: Path, cloud: Mapping[str, str]) -> None:
        self.folder = folder
        self.home = folder / "home"
        self._shared = shared
        # Ray's sockets need a short path.
        self._short_tmp = Path("/tmp", f"tpuctl-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}")
        self._cloud = cloud

    def prepare(self) -> None:
        for part in (self.folder / "bin", self.folder / "tmp", self.home / ".tpuctl"):
            part.mkdir(parents=True, exist_ok=True)
        for name in ("models", "tools"):  # shared, so that each is downloaded once
            (self._shared / name).mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (self.home / ".tpuctl" / name).symlink_to(self._shared / name)
        python = shlex.quote(sys.executable)
        programs = {
            "python3": f'exec {python} "$@"',
            "vllm": f'[ "$1" = bench ] && exec {python} -P -m tpuctl.sandbox.bench_command "$@"\n'
            f'exec {python} -P -m tpuctl.sandbox.model_server "$@"',
            "tpu-server": f'exec {python} -P -m tpuctl.sandbox.tpu_server "$@"',
            "ray": f'ln -sfn "$TMPDIR" "$RAY_TMPDIR"\nexec {python} -P -m tpuctl.sandbox.ray_command "$@"',
            "systemctl": f'exec {python} -P -m tpuctl.sandbox.systemd systemctl "$@"',
            "journalctl": f'exec {python} -P -m tpuctl.sandbox.systemd journalctl "$@"',
            "sudo": 'echo "sudo: the sandbox is your own machine, and has no sudo" >&2; exit 1',
        }
        for name, script in programs.items():
            (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (self.folder / "bin" / name).chmod(0o755)

    def environment(self, user: str) -> dict[str, str]:
        return {
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
            **OFF_GOOGLE_CLOUD,
            **self._cloud,
            HOME_VARIABLE: str(self.folder / "watchdog"),
            ROOT_VARIABLE: str(self.folder / "root"),
            _MARK: str(self.folder),
            UNPRIVILEGED: "1",
            "HOME": str(self.home),
            "USER": user,
            "TMPDIR": str(self.folder / "tmp"),
            "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin",
            "PYTHONUSERBASE": site.getuserbase(),
            "UV_CACHE_DIR": str(self._shared / "tools" / "uv-cache"),
            "RAY_TMPDIR": str(self._short_tmp),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps loopback for every interface
            "RAY_memory_monitor_refresh_ms": "0",
            "PS1": "[sandbox] $ ",
        }

    def run_startup_script(self, script: str) -> None:
        (self.folder / "startup.sh").write_text(script)
        with (self.folder / "startup.log").open("ab") as log:
            subprocess.Popen(
                ["sh", "startup.sh"], cwd=self.folder, env=self.environment("root"), stdout=log, stderr=log
            )

    def start_units(self) -> None:
        if systemd.has_units(self.folder / "root"):
            subprocess.Popen(
                [sys.executable, "-P", "-m", systemd.__name__, "boot"], env=self.environment("root")
            )

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._short_tmp.unlink()


def freeze(vms: Sequence[VmFolder]) -> None:
    """Stop the VMs' processes without ending them, so that their connections stay open and silent."""
    for process in _marked(vms):
        with contextlib.suppress(psutil.Error):
            process.suspend()


def _marked(vms: Sequence[VmFolder]) -> list[psutil.Process]:
    folders = {str(vm.folder) for vm in vms}
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(_MARK) in folders]


def end_processes(vms: Sequence[VmFolder]) -> None:
    """Kill the VMs' processes, found by a mark in their environment.

    Children of Ray's processes go too: its workers set their title, and so lose their environment.
    """
    for _ in range(100):  # one may start another while it is being ended
        if not (marked := _marked(vms)):
            return
        for process in [p for p in marked if p.info["environ"].get("RAY_ADDRESS")]:
            with contextlib.suppress(psutil.Error):
                marked += process.children()
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
