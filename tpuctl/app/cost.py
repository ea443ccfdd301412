"""`cost`: what this machine's deployments have cost, ended ones too, in the groups that are asked for."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import Any

from tpuctl.app.app import App
from tpuctl.deployment.core import spending
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.spending import Charge
from tpuctl.deployment.status import status
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.preflight.prices import Prices
from tpuctl.state.record import Record

_LABEL = "label:"


def report(app: App, name: str | None, by: Sequence[str], since: date | None) -> dict[str, Any]:
    """Return the command's JSON document. The sandbox's deployments are never added to real ones."""
    for one in by:
        if one not in ("deployment", "service", "day") and not (one.startswith(_LABEL) and one != _LABEL):
            raise UsageError(
                f"Costs cannot be grouped by {one!r}.", "Use deployment, service, day or label:KEY."
            )
    prices = Prices(app.context.prices_file)
    groups: dict[tuple[tuple[str, str], ...], list[Charge]] = defaultdict(list)
    for record in _chosen(app, name):
        record = _brought_up_to_date(app, record)
        if spending.lacks_its_replicas(record):
            app.warn(f"The replicas of {record.name} are left out: this machine never read their hours.")
        for charge in spending.charges(record, prices, app.context.clock.now()):
            if not since or charge.day >= since:
                groups[tuple(cell for one in by for cell in _cells(one, record, charge))].append(charge)
    everything = [charge for group in groups.values() for charge in group]
    return {
        "rows": [{**dict(key), **_sums(group)} for key, group in sorted(groups.items())],
        "total": _sums(everything),
        "currency": "USD",
        "basis": "estimate from list prices",
        "sandbox": app.sandbox,
    }


def columns(by: Sequence[str]) -> list[str]:
    """Return the keys of a row."""
    named = [key for one in by for key in (["deployment", "id"] if one == "deployment" else [one])]
    return [*named, "tpu_hours", "dollars", "unpriced_hours"]


def _chosen(app: App, name: str | None) -> list[Record]:
    store = app.context.store
    records = [*store.archived(), *store.all()]
    if name:
        records = [record for record in records if name in (record.name, record.id)] or [store.choose(name)]
        app.sandbox = app.sandbox or all(record.sandbox for record in records)
    chosen = [record for record in records if record.sandbox == app.sandbox]
    if records and not (chosen or app.sandbox):
        app.say("For what the sandbox's deployments would have cost, add --sandbox.")
    return chosen


def _brought_up_to_date(app: App, record: Record) -> Record:
    if record.state == "deleted":
        return record
    deployment = Deployment(app.context, record)
    try:
        status(deployment)
    except TpuctlError as error:
        app.warn(f"{record.name} is counted as if it still ran. {error.message}")
    return deployment.record


def _cells(group: str, record: Record, charge: Charge) -> list[tuple[str, str]]:
    if group == "deployment":
        return [("deployment", record.name), ("id", record.id)]
    if group == "service":
        return [("service", record.name if record.service else "")]
    if group == "day":
        return [("day", charge.day.isoformat())]
    labels = record.effective_json["tpu"].get("labels") or {}
    return [(group, labels.get(group.removeprefix(_LABEL), ""))]


def _sums(charges: list[Charge]) -> dict[str, float]:
    return {
        "tpu_hours": round(sum(one.seconds for one in charges if one.is_a_tpu) / 3600, 2),
        "dollars": round(sum(one.dollars or 0 for one in charges), 2),
        "unpriced_hours": round(sum(one.seconds for one in charges if one.dollars is None) / 3600, 4),
    }
