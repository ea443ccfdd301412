"""A deployment's status, as the rows of a table."""

from datetime import datetime
from typing import TYPE_CHECKING

from tpuctl.cli.session import Session
from tpuctl.clock import rfc3339, span
from tpuctl.display.text import table, wrapped_table

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.deployment.summary import Summary

_RECOVERY = {"on": "on: a preempted TPU is replaced", "off": "off: this machine replaces no preempted TPU."}


def status_rows(session: Session, deployment: "Deployment", summary: "Summary") -> dict[str, str]:
    from tpuctl import paths
    from tpuctl.deployment.serving.setup import FROZEN_FILE
    from tpuctl.jobs.record import JobStore

    frozen = deployment.folder / FROZEN_FILE
    disk = summary.disk
    losses = [one.end for one in deployment.record.resources if one.end and one.end.kind == "preempted"]
    jobs = dict.fromkeys([*JobStore(paths.home()).uncollected_on(summary.id), *(summary.jobs or [])])
    rows = {
        "name": f"{summary.name} (id {summary.id})",
        "sandbox": summary.sandbox and "yes: no Google Cloud, no TPU and no cost",
        "state": f"{summary.state}: {summary.detail}" if summary.detail else summary.state,
        "health": summary.healthy is not None and ("answering" if summary.healthy else "not answering"),
        "tpu": f"{summary.accelerator} in {summary.zone}, project {summary.project}",
        "capacity": summary.capacity,
        **_service_rows(summary),
        "preempted": losses and f"{len(losses)} so far, the last at {rfc3339(losses[-1].at)}",
        "age": age(summary, session.context.clock.now()),
        "limits": _limits(summary, deployment.record.idle_limit, session.context.clock.now()),
        "recovery": summary.recovery
        and " ".join(filter(None, [_RECOVERY[summary.recovery], summary.recovery_detail])),
        "cost": _in_the_sandbox(deployment) if summary.sandbox else _cost(summary),
        "disk": disk
        and summary.replicas is None
        and f"{disk['free_bytes'] >> 30} of {disk['total_bytes'] >> 30} GiB free",
        "models": ", ".join(summary.models),
        "url": f"{summary.url} ({summary.tunnel})"
        if summary.url
        else summary.healthy and f"none; run `tpuctl tunnel {summary.id}`",
        "exposed": summary.exposed_url,
        "jobs": ", ".join(f"{job} (not collected)" for job in jobs),
        "packages": frozen.exists() and str(frozen),
    }
    return {key: str(value) for key, value in rows.items() if value}


def _service_rows(summary: "Summary") -> dict[str, str | None]:
    if summary.replicas is None:
        return {}
    rows: dict[str, str | None] = {
        "tpu": summary.accelerator,
        "controller": f"in {summary.zone}, project {summary.project}",
    }
    if service := summary.service:
        ready = sum(replica["state"] == "ready" for replica in summary.replicas)
        bounds = f" ({service['min']} to {service['max']})" if service["min"] < service["max"] else ""
        rows["replicas"] = f"{ready} ready, {service['target']} wanted{bounds}"
        if not service["loop_runs"]:
            rows["replicas"] = f"as the loop last saw them: {rows['replicas']}"
        rows["revision"] = service["serving_revision"] and str(service["serving_revision"])
        if service["under_way"] is not None:
            rows["requests"] = f"{service['under_way']} under way, {service['held']} held"
    return rows


def service_tables(summary: "Summary") -> list[str]:
    """Return a service's replicas and its latest decisions."""
    tables = []
    if summary.replicas:
        keys = ("name", "state", "zone", "capacity", "revision", "requests", "detail")
        cells = [
            [" ".join(str("" if one[key] is None else one[key]).split()) for key in keys]
            for one in summary.replicas
        ]
        tables.append(table([["REPLICA", *(key.upper() for key in keys[1:-1]), ""], *cells]))
    if decisions := (summary.service or {}).get("decisions"):
        rows = [[one["time"], one["kind"], " ".join(one["reason"].split())] for one in decisions]
        tables.append(wrapped_table([["TIME", "EVENT", "WHAT"], *rows]))
    return tables


def _in_the_sandbox(deployment: "Deployment") -> str:
    from tpuctl.deployment.summary import list_price_so_far

    dollars = list_price_so_far(deployment)
    return "none" if dollars is None else f"none; on Google Cloud it would be about ${dollars:,.2f} so far"


def _cost(summary: "Summary") -> str | None:
    if not summary.cost:
        return None
    so_far, per_hour = summary.cost["so_far"], summary.cost["per_hour"]
    parts = [] if so_far is None else [f"about ${so_far:,.2f} so far"]
    parts += [] if per_hour is None else [f"${per_hour:,.2f} an hour"]
    return ", at ".join(parts) or "unknown"


def _limits(summary: "Summary", idle: int | None, now: datetime) -> str | None:
    parts = []
    if summary.expires_at:
        left = (datetime.fromisoformat(summary.expires_at) - now).total_seconds()
        parts.append(f"{span(max(left, 0))} left, until {summary.expires_at}")
    if budget := summary.budget:
        until = f", spent at about {budget['ends_at']}" if budget["ends_at"] else ""
        parts.append(f"a budget of ${budget['dollars']:,.2f}{until}")
    if idle:
        so_far = "in use" if summary.idle_seconds is None else f"{span(summary.idle_seconds)} so far"
        parts.append(f"{span(idle)} idle ({so_far})")
    if summary.state == "deleted" or (not parts and summary.enforced_by == "unknown"):
        return None
    return f"{'; '.join(parts)}; enforced by: {summary.enforced_by}" if parts else "none"


def age(summary: "Summary", now: datetime) -> str:
    if not summary.created_at:
        return "-"
    return span((now - datetime.fromisoformat(summary.created_at)).total_seconds())
