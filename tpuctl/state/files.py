"""Writing and locking local files."""

import os
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash or on a full disk, the file is whole: the old one or the new one. Mode 0600."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def is_held(lock: Path) -> bool:
    """Whether a live process holds a lock. Unlike a process id, a lock cannot be stale."""
    if not lock.exists():
        return False
    try:
        with FileLock(lock).acquire(timeout=0.03, poll_interval=0.01):  # outlasts another's look at it
            return False
    except Timeout:
        return True
