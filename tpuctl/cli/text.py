"""Plain text for the terminal."""

import re

_ESCAPE = r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?)"
_CONTROL = re.compile(rf"{_ESCAPE}|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Without escape sequences and control characters, which a terminal would obey."""
    return _CONTROL.sub("", text)


def table(rows: list[list[str]]) -> str:
    """Aligned columns that never wrap, so that grep and awk can read them."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
