"""What state deployments are in."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from tpuctl.agent.protocol import Json
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Resource, ResourceState, Target
from tpuctl.errors import TpuctlError
from tpuctl.lifecycle import down, tunnel
from tpuctl.lifecycle.context import Context
from tpuctl.lifecycle.deployment import Deployment
from tpuctl.lifecycle.logs import LogSource
from tpuctl.lifecycle.vm import Vm
from tpuctl.state.files import is_held
from tpuctl.state.record import Record, State

_SSH_SECONDS = 10
_STATES: dict[ResourceState, State] = {
    ResourceState.QUEUED: "queued",
    ResourceState.PROVISIONING: "provisioning",
    ResourceState.FAILED: "failed",
    ResourceState.PREEMPTED: "preempted",
    ResourceState.DELETING: "deleting",
    ResourceState.UNKNOWN: "unknown",
}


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
    detail: str | None = None
    healthy: bool | None = None
    tunnel: str | None = None
    resolved: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summarise(deployment: Deployment, state: State | None = None, detail: str | None = None) -> Summary:
    """From this machine alone."""
    record, link = deployment.record, tunnel.running(deployment)
    return Summary(
        name=record.name,
        id=record.id,
        state=state or record.state,
        project=record.project,
        zone=record.zone,
        accelerator=record.accelerator,
        url=link.url if link else None,
        models=[server["name"] or server["model"] for server in record.effective["serve"]],
        expires_at=None,
        sandbox=record.sandbox,
        created_at=rfc3339(record.created_at),
        detail=detail,
        tunnel=("connected" if link.connected else "reconnecting") if link else None,
        resolved={key: pin.value for key, pin in record.pins.items()},
    )


def status(deployment: Deployment) -> Summary:
    """Ask the cloud, then the VM."""
    resource = deployment.look()
    if state := _cloud_state(deployment.record, resource):
        if state == "deleted" and deployment.record.intent == "down":
            down.down(deployment)  # only the record is left of a `down --async`
        return summarise(deployment, state, _cloud_detail(deployment.record, resource))
    vm = Vm(deployment, 0, timeout=_SSH_SECONDS)
    try:
        report = vm.call("status", timeout=2 * _SSH_SECONDS)
    except TpuctlError as error:
        booting = not deployment.record.ready_at and is_held(deployment.lock_file)
        return summarise(
            deployment, "starting" if booting else "unknown", f"The TPU is ACTIVE. {error.message}"
        )
    finally:
        vm.close()
    working = is_held(deployment.lock_file)
    state, detail = _vm_state(deployment.record, report, working)
    if not working and state != "ready":
        deployment.note_state(state)
    summary = summarise(deployment, state, detail)
    summary.healthy = (
        all(server["healthy"] for server in report["servers"].values()) if report["servers"] else None
    )
    return summary


def list_all(context: Context) -> tuple[list[Summary], list[str]]:
    """Every deployment and what could not be read. One listing for each project, and no SSH."""
    by_target: dict[Target, list[Record]] = defaultdict(list)
    for record in context.store.live():
        by_target[record.target].append(record)
    summaries: list[Summary] = []
    unreachable: list[str] = []
    for target, records in by_target.items():
        try:
            listing = context.cloud(target).list_all()
        except TpuctlError as error:
            context.warn(f"Cannot read project {target.project}. {error.message} {error.hint or ''}".strip())
            listing = None
        unreachable += (
            listing.unreachable if listing else [record.zone or target.project for record in records]
        )
        resources = {resource.ref: resource for resource in listing.resources} if listing else {}
        for record in records:
            resource = resources.get(record.open_attempts[-1].ref) if record.open_attempts else None
            state = _cloud_state(record, resource) or _last_seen(record)
            if not resource and (not listing or record.zone in listing.unreachable):
                state = "unknown"
            summaries.append(
                summarise(Deployment(context, record), state, resource.detail if resource else None)
            )
    return summaries, sorted(set(unreachable))


def _last_seen(record: Record) -> State:
    return "starting" if record.state in ("queued", "provisioning") else record.state


def _cloud_state(record: Record, resource: Resource | None) -> State | None:
    """None when the TPU is ACTIVE and wanted, so that only the VM knows more."""
    if resource is None:
        unsettled = any(attempt.outcome == "pending" for attempt in record.open_attempts)
        return "unknown" if unsettled or (record.intent == "up" and not record.resources) else "deleted"
    return "deleting" if record.intent == "down" else _STATES.get(resource.state)


def _cloud_detail(record: Record, resource: Resource | None) -> str | None:
    if resource:
        return resource.failure.message if resource.failure else resource.detail
    return None if record.intent == "down" else "Google has no TPU for this deployment."


def _vm_state(record: Record, report: Json, working: bool) -> tuple[State, str | None]:
    tasks = [
        (LogSource(group, name).label, task)
        for group in ("steps", "servers")
        for name, task in report[group].items()
    ]
    for label, task in tasks:
        if task["status"] == "failed":
            return "failed", f"{label}: {task['error']['message']}"
    for label, task in tasks:
        if task["status"] == "lost":
            return "failed", f"{label}: it ended without a word, as after a reboot. `tpuctl up` repairs that."
        if task["status"] == "running" and not task.get("healthy"):
            if task["run"] in [server.verified_run for server in record.servers]:
                return "failed", "server: it runs, but no longer answers its health check."
            return "starting", f"{label}: {task.get('detail') or 'running'}"
    servers = report["servers"].values()
    if not working and any(server["status"] == "stopped" for server in servers):
        return "stopped", "The TPU is still billing."
    if report["steps"] and sum(server["healthy"] for server in servers) == len(record.effective["serve"]):
        return "ready", None
    return "starting", None if working else "No command is working on it. `tpuctl up` resumes."
