"""Benchmarks as tables on the terminal."""

from tpuctl.bench import tables
from tpuctl.bench.result import SANDBOX_NOTICE, Result
from tpuctl.display.text import table


def as_text(results: list[Result]) -> str:
    parts = [SANDBOX_NOTICE if any(result.sandbox for result in results) else ""]
    rows = tables.speed(results)  # in two, to fit a terminal
    parts.append(table([row[:-3] for row in rows]))
    parts.append(f"{table([[row[0], *row[-3:]] for row in rows])}\n{tables.SPEED_KEY}")
    if rows := tables.cost(results):
        parts.append(f"{table(rows)}\n{tables.COST_KEY}")
    parts += ["\n".join(lines(results)) for lines in (tables.problems, tables.remarks, tables.verdicts)]
    return "\n\n".join(filter(None, parts))
