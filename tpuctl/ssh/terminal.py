"""Joining this process's stdin, stdout and terminal to a command on the VM."""

import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from tpuctl.ssh.connection import Connection
from tpuctl.ssh.process import RemoteProcess


def run_attached(
    connection: Connection, argv: Sequence[str] | None, with_terminal: bool, output: BinaryIO
) -> int:
    """Run a command, or a login shell, and return its status."""
    columns, lines = os.get_terminal_size(0) if os.isatty(0) else (80, 24)
    terminal = (os.environ.get("TERM", "xterm"), columns, lines) if with_terminal else None
    process = connection.start(argv, terminal)
    process.drain_errors(lambda data: _write(sys.stderr.buffer, data))
    with _raw_terminal(process) if with_terminal and os.isatty(0) else contextlib.nullcontext():
        threading.Thread(target=_copy_input, args=(process,), daemon=True).start()
        while data := process.read():
            _write(output, data)
    return process.wait()


def _write(stream: BinaryIO, data: bytes) -> None:
    stream.write(data)
    stream.flush()


def _copy_input(process: RemoteProcess) -> None:
    with contextlib.suppress(OSError):
        while (data := os.read(0, 65536)) and process.write(data):
            pass
    process.end_input()


@contextlib.contextmanager
def _raw_terminal(process: RemoteProcess) -> Iterator[None]:
    def resized(*_: object) -> None:
        # From a thread: the handler may have interrupted code that holds the channel's lock.
        threading.Thread(target=process.resize, args=tuple(os.get_terminal_size(0)), daemon=True).start()

    saved = termios.tcgetattr(0)
    previous = signal.signal(signal.SIGWINCH, resized)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, previous)
        termios.tcsetattr(0, termios.TCSADRAIN, saved)
