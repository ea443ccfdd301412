"""The HTML report: one file, with no script and nothing to fetch."""

import json
import shlex
from typing import Any

import jinja2

from tpuctl.bench import charts, tables
from tpuctl.bench.result import SANDBOX_NOTICE, Result, Run
from tpuctl.clock import rfc3339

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


def templates(*packages: str) -> jinja2.Environment:
    """Return the templates of these packages, which may use the parts of this one's."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name, "templates") for name in (*packages, "tpuctl.bench")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def page(results: list[Result]) -> str:
    results = [result.masked() for result in results]
    environment = templates()
    environment.filters.update(rfc3339=rfc3339, provenance=_provenance, as_text=_as_text)
    series = _series(results)
    plots = [
        charts.curves([_dots(runs, figure) for runs in series.values()], "Output tokens a second", title)
        for figure, title in _PLOTS.items()
    ]
    return environment.get_template("report.html").render(
        results=results,
        series=series,
        plots=plots,
        tables=tables,
        charts=charts,
        sources=_SOURCES,
        sandbox_notice=SANDBOX_NOTICE,
    )


def _series(results: list[Result]) -> dict[str, list[Run]]:
    """Group the runs that differ only in their rate, by the name of their curve."""
    series: dict[str, list[Run]] = {}
    for result in results:
        for run in sorted(result.runs, key=lambda run: float(run.rate)):
            series.setdefault(tables.prefix(result, results) + run.series, []).append(run)
    return series


def _dots(runs: list[Run], figure: str) -> list[charts.Dot]:
    measured = [(run, latency) for run in runs if (latency := run.figures.get(figure)) is not None]
    return [
        charts.Dot(run.figures.get("output_throughput") or 0, latency, run.title) for run, latency in measured
    ]


def _provenance(result: Result) -> dict[str, Any]:
    facts = _without_empty(result.provenance)
    for number, variant in enumerate(result.variants, start=1):
        if not variant.command:
            continue
        name = "server" if len(result.variants) == 1 else f"server {number}"
        facts[name] = shlex.join(variant.command)
        if variant.startup_seconds is not None:
            facts[name] += f"  # started in {variant.startup_seconds:.0f} s"
    facts["settings"] = _without_empty(result.settings)
    return facts


def _without_empty(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value not in (None, [], {})}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
