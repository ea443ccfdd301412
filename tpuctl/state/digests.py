"""The checksums of this machine's files, remembered so that a file is read again only once it has changed."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

from filelock import FileLock

from tpuctl import paths
from tpuctl.agent.protocol import fingerprint
from tpuctl.errors import RecipeError
from tpuctl.state.files import write_atomically


def folder() -> Path:
    found = paths.home() / "uploads"
    found.mkdir(mode=0o700, parents=True, exist_ok=True)
    return found


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256. Raises OSError."""
    version = _version_of(path)
    if digest := known(path):
        return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if _version_of(path) != version:
        raise RecipeError(f"{path} changed while it was being read.", "Run this again once it is written.")
    with contextlib.suppress(OSError):
        write_atomically(_note_of(path), f"{version} {digest}".encode())
    return digest


def known(path: Path) -> str | None:
    """Return the SHA-256 that was last taken of a file, unless it has changed since."""
    with contextlib.suppress(OSError):
        version, _, digest = _note_of(path).read_text().partition(" ")
        if version == _version_of(path):
            return digest
    return None


def mark_of(text: str) -> str:
    """Return a mark that only this machine can make for this text."""
    path = folder() / "key"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            write_atomically(path, secrets.token_hex().encode())
    return fingerprint(path.read_text(), text)


def _note_of(path: Path) -> Path:
    return folder() / f"{fingerprint(str(path))}.sha256"


def _version_of(path: Path) -> str:
    found = os.stat(path)
    return fingerprint(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
