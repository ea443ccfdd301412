"""The VM itself: root, limits and the login session."""

import contextlib
import fcntl
import getpass
import os
import resource
import shutil
import subprocess
import sys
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


def widen_pipe(descriptor: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it may be a socket
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)


def keep_freed_memory() -> None:
    """glibc gives each large buffer back to the kernel, and faulting one in costs more than copying it."""
    import ctypes

    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with contextlib.suppress(OSError, AttributeError):  # another C library
        for option, size in ((mmap_threshold, 16 << 20), (trim_threshold, 32 << 20), (top_pad, 4 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


def available_memory() -> int:
    with contextlib.suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return 0
