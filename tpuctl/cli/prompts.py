"""Questions on the terminal."""

import select
import sys
import termios

from tpuctl.display import output
from tpuctl.errors import DeclinedError, UsageError


def can_ask() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, default: bool, timeout: float | None = None) -> bool:
    """Enter, the end of input and `timeout` seconds of silence all mean the default."""
    while True:
        output.err(f"{question} [{'Y/n' if default else 'y/N'}] ", end="")
        line = sys.stdin.readline() if select.select([sys.stdin], [], [], timeout)[0] else ""
        if not line:
            output.err()
        answer = line.strip().lower()
        if answer in ("", "y", "yes", "n", "no"):
            return answer.startswith("y") if answer else default


def discard_typed_ahead() -> None:
    """An Enter that was pressed during a long wait is no answer to the question that follows it."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)


def require_leave_to_spend(question: str) -> None:
    if not can_ask():
        raise UsageError("There is no terminal to ask on, so no TPU was requested.", "Add --force.")
    discard_typed_ahead()
    if not confirm(question, default=False):
        raise DeclinedError("No TPU was requested.")
