"""Plain text for the terminal."""

import re
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from tpuctl import masking
from tpuctl.clock import span

if TYPE_CHECKING:
    from tpuctl.preflight.check import Check
    from tpuctl.state.record import Phase

_STATUS_WORDS = {"pass": "ok", "warning": "warn", "fail": "FAIL"}
_COMMAND = r"(?:(?<=[:\]] )|(?<=  )|^)(?:tpuctl|gcloud|export|tail|kill|pip install|sudo|\|) .*|--set .*"
_PIECE = re.compile(rf"( *)({_COMMAND}|(?:`[^`]*`|\S)+)")
_NARROWEST = 30  # of a column of text
_ESCAPE = r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?)"
_CONTROL = re.compile(rf"{_ESCAPE}|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text without escape sequences and control characters, which a terminal would obey."""
    return _CONTROL.sub("", text)


def table(rows: list[list[str]]) -> str:
    """Return aligned columns that never wrap, so that grep and awk can read them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def folded_table(rows: list[list[str]], at: int) -> str:
    """Like `table`. On a terminal that is too narrow, the columns from `at` go on a line of their own."""
    whole = table(rows)
    if not sys.stdout.isatty() or max(map(len, whole.splitlines())) <= shutil.get_terminal_size().columns:
        return whole
    upper = table([row[:at] for row in rows]).split("\n")
    lower = table([["", *row[at:]] for row in rows]).split("\n")
    return "\n".join(line for pair in zip(upper, lower, strict=True) for line in pair)


def paragraphs(lines: list[str], margin: int = 0) -> str:
    """Wrap each line to the terminal. One that is indented goes on further in."""
    columns = (
        min(shutil.get_terminal_size().columns - 1 - margin, 100) if sys.stdout.isatty() else sys.maxsize
    )
    wrapper = textwrap.TextWrapper(columns, break_long_words=False, break_on_hyphens=False)
    wrapped = []
    for line in lines:
        wrapper.subsequent_indent = "    " if line.startswith(" ") else ""
        wrapped.append(wrapper.fill(masking.masked(line)))
    return "\n".join(wrapped)


def wrap(line: str, width: int) -> list[str]:
    """Break a line between words. A command stays in one piece, to be copied."""
    lines = [""]
    for space, piece in _PIECE.findall(line):
        if lines[-1].strip() and len(lines[-1] + space + piece) > width >= len(piece):
            lines.append(piece)
        else:
            lines[-1] += space + piece
    return lines


def quoted(log: list[str]) -> list[str]:
    return [f"  | {masking.masked(line)[:400]}" for line in log]


def wrapped_table(rows: list[list[str]], margin: int = 0) -> str:
    """Align the columns, and wrap the last to the terminal. With little room, it goes below them."""
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    heads = table([[*row[:-1], "|"] for row in rows]).split("\n")
    indent = len(heads[0]) - 1
    is_below = columns - margin - indent < _NARROWEST
    indent = 2 if is_below else indent
    lines = []
    for head, row in zip(heads, rows, strict=True):
        texts = masking.masked(row[-1]).split("\n")
        parts = [part for text in texts for part in wrap(text, columns - margin - indent)]
        lines.append(head[:-1] + ("" if is_below else parts.pop(0)))
        lines += [" " * indent + part for part in parts]
    return "\n".join(line.rstrip() for line in lines)


def checklist(checks: list["Check"]) -> str:
    rows = []
    for check in checks:
        text = "\n".join(filter(None, [check.message, check.hint]))
        rows.append([_STATUS_WORDS[check.status], check.name, text])
    return wrapped_table(rows)


def phase_times(phases: list["Phase"]) -> str:
    start = min(phase.started_at for phase in phases)
    total = max((phase.started_at - start).total_seconds() + phase.seconds for phase in phases)
    in_order = sorted(phases, key=lambda phase: phase.started_at)
    rows = [[f"  {phase.name}", span(phase.seconds)] for phase in in_order if phase.seconds >= 0.5]
    if not rows:
        return f"It took {span(total)}."
    return f"It took {span(total)}, with some phases side by side:\n{table(rows)}"
