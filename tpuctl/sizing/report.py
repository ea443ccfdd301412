"""A measuring search's HTML report: cost against latency, with estimates and measurements apart."""

from tpuctl.bench import charts
from tpuctl.bench.charts import Dot
from tpuctl.bench.report import templates
from tpuctl.bench.result import SANDBOX_NOTICE
from tpuctl.bench.tables import number
from tpuctl.sizing.answer import Answer
from tpuctl.sizing.search import Findings, outcome

_DEAREST = 4  # times the cheapest that meets the targets. Dearer dots would squeeze the rest
_SLOWEST = 4  # times a target, for the same reason


def page(model: str, answer: Answer, findings: Findings, recipe: str | None, is_sandbox: bool) -> str:
    plots = [_plot(answer, findings, name, limit * 1000) for name, limit in answer.goal.targets.items()]
    trials = [["Trial", "Runs", "Outcome"]]
    trials += [
        [f"{n}. {one.title}", str(len(trial.runs)), outcome(trial)]
        for n, (one, trial) in enumerate(findings.trials, 1)
    ]
    return (
        templates("tpuctl.sizing")
        .get_template("sizing.html")
        .render(
            title=f"Sizing {model}",
            answer=answer,
            plots=[_plot(answer, findings, "mean_tpot", None), *plots],
            trials=trials,
            recipe=recipe,
            sandbox_notice=SANDBOX_NOTICE if is_sandbox else None,
        )
    )


def _plot(answer: Answer, findings: Findings, name: str, target: float | None) -> str:
    """Draw each paced run at the cost of enough replicas of its rate. Only TPOT has estimates."""
    groups: dict[str, list[Dot]] = {"estimate": [], "missed": [], "met": []}
    for entry in answer.entries if not target else []:
        if not entry.is_measured:
            groups["estimate"].append(Dot(entry.dollars, entry.tpot_ms, f"Estimate: {entry.how}"))
    for one, trial in findings.trials:
        for run in trial.runs:
            if run.rate != "inf" and one.goal.replicas(run.rate) and (value := run.figures.get(f"{name}_ms")):
                title = f"Measured: {one.title}, {number(value)} ms at {run.rate:g} requests a second each"
                groups["missed" if run.missed_targets else "met"].append(
                    Dot(one.dollars_a_month(run.rate), value, title)
                )
    cheapest = min((dot.x for dot in groups["met"]), default=None)
    slowest = target * _SLOWEST if target and cheapest else float("inf")
    shown = {
        kind: [dot for dot in dots if dot.x <= (cheapest or dot.x) * _DEAREST and dot.y <= slowest]
        for kind, dots in groups.items()
    }
    return charts.scatter(shown, "Dollars a month", f"{name.replace('_', ' ')} (ms)", target)
