"""Results as rows of text, for the terminal and the report alike."""

from tpuctl.bench import compare
from tpuctl.bench.result import SANDBOX_NOTICE, MaxRate, Result, Run, Spend
from tpuctl.clock import span

Rows = list[list[str]]
_COLUMNS = {
    "OK": "completed",
    "Failed": "failed",
    "Req/s": "request_throughput",
    "Goodput": "request_goodput",
    "Out tok/s": "output_throughput",
}


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 or not value else f"{value:.6f}"


def prefix(result: Result, results: list[Result]) -> str:
    """Return the label to put before a result's lines, if several results are shown."""
    if len(results) == 1:
        return ""
    return f"{result.label}{' [sandbox]' if result.sandbox else ''}: "


def speed(results: list[Result]) -> Rows:
    rows = [["Run", *_COLUMNS, "TTFT ms", "TPOT ms", "ITL ms"]]
    for title, run in _runs(results):
        latencies = [
            f"{number(run.figures.get(f'median_{name}_ms'))} / {number(run.figures.get(f'p99_{name}_ms'))}"
            for name in ("ttft", "tpot", "itl")
        ]
        rows.append([title, *(number(run.figures.get(key)) for key in _COLUMNS.values()), *latencies])
    return rows


def cost(results: list[Result]) -> Rows:
    """Return the table of costs, or no rows if no price is known."""
    rows = []
    for title, run in _runs(results):
        if run.cost_alone:
            pairs = zip(_spend(run.cost_alone), _spend(run.cost_with_overhead), strict=True)
            rows.append([title, *(f"{alone} / {full}" for alone, full in pairs)])
    return [["Run", "$/M output tokens", "$/M tokens", "Accepted requests/$"], *rows] if rows else []


SPEED_KEY = "Latencies are median / p99. Goodput is requests a second that met the targets."
COST_KEY = "Each is for the run alone / with start-up and idle time."


def problems(results: list[Result]) -> list[str]:
    lines = [
        f"{prefix(result, results)}{variant.title} was not measured. {variant.error}"
        for result in results
        for variant in result.variants
        if variant.error
    ]
    for title, run in _runs(results):
        lines += [f"{title}: {count} failed with {error}" for error, count in run.errors.items()]
        lines += [f"{title}: {miss}." for miss in run.missed]
    return lines


def verdicts(results: list[Result]) -> list[str]:
    """Say how each run did against targets for a whole run, and the highest rate if it was searched for."""
    lines = []
    for result in results:
        start = prefix(result, results)
        searches = result.settings.get("max_rate")
        if searches or result.settings.get("targets", {}).get("percentiles"):
            lines += [
                f"{start}{run.title}: {'; '.join(run.missed_targets) or 'meets the targets'}."
                for run in result.runs
                if not (searches and run.rate == "inf")
            ]
        for variant in result.variants:
            if variant.max_rate:
                flags = f"With {variant.title}: " if variant.title else ""
                lines.append(f"{start}{flags}{_highest(variant.max_rate)}")
    return lines


def _highest(found: MaxRate) -> str:
    if not found.rate:
        lowest = f", down to {found.missed_at:g} a second" if found.missed_at else ""
        return f"No rate meets the targets{lowest}."
    bound = "" if found.missed_at else " No rate that was tried has missed them, so it may be higher."
    return f"The highest rate that meets the targets is {found.rate:g} requests a second.{bound}"


def remarks(results: list[Result]) -> list[str]:
    lines = [*map(str, compare.agreements(results)), *compare.differences(results)]
    for result in results:
        costs = result.costs
        own = [note for note in result.notes if note != SANDBOX_NOTICE]
        limits = dict(result.settings.get("targets", {}))
        limits |= limits.pop("percentiles", {})
        if targets := [f"{name} {number(limit * 1000)} ms" for name, limit in limits.items() if limit]:
            own.append(f"Targets: {', '.join(targets)}.")
        if costs.idle_seconds is not None:
            startup = span(costs.startup_seconds or 0)
            own.append(f"Start-up took {startup}; warm-up and idle time {span(costs.idle_seconds)}.")
        if costs.per_hour is not None:
            own.append(f"At ${costs.per_hour:,.2f} an hour. Left out: {', '.join(costs.left_out)}.")
        if hits := max((run.prefix_cache_hit_rate or 0 for run in result.runs), default=0):
            own.append(f"Up to {hits:.0%} of a run's prompt tokens came from the prefix cache.")
        lines += [prefix(result, results) + line for line in own]
    return lines


def _runs(results: list[Result]) -> list[tuple[str, Run]]:
    """Return all runs with their titles, with the same run of different results side by side."""
    runs = [(result, run) for result in results for run in result.runs]
    order = list(dict.fromkeys(run.title for _, run in runs))
    runs.sort(key=lambda pair: order.index(pair[1].title))
    return [(prefix(result, results) + run.title, run) for result, run in runs]


def _spend(spend: Spend | None) -> list[str]:
    if not spend:
        return ["-"] * 3
    values = (
        spend.dollars_per_million_output_tokens,
        spend.dollars_per_million_tokens,
        spend.accepted_requests_per_dollar,
    )
    return [number(value) for value in values]
