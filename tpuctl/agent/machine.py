"""The VM itself: root, limits and the login session."""

import contextlib
import getpass
import os
import resource
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

# Set by a VM that is really someone's own computer.
UNPRIVILEGED = "TPUCTL_VM_UNPRIVILEGED"


def as_root(argv: Sequence[str]) -> list[str] | None:
    """`argv` run as root, or None where that is not possible."""
    if os.environ.get(UNPRIVILEGED):
        return None
    if os.geteuid() == 0:
        return list(argv)
    return ["sudo", "-n", *argv] if shutil.which("sudo") else None


def succeeds(argv: Sequence[str] | None, timeout: float = 60) -> bool:
    if argv is None:
        return False
    try:
        return not subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        ).returncode
    except (OSError, subprocess.TimeoutExpired):
        return False


def outlive_logout() -> None:
    """At a user's last logout systemd removes their shared memory, which a running vLLM needs."""
    user = getpass.getuser()
    if Path("/run/systemd/system").is_dir() and not Path("/var/lib/systemd/linger", user).exists():
        succeeds(as_root(["loginctl", "enable-linger", user]))


def allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, hard, 10240):  # macOS refuses more than its own maximum
        with contextlib.suppress(ValueError, OSError):
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


def available_memory() -> int:
    with contextlib.suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return 0
