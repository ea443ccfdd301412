"""The HTML report: one file, with no script and nothing to fetch."""

import json
import shlex
from html import escape
from typing import Any

from tpuctl.bench import charts, tables
from tpuctl.bench.result import SANDBOX_NOTICE, Result, Run
from tpuctl.clock import rfc3339

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1040px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #8884; text-align: right; white-space: nowrap; }
th:first-child, td:first-child { text-align: left; padding-left: 0; white-space: normal; min-width: 10rem; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1.2rem; }
dt, .key { opacity: .7; }
dd { margin: 0; font: 13px/1.7 ui-monospace, monospace; overflow-wrap: anywhere; }
.banner, .problems { padding: .6rem 1rem; border-left: 4px solid #e69f00; background: #e69f0022; }
.problems { border-color: #d55e00; background: #d55e0018; list-style: none; overflow-wrap: anywhere; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); }
.charts { gap: 1.2rem; } rect { fill: #0072b2; }
figure { margin: 0; } figcaption { font-weight: 600; }
svg text { font-size: 12px; fill: currentColor; } .grid { stroke: #8884; }
.legend span { display: inline-block; margin-right: 1.4rem; }
"""
_SOURCES = {
    "vm": "by vllm bench serve, on the VM",
    "client": "from the client's side, through the tunnel",
    "url": "from the client's side",
}
_PLOTS = {
    "median_ttft_ms": "Time to first token, median (ms)",
    "p99_ttft_ms": "Time to first token, p99 (ms)",
    "median_tpot_ms": "Time per output token, median (ms)",
    "p99_e2el_ms": "Whole answer, p99 (ms)",
}


def page(results: list[Result]) -> str:
    title = escape(" against ".join(result.label for result in results))
    body = [f"<h1>{title}</h1>"]
    for result in results:
        how = "in the sandbox" if result.sandbox else _SOURCES[result.source]
        when = f"Measured {how}, at {rfc3339(result.created_at)}."
        body.append(f'<p class="key">{escape(tables.prefix(result, results))}{when}</p>')
    if any(result.sandbox for result in results):
        body.append(f'<p class="banner"><strong>{escape(SANDBOX_NOTICE, quote=False)}</strong></p>')
    body += [
        _list(tables.problems(results), "problems"),
        "<h2>Speed</h2>",
        _table(tables.speed(results), tables.SPEED_KEY),
    ]
    if costs := tables.cost(results):
        body += ["<h2>Cost</h2>", _table(costs, tables.COST_KEY)]
    body += [
        _list(tables.remarks(results), "remarks"),
        "<h2>Latency against throughput</h2>",
        _plots(results),
    ]
    for result in results:
        whose = escape(tables.prefix(result, results))
        if result.startup:
            body += [f"<h2>{whose}Start-up</h2>", charts.timeline(result.startup)]
        body += [f"<h2>{whose}Provenance</h2>", _provenance(result)]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head><body>\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _table(rows: tables.Rows, key: str) -> str:
    lines = [
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    ]
    return (
        f'<div class="scroll"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div><p class="key">{key}</p>'
    )


def _list(lines: list[str], kind: str) -> str:
    return f'<ul class="{kind}">{"".join(f"<li>{escape(line)}</li>" for line in lines)}</ul>' if lines else ""


def _plots(results: list[Result]) -> str:
    series: dict[str, list[Run]] = {}
    for result in results:
        for run in sorted(result.runs, key=lambda run: float(run.rate)):
            series.setdefault(tables.prefix(result, results) + run.series, []).append(run)
    legend = "".join(
        f'<span><svg width="26" height="10"><line x2="20" y1="5" y2="5" {charts.stroke(index)}/></svg>'
        f"{escape(name)}</span>"
        for index, name in enumerate(series)
    )
    figures = "".join(
        charts.curves([_dots(runs, figure) for runs in series.values()], "Output tokens a second", title)
        for figure, title in _PLOTS.items()
    )
    return f'<p class="legend">{legend}</p><div class="charts">{figures}</div>'


def _dots(runs: list[Run], figure: str) -> list[charts.Dot]:
    return [
        charts.Dot(run.figures.get("output_throughput") or 0, latency, run.title)
        for run in runs
        if (latency := run.figures.get(figure)) is not None
    ]


def _provenance(result: Result) -> str:
    facts = {key: value for key, value in result.provenance.items() if value not in (None, [], {})}
    for number, variant in enumerate(result.variants, start=1):
        if variant.command:
            took = (
                "" if variant.startup_seconds is None else f"  # started in {variant.startup_seconds:.0f} s"
            )
            facts["server" if len(result.variants) == 1 else f"server {number}"] = (
                shlex.join(variant.command) + took
            )
    facts["settings"] = {key: value for key, value in result.settings.items() if value not in (None, [], {})}
    entries = [
        f"<dt>{escape(key.replace('_', ' '))}</dt><dd>{_value(value)}</dd>" for key, value in facts.items()
    ]
    return f"<dl>{''.join(entries)}</dl>"


def _value(value: Any) -> str:
    text = escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return (
        f"<details><summary>{len(value)} entries</summary>{text}</details>"
        if isinstance(value, list) and len(value) > 20
        else text
    )
