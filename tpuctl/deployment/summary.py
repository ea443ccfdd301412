"""A deployment as the JSON document of its commands."""

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from tpuctl import advice
from tpuctl.clock import rfc3339
from tpuctl.deployment import guarding, service_state
from tpuctl.deployment.core import spending
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import tunnel
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import gateway
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.preflight.prices import Prices
from tpuctl.recipe.accelerators import hosts_of
from tpuctl.state.record import Attempt, State
from tpuctl.state.service_report import Report


@dataclass
class Summary:
    """The JSON document of `up`, `tunnel`, `status` and `list`. Keys may be added, never renamed."""

    name: str
    id: str
    state: State
    project: str
    zone: str | None
    accelerator: str
    url: str | None
    models: list[str]
    expires_at: str | None
    sandbox: bool
    created_at: str | None
    enforced_by: str = "unknown"
    capacity: str | None = None
    hosts: int = 1
    owner: str | None = None
    local: bool = True  # whether this machine has a record of it
    detail: str | None = None
    healthy: bool | None = None
    idle_seconds: int | None = None
    tunnel: str | None = None
    exposed_url: str | None = None
    diagnosis: dict[str, Any] | None = None
    cost: dict[str, Any] | None = None
    budget: dict[str, Any] | None = None
    disk: dict[str, int] | None = None
    recovery: str | None = None  # `on` or `off` on this machine, under tpu.on_preempt: recreate
    recovery_detail: str | None = None
    jobs: list[str] | None = None  # of any machine, that run on the VM or wait there
    resolved: dict[str, Any] = field(default_factory=dict)
    replicas: list[dict[str, Any]] | None = None  # None unless it is a service
    service: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summarise(deployment: Deployment, state: State | None = None, detail: str | None = None) -> Summary:
    """Return a summary from this machine's record and tunnel alone."""
    record = deployment.record
    state = state or record.state
    link = tunnel.running(deployment)
    recovery, recovery_detail = guarding.state_of(deployment)
    return Summary(
        name=record.name,
        id=record.id,
        state=state,
        project=record.project,
        zone=record.zone,
        accelerator=record.accelerator,
        url=link.url if link else None,
        models=record.served_names,
        expires_at=rfc3339(record.deadline),
        sandbox=record.sandbox,
        created_at=rfc3339(record.created_at),
        enforced_by=record.enforced_by or "unknown",
        capacity=record.current.capacity if record.current and not record.service else None,
        hosts=hosts_of(record.accelerator),
        owner=record.owner,
        detail=detail and advice.addressed(detail, record.id),
        recovery=recovery,
        recovery_detail=recovery_detail,
        tunnel=link.status if link else None,
        exposed_url=None if state in ("deleted", "deleting", "preempted") else gateway.public_url(record),
        resolved={key: pin.value for key, pin in record.pins.items()},
        budget={"dollars": record.budget, "ends_at": rfc3339(record.budget_ends_at)}
        if record.budget
        else None,
        replicas=[] if record.service else None,
    )


def add_service(summary: Summary, deployment: Deployment, report: Report) -> None:
    """Complete a service's summary with what its controller says."""
    summary.replicas = [replica.model_dump(mode="json") for replica in report.replicas]
    summary.service = service_state.as_json(report)
    summary.healthy = bool(report.ready) if report.target and report.loop_runs else None
    if deployment.record.has_recipe:
        summary.cost = cost(deployment, service_state.price_per_hour(deployment, report))
    if failure := report.failure:
        summary.diagnosis = {key: failure[key] for key in ("cause", "message", "log")}
        summary.diagnosis["hint"] = failure["hint"] and advice.addressed(failure["hint"], summary.id)


def cost(deployment: Deployment, per_hour: float | None) -> dict[str, Any]:
    so_far = 0 if deployment.platform.is_free else list_price_so_far(deployment)
    return {"currency": "USD", "per_hour": per_hour, "so_far": so_far}


def list_price_so_far(deployment: Deployment) -> float | None:
    """Return what it has cost or, in the sandbox, would have. None if that is unknown."""
    record = deployment.record
    if record.borrowed_tpu or not record.has_recipe or spending.lacks_its_replicas(record):
        return None
    try:
        prices = Prices(deployment.context.prices_file)
    except UsageError:  # `price_per_hour` and `cost` say why
        return None
    return spending.total(spending.charges(record, prices, deployment.clock.now()))


def price_per_hour(deployment: Deployment, attempt: Attempt | None = None) -> float | None:
    """Return the list price of one of the deployment's TPUs, of its present one, or of all of a service."""
    record = deployment.record
    context = deployment.context
    if deployment.platform.is_free:
        return 0
    if record.service:
        with contextlib.suppress(TpuctlError), Hosts(deployment) as hosts:
            report = Controller(deployment, hosts.head).require_report()
            return service_state.price_per_hour(deployment, report)
        return None
    if not (attempt := attempt or record.current):
        return None
    try:
        return Prices(context.prices_file).per_hour(record.accelerator, attempt.zone, attempt.capacity)
    except UsageError as error:
        context.warn(error.message)
        return None
