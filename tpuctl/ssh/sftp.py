"""Paramiko's SFTP client, for names of any bytes, and with every read and write checked.

Its own `put` ignores a write that fails, and after an interrupt waits for replies that never come.
"""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import paramiko
from paramiko.sftp import CMD_CLOSE, CMD_EXTENDED, CMD_OPEN, CMD_READ, CMD_STATUS, CMD_WRITE, int64

PIECE_BYTES = 32768  # the most that every server takes
_IN_FLIGHT = 256
_TO_READ = paramiko.sftp.SFTP_FLAG_READ
_TO_WRITE = paramiko.sftp.SFTP_FLAG_WRITE | paramiko.sftp.SFTP_FLAG_CREATE


class _Reply(paramiko.Message):
    def get_text(self) -> str:
        return os.fsdecode(self.get_string())


class _Replies(dict[int, tuple[int, paramiko.Message]]):
    def _async_response(self, kind: int, reply: paramiko.Message, number: int) -> None:
        self[number] = (kind, reply)


class Sftp(paramiko.SFTPClient):
    def read_pieces(self, path: str, size: int) -> Iterator[bytes]:
        """Yield a file's content to its end. `size` only says how far to ask ahead."""
        offset = 0
        with self._opened(path, _TO_READ) as handle, contextlib.suppress(EOFError):
            while True:
                ahead = range(offset, max(size, offset + 1), PIECE_BYTES)
                for reply in self._pipelined((CMD_READ, handle, int64(at), PIECE_BYTES) for at in ahead):
                    if not (piece := reply.get_string()):
                        return
                    yield piece
                    offset += len(piece)
                    if len(piece) < PIECE_BYTES:  # the later replies would leave a gap
                        break

    def write_pieces(self, path: str, pieces: Iterable[bytes], sync: bool = True, start: int = 0) -> None:
        """Write a file that only its owner can read. With `sync`, it is on the disk when this returns."""
        with self._opened(path, _TO_WRITE) as handle:

            def requests() -> Iterator[tuple[Any, ...]]:
                offset = start
                for piece in pieces:
                    yield CMD_WRITE, handle, int64(offset), piece
                    offset += len(piece)
                if sync:
                    yield CMD_EXTENDED, "fsync@openssh.com", handle

            try:
                deque(self._pipelined(requests()), maxlen=0)
            except OSError as error:
                if str(error) == "Failure":  # all that OpenSSH says
                    raise OSError("the VM could not write it, as when its disk is full") from error
                raise

    @contextlib.contextmanager
    def _opened(self, path: str, flags: int) -> Iterator[bytes]:
        attributes = paramiko.SFTPAttributes()
        attributes.st_mode = 0o600
        handle = self._request(CMD_OPEN, os.fsencode(path), flags, attributes)[1].get_binary()
        try:
            yield handle
        finally:
            with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
                self._async_request(type(None), CMD_CLOSE, handle)  # type: ignore[attr-defined]

    def _pipelined(self, requests: Iterable[tuple[Any, ...]]) -> Iterator[paramiko.Message]:
        """Yield the replies in order, with many requests under way. Raise at the first that failed."""
        client: Any = self
        replies = _Replies()
        waiting: deque[int] = deque()

        def next_reply() -> paramiko.Message:
            number = waiting.popleft()
            while number not in replies:
                client._read_response()
            kind, reply = replies.pop(number)
            if kind == CMD_STATUS:
                client._convert_status(reply)
            return reply

        for request in requests:
            try:
                waiting.append(client._async_request(replies, *request))
            except EOFError as error:  # to the caller, that would be the file's end
                raise paramiko.SSHException("the connection closed") from error
            if len(waiting) >= _IN_FLIGHT:
                yield next_reply()
        while waiting:
            yield next_reply()

    def _adjust_cwd(self, path: str | bytes) -> bytes:
        return os.fsencode(path)

    def _request(self, kind: int, *args: object) -> tuple[int, paramiko.Message]:
        kind, reply = super()._request(kind, *args)  # type: ignore[misc]
        return kind, _Reply(reply.get_remainder())
