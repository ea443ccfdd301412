"""Benchmarks as tables on the terminal."""

from tpuctl.bench import tables
from tpuctl.bench.result import SANDBOX_NOTICE, Result
from tpuctl.display.text import folded_table, paragraphs


def as_text(results: list[Result]) -> str:
    parts = [paragraphs([SANDBOX_NOTICE]) if any(result.sandbox for result in results) else ""]
    rows = tables.speed(results)  # in two, to fit a terminal
    parts.append(folded_table([row[:-3] for row in rows], at=1))
    latencies = folded_table([[row[0], *row[-3:]] for row in rows], at=1)
    parts.append(f"{latencies}\n{paragraphs([tables.SPEED_KEY])}")
    if rows := tables.cost(results):
        parts.append(f"{folded_table(rows, at=1)}\n{tables.COST_KEY}")
    parts += [paragraphs(lines(results)) for lines in (tables.problems, tables.remarks, tables.verdicts)]
    return "\n\n".join(filter(None, parts))
