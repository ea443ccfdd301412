"""`status --watch`: one view that is redrawn on a terminal, and a line for each reading elsewhere."""

import os
import sys
from collections.abc import Iterator

from tpuctl.cli.session import Session
from tpuctl.cli.status_text import service_tables, status_rows
from tpuctl.clock import rfc3339
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.summary import Summary
from tpuctl.deployment.watch import Reading, readings, service_readings
from tpuctl.display import output
from tpuctl.display.text import table

_OF_A_SERVICE = ("name", "sandbox", "state", "replicas", "revision", "requests", "cost")


def watch(session: Session, deployment: Deployment, interval: float) -> None:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        for summary, load in _views(deployment, interval):
            rows = {**status_rows(session, deployment, summary), **load}
            shown = ("state", "replicas", *(load or ["requests"]), "disk", "cost")
            parts = [f"{key}: {rows[key]}" for key in shown if key in rows]
            parts += [f"{one['name']}: {one['state']}" for one in summary.replicas or []]
            parts += [f"last: {one['reason']}" for one in (summary.service or {}).get("decisions", [])[-1:]]
            tag = " [sandbox]" if summary.sandbox else ""
            output.out(f"{rfc3339(session.context.clock.now())}{tag} {' '.join(' | '.join(parts).split())}")
        return
    with output.redrawn() as draw:
        for summary, load in _views(deployment, interval):
            rows = {**status_rows(session, deployment, summary), **load}
            if summary.service:  # the top of the screen is what stays in view
                rows = {key: rows[key] for key in _OF_A_SERVICE if key in rows}
                summary.service["decisions"].reverse()
            text = "\n\n".join(
                [table([[key, value] for key, value in rows.items()]), *service_tables(summary)]
            )
            draw(f"{text}\n\nEvery {interval:g}s. Ctrl-C leaves it running.")


def _views(deployment: Deployment, interval: float) -> Iterator[tuple[Summary, dict[str, str]]]:
    if deployment.record.service:
        return ((summary, {}) for summary in service_readings(deployment, interval))
    return ((reading.summary, _load(reading)) for reading in readings(deployment, interval))


def _load(reading: Reading) -> dict[str, str]:
    def count(value: float | None) -> str:
        return "?" if value is None else f"{value:,.0f}"

    hbm = "unknown"
    if reading.hbm:
        used = reading.hbm["used_bytes"] / 2**30
        total = reading.hbm["total_bytes"] / 2**30
        hbm = f"{used:.1f} of {total:.1f} GiB{'' if reading.hbm['live'] else ', at start-up'}"
    return {
        "requests": f"{count(reading.running)} running, {count(reading.waiting)} waiting",
        "tokens/s": f"{count(reading.output_per_second)} out, {count(reading.input_per_second)} in",
        "KV cache": "unknown" if reading.kv_cache is None else f"{reading.kv_cache:.0%} used",
        "HBM": hbm,
    }
