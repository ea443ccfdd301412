"""Progress on stderr: a live checklist on a terminal, plain timestamped lines elsewhere."""

import contextlib
import os
import re
import sys
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from tpuctl.clock import rfc3339, span
from tpuctl.display import output
from tpuctl.display.text import wrap
from tpuctl.events import Event, StepStatus

_MARKS = {"done": ("✓", "green"), "unchanged": ("✓", "dim"), "failed": ("✗", "red")}
_TITLE_WIDTH = 16
_REPEAT_SECONDS = 15


@dataclass
class _Running:
    event: Event
    since: float
    shown: float = 0


class Progress:
    def __init__(self) -> None:

        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._running: dict[tuple[str | None, str], _Running] = {}
        self._live: Live | None = None
        self._spinner = Spinner("dots", style="cyan")

    def __call__(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            self._show(event)

    def _show(self, event: Event) -> None:
        if event.kind == "warning":
            self.line(f"Warning: {event.text}", "yellow", event.sandbox)
        elif event.status is None:
            self.line(event.text, sandbox=event.sandbox)
        elif event.status == "running":
            self._show_running(event)
        else:
            self._show_finished(event, event.status)

    def line(self, text: str, style: str = "", sandbox: bool = False) -> None:
        for part in output.safe(text).split("\n"):
            self._print(_tag(sandbox) + Text(part, style))

    def pause(self) -> None:
        """Clear the steps that are still running, before anything else takes the terminal."""
        self._running.clear()
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def _print(self, text: Text) -> None:
        with contextlib.suppress(OSError):  # losing the reader must not cut a teardown short
            if self._is_terminal:
                for line in text.split(allow_blank=True):
                    start = 0
                    for part in wrap(line.plain, self._console.width):
                        start = line.plain.index(part, start) + len(part)
                        self._console.print(line[start - len(part) : start], soft_wrap=True)
            else:
                output.err(f"{rfc3339(datetime.now(UTC))} {text}")

    def _show_running(self, event: Event) -> None:
        now = time.monotonic()
        before = self._running.get(_key(event))
        running = self._running[_key(event)] = _Running(event, before.since if before else now)
        if self._is_terminal:
            if not self._live:
                self._live = Live(
                    console=self._console, get_renderable=self._table, transient=True, redirect_stdout=False
                )
                self._live.start()
            return
        # In a log, a figure that ticks is worth a line only now and then.
        if before and _gist(before.event) == _gist(event) and now - before.shown < _REPEAT_SECONDS:
            running.shown = before.shown
        elif event.text:
            running.shown = now
            self.line(f"{event.title}: {event.text}", sandbox=event.sandbox)

    def _show_finished(self, event: Event, status: StepStatus) -> None:
        running = self._running.pop(_key(event), None)
        seconds = time.monotonic() - running.since if running else 0
        took = span(seconds) if seconds >= 1 else ""
        if status == "unchanged":
            took = status
        if not self._running:
            self.pause()
        if self._is_terminal:
            self._print(_row(event, Text(*_MARKS[status]), took))
        else:
            outcome = f"{event.status} in {took}" if took and event.status != "unchanged" else event.status
            detail = f" ({event.text})" if event.text else ""
            self.line(f"{event.title}: {outcome}{detail}", sandbox=event.sandbox)

    def _table(self) -> Table:
        table = Table.grid()
        now = time.monotonic()
        for running in list(self._running.values()):
            event = running.event
            frame = self._spinner.render(now)
            assert isinstance(frame, Text)
            table.add_row(
                _row(replace(event, text=event.text.replace("\n", " ")), frame, span(now - running.since))
            )
        return table


def _gist(event: Event) -> str:
    return re.sub(r"\d+", "", event.text)


def _key(event: Event) -> tuple[str | None, str]:
    """Return what tells one line from another."""
    return event.deployment, event.title


def _tag(sandbox: bool) -> Text:
    return Text.assemble(("[sandbox] ", "magenta")) if sandbox else Text()


def _row(event: Event, mark: Text, took: str) -> Text:
    title = f" {output.safe(event.title):<{_TITLE_WIDTH}} "
    return Text.assemble(_tag(event.sandbox), mark, title, output.safe(event.text), (f"  {took}", "dim"))
