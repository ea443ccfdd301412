"""Copying files and folders over SFTP, by the rules of `cp -r`.

A file gets its name only once it is whole and on the disk. One that fails does not stop the others.
"""

import contextlib
import io
import os
import posixpath
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from tpuctl.agent import file_tree
from tpuctl.agent.layout import draft_for
from tpuctl.errors import SshError, TpuctlError
from tpuctl.ssh.connection import Connection
from tpuctl.ssh.process import LINK_ERRORS
from tpuctl.ssh.sftp import PIECE_BYTES, Sftp

_TIDY_SECONDS = 1.5  # for an interrupted copy to remove its draft
_FAILURES_SHOWN = 8


@dataclass
class Copied:
    files: int = 0
    warnings: list[str] = field(default_factory=list)  # of what no copy could hold
    failures: list[str] = field(default_factory=list)
    stopped_by: TpuctlError | None = None  # what ended a host's part early

    @classmethod
    def stopped(cls, error: TpuctlError) -> "Copied":
        return cls(failures=[error.message], stopped_by=error)

    def __add__(self, other: "Copied") -> "Copied":
        return Copied(
            self.files + other.files,
            self.warnings + other.warnings,
            self.failures + other.failures,
            self.stopped_by or other.stopped_by,
        )

    def on_host(self, host: int) -> "Copied":
        return replace(self, failures=[f"Host {host}: {failure}" for failure in self.failures])

    def require_all(self) -> None:
        if not self.failures:
            return
        failures = list(dict.fromkeys(self.failures))
        lines = failures[:_FAILURES_SHOWN]
        if more := len(failures) - len(lines):
            lines.append(f"{more} more could not be copied.")
        if error := self.stopped_by:
            raise type(error)("\n".join(lines), error.hint, log=error.log) from error
        raise TpuctlError("\n".join(lines))


def put_bytes(connection: Connection, data: bytes, remote: str) -> None:
    """Write one file, and make its folder if need be."""

    def work(copy: _Copy) -> None:
        with contextlib.suppress(OSError):
            copy.sftp.mkdir(posixpath.dirname(remote), 0o755)
        copy.put(io.BytesIO(data), remote, 0o644)

    with connection.guard(120):
        _run(connection, remote, work).require_all()


def upload(connection: Connection, local: Path, remote: str) -> Copied:
    """Copy a file or folder to the VM."""
    remote = _from_home(remote)

    def work(copy: _Copy) -> None:
        target = remote
        if target.endswith("/"):
            copy.make_folder(target.rstrip("/") or "/")
        if stat.S_ISDIR(copy.mode_of(target)):
            target = posixpath.join(target, local.resolve().name if local.name in ("", "..") else local.name)
        copy.upload(local, target)

    return _run(connection, f"{local} to {remote}", work)


def resume(
    connection: Connection, files: Mapping[str, Path], sizes: Mapping[str, int], go_on: Callable[[int], bool]
) -> None:
    """Add to each remote file what it lacks of its local one, for as long as `go_on` says.

    That gets the number of bytes which are still to be sent.
    """

    def work(copy: _Copy) -> None:
        starts = {}
        for remote in files:
            with contextlib.suppress(FileNotFoundError):  # it was whole, and the VM has moved it
                starts[remote] = copy.sftp.stat(remote).st_size or 0
        left = sum(sizes[remote] - start for remote, start in starts.items())

        def pieces(file: BinaryIO, end: int) -> Iterator[bytes]:
            nonlocal left
            while file.tell() < end and go_on(left):
                if not (piece := file.read(min(PIECE_BYTES, end - file.tell()))):
                    raise OSError(f"{file.name} has become shorter")
                left -= len(piece)
                yield piece

        for remote, start in starts.items():
            if start < sizes[remote] and go_on(left):
                with files[remote].open("rb") as file:
                    file.seek(start)
                    wanted = copy.while_wanted(pieces(file, sizes[remote]))
                    copy.sftp.write_pieces(remote, wanted, sync=False, start=start)

    _run(connection, "the weights to the VM", work).require_all()


def download(connection: Connection, remote: str, local: Path) -> Copied:
    """Copy a file or folder from the VM."""
    remote = _from_home(remote)

    def work(copy: _Copy) -> None:
        copy.sftp.stat(remote)
        name = PurePosixPath(remote).name
        if name in ("", ".."):
            name = posixpath.basename(copy.sftp.normalize(remote))
        copy.download(remote, local / name if local.is_dir() else local)

    return _run(connection, f"{remote} to {local}", work)


def fetch(connection: Connection, remote: str, local: Path, without: Collection[str] = ()) -> Copied:
    """Copy `remote`, if it is there, but not the paths in `without`.

    A folder's content goes into `local`. A file becomes `local`, or goes into it if that is a folder.
    """

    def work(copy: _Copy) -> None:
        mode = copy.mode_of(remote)
        if not mode or (stat.S_ISDIR(mode) and not copy.sftp.listdir(remote)):
            return
        local.parent.mkdir(parents=True, exist_ok=True)
        goes_inside = local.is_dir() and not stat.S_ISDIR(mode)
        copy.download(remote, local / posixpath.basename(remote) if goes_inside else local, without)

    return _run(connection, f"{remote} to {local}", work)


def _from_home(remote: str) -> str:
    return "." if remote in ("", "~") else remote.removeprefix("~/") or "."


def _run(connection: Connection, what: str, work: Callable[["_Copy"], None]) -> Copied:
    """Do the work in a thread, since an interrupt inside paramiko would leave half a packet on the link."""
    copy = _Copy(connection)
    outcome: Future[Copied] = Future()

    def run() -> None:
        try:
            with contextlib.closing(copy), copy.attempt(what):
                work(copy)
            outcome.set_result(copy.copied)
        except BaseException as error:
            outcome.set_exception(error)

    def stop() -> None:
        copy.stopped.set()
        with contextlib.suppress(TimeoutError):
            outcome.exception(_TIDY_SECONDS)

    connection.before_closing.append(stop)
    try:
        threading.Thread(target=run, daemon=True).start()
        return outcome.result()
    finally:
        connection.before_closing.remove(stop)
        stop()
        if not outcome.done():  # the link is stalled
            connection.close()
            stop()


class _Copy:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.sftp: Sftp = connection.sftp()
        self.copied = Copied()
        self.stopped = threading.Event()

    def close(self) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            self.sftp.close()

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Note a failure of the block and go on, unless the link has failed."""
        self._require_wanted()
        try:
            yield
        except (*LINK_ERRORS, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or str(error).strip(": ") or "the connection closed"
            message = f"Cannot copy {what}: {reason}."
            if not (self._connection.is_open and isinstance(error, OSError | UnicodeError)):
                raise SshError(message) from error
            self.copied.failures.append(message)

    def mode_of(self, remote: str) -> int:
        """Return the mode of what the path leads to, or 0 if that is nothing."""
        try:
            return self.sftp.stat(remote).st_mode or 0
        except FileNotFoundError:
            return 0

    def make_folder(self, remote: str) -> None:
        mode = self.mode_of(remote)
        if not mode:
            self.sftp.mkdir(remote)
        elif not stat.S_ISDIR(mode):
            raise OSError(f"{remote} is a file on the VM")

    def upload(self, local: Path, remote: str) -> None:
        failed: list[Path] = []
        for path, kind in file_tree.walk(local):
            if any(map(path.is_relative_to, failed)):
                continue
            if kind in file_tree.WHY_LEFT_OUT and path != local:  # what is named may be a pipe
                self.copied.warnings.append(f"{path} is left out: {file_tree.WHY_LEFT_OUT[kind]}.")
                continue
            target = str(PurePosixPath(remote, path.relative_to(local)))
            failed.append(path)
            with self.attempt(f"{path} to {target}"):
                if kind == "folder":
                    self.make_folder(target)
                else:
                    with path.open("rb") as file:
                        self.put(file, target, stat.S_IMODE(path.stat().st_mode))
                failed.pop()

    def put(self, file: BinaryIO, remote: str, mode: int) -> None:
        pieces = self.while_wanted(iter(lambda: file.read(PIECE_BYTES), b""))
        there = self.mode_of(remote)
        if stat.S_ISDIR(there):
            raise OSError(f"{remote} is a folder on the VM")
        if there and not stat.S_ISREG(there):  # a device must not be replaced
            self.sftp.write_pieces(remote, pieces, sync=False)
        else:
            target = self.sftp.normalize(remote) if there else remote  # a link stays a link
            draft = str(draft_for(Path(target)))
            try:
                self.sftp.write_pieces(draft, pieces)
                self.sftp.chmod(draft, mode)
                self.sftp.posix_rename(draft, target)
            except BaseException:
                with contextlib.suppress(*LINK_ERRORS):
                    self.sftp.remove(draft)
                raise
        self.copied.files += 1

    def download(
        self, remote: str, local: Path, without: Collection[str] = (), entered: tuple[PurePosixPath, ...] = ()
    ) -> None:
        if remote in without:
            return
        with self.attempt(f"{remote} to {local}"):
            found = self._follow(remote)
            if not found:
                self._leave_out(local, "dangling")
            elif stat.S_ISREG(found[0]):
                self._get(remote, local, *found)
            elif not stat.S_ISDIR(found[0]):
                self._leave_out(local, "special")
            elif file_tree.leads_back(real := PurePosixPath(self.sftp.normalize(remote)), entered):
                self._leave_out(local, "loop")
            else:
                names = [name for name in self.sftp.listdir(remote) if "/" not in name]
                local.mkdir(exist_ok=True)
                for name in sorted(names):
                    self.download(f"{remote}/{name}", local / name, without, (*entered, real))

    def _follow(self, remote: str) -> tuple[int, int] | None:
        """Return the mode and size of what the path leads to, or None for a link that leads nowhere."""
        try:
            found = self.sftp.stat(remote)
        except OSError as error:
            if isinstance(error, PermissionError) or not stat.S_ISLNK(self.sftp.lstat(remote).st_mode or 0):
                raise
            return None
        return found.st_mode or 0, found.st_size or 0

    def _leave_out(self, local: Path, kind: str) -> None:
        self.copied.warnings.append(f"{local} is left out: on the VM {file_tree.WHY_LEFT_OUT[kind]}.")

    def _get(self, remote: str, local: Path, mode: int, size: int) -> None:
        pieces = self.while_wanted(self.sftp.read_pieces(remote, size))
        if local.exists() and not local.is_file():  # a device must not be replaced, and a folder is refused
            with local.open("wb") as file:
                file.writelines(pieces)
        else:
            target = Path(os.path.realpath(local))  # a link stays a link
            draft = draft_for(target)
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())  # the VM, with the only other copy, may be deleted next
                draft.chmod(mode & 0o777)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
        self.copied.files += 1

    def while_wanted(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._require_wanted()
            yield piece

    def _require_wanted(self) -> None:
        if self.stopped.is_set():
            raise SshError("The copy was stopped.")
