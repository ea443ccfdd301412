"""The reports' charts, as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tpuctl.bench.tables import number
from tpuctl.clock import span
from tpuctl.state.record import Phase

# Okabe and Ito's palette, whose colours the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_DASHES = ("", "6 3", "2 3")
_WIDTH = 480
_HEIGHT = 300
_LEFT_MARGIN = 64
_BOTTOM_MARGIN = 44
_MARGIN = 24
_RIGHT = _WIDTH - _MARGIN
_FLOOR = _HEIGHT - _BOTTOM_MARGIN
_ROW_HEIGHT = 24
_NAMES_WIDTH = 190
_BARS_WIDTH = 680


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str


def colour(series: int) -> str:
    return _COLOURS[series % len(_COLOURS)]


def stroke(series: int) -> str:
    dashes = _DASHES[series // len(_COLOURS) % len(_DASHES)]
    return f'stroke="{colour(series)}" stroke-width="2" stroke-dasharray="{dashes}"'


class _Axes:
    """Two axes from zero, and where a value lies on each."""

    def __init__(self, highest_x: float, highest_y: float) -> None:
        self._x_ticks = _ticks(highest_x)
        self._y_ticks = _ticks(highest_y)

    def across(self, x: float) -> float:
        return round(_LEFT_MARGIN + x / self._x_ticks[-1] * (_RIGHT - _LEFT_MARGIN), 1)

    def up(self, y: float) -> float:
        return round(_FLOOR - y / self._y_ticks[-1] * (_FLOOR - _MARGIN / 2), 1)

    def level(self, y: float, style: str) -> str:
        return f'<line {style} x1="{_LEFT_MARGIN}" x2="{_RIGHT}" y1="{self.up(y)}" y2="{self.up(y)}"/>'

    def figure(self, x_title: str, y_title: str, drawn: list[str]) -> str:
        parts = [_text(self.across(x), _FLOOR + 16, number(x), "middle") for x in self._x_ticks]
        for y in self._y_ticks:
            parts += [
                self.level(y, 'class="grid"'),
                _text(_LEFT_MARGIN - 8, self.up(y) + 4, number(y), "end"),
            ]
        parts.append(_text((_LEFT_MARGIN + _RIGHT) / 2, _HEIGHT - 6, x_title, "middle"))
        svg = _svg(_WIDTH, _HEIGHT, y_title, [*parts, *drawn])
        return f"<figure><figcaption>{escape(y_title)}</figcaption>{svg}</figure>"


def curves(series: Sequence[Sequence[Dot]], x_title: str, y_title: str) -> str:
    every = [dot for dots in series for dot in dots]
    axes = _Axes(max((dot.x for dot in every), default=0), max((dot.y for dot in every), default=0))
    parts = []
    for index, dots in enumerate(series):
        path = " ".join(f"{axes.across(dot.x)},{axes.up(dot.y)}" for dot in dots)
        parts.append(f'<polyline points="{path}" fill="none" {stroke(index)}/>')
        parts += [
            f'<circle cx="{axes.across(dot.x)}" cy="{axes.up(dot.y)}" r="4.5" fill="{colour(index)}">'
            f"<title>{escape(dot.title)}: {number(dot.y)} ms at {number(dot.x)} tokens/s</title></circle>"
            for dot in dots
        ]
    return axes.figure(x_title, y_title, parts)


def scatter(groups: Mapping[str, Sequence[Dot]], x_title: str, y_title: str, target: float | None) -> str:
    """Draw each group's dots with its name as their CSS class, and a line at the target."""
    every = [dot for dots in groups.values() for dot in dots]
    axes = _Axes(
        max((dot.x for dot in every), default=0), max([target or 0, *(dot.y for dot in every)]) * 1.05
    )
    parts = []
    if target:
        parts += [axes.level(target, 'class="target"'), _text(_RIGHT, axes.up(target) - 5, "target", "end")]
    for kind, dots in groups.items():
        parts += [
            f'<circle class="{kind}" cx="{axes.across(dot.x)}" cy="{axes.up(dot.y)}" r="5">'
            f"<title>{escape(dot.title)}</title></circle>"
            for dot in dots
        ]
    return axes.figure(x_title, y_title, parts)


def timeline(phases: Sequence[Phase]) -> str:
    start = min(phase.started_at for phase in phases)
    offsets = [(phase.started_at - start).total_seconds() for phase in phases]
    total = max(max(offset + phase.seconds for offset, phase in zip(offsets, phases, strict=True)), 0.1)
    parts = []
    for row, (offset, phase) in enumerate(zip(offsets, phases, strict=True)):
        left = _NAMES_WIDTH + offset / total * _BARS_WIDTH
        width = max(phase.seconds / total * _BARS_WIDTH, 2)
        top = row * _ROW_HEIGHT
        took = f"{phase.seconds:.1f}s" if phase.seconds < 10 else span(phase.seconds)
        parts += [
            _text(_NAMES_WIDTH - 10, top + 16, phase.name, "end"),
            f'<rect x="{left:.1f}" y="{top + 4}" width="{width:.1f}" height="16" rx="2"/>',
            _text(left + width + 6, top + 16, took, "start"),
        ]
    return _svg(_NAMES_WIDTH + _BARS_WIDTH + 70, len(phases) * _ROW_HEIGHT, f"Start-up: {span(total)}", parts)


def _ticks(highest: float) -> list[float]:
    """Return an axis's ticks from zero, in steps of 1, 2 or 5 times a power of ten."""
    highest = highest or 1
    power = 10 ** math.floor(math.log10(highest / 5))
    stride = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)
    return [stride * index for index in range(math.ceil(highest / stride) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
    )
