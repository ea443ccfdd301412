"""A sandbox VM: a folder, and the processes that were started in it."""

import contextlib
import os
import shlex
import shutil
import site
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from tpuctl.agent.limits import HOME_VARIABLE
from tpuctl.agent.machine import UNPRIVILEGED

_MARK = "TPUCTL_SANDBOX_VM"  # inherited by all that the VM starts, however it detaches
_PASSED_ON = (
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
    def __init__(self, folder: Path, models: Path, cloud: Mapping[str, str]) -> None:
        self.folder = folder
        self.home = folder / "home"
        self._models = models
        self._cloud = cloud

    def prepare(self) -> None:
        for part in (self.folder / "bin", self.folder / "tmp", self.home / ".tpuctl", self._models):
            part.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # shared, so that the model is downloaded once
            (self.home / ".tpuctl" / "models").symlink_to(self._models)
        python = shlex.quote(sys.executable)
        programs = {
            "python3": f'exec {python} "$@"',
            "vllm": f'[ "$1" = bench ] && exec {python} -P -m tpuctl.sandbox.bench_command "$@"\n'
            f'exec {python} -P -m tpuctl.sandbox.model_server "$@"',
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
            _MARK: str(self.folder),
            UNPRIVILEGED: "1",
            "HOME": str(self.home),
            "USER": user,
            "TMPDIR": str(self.folder / "tmp"),
            "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin",
            "PYTHONUSERBASE": site.getuserbase(),
            "PS1": "[sandbox] $ ",
        }

    def run_startup_script(self, script: str) -> None:
        (self.folder / "startup.sh").write_text(script)
        with (self.folder / "startup.log").open("ab") as log:
            subprocess.Popen(
                ["sh", "startup.sh"], cwd=self.folder, env=self.environment("root"), stdout=log, stderr=log
            )

    def end_processes(self) -> None:
        end_marked_processes(_MARK, str(self.folder))

    def remove(self) -> None:
        self.end_processes()
        shutil.rmtree(self.folder, ignore_errors=True)


def end_marked_processes(variable: str, value: str) -> None:
    for _ in range(100):  # one may start another while it is being ended
        marked = [
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(variable) == value
        ]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
