"""What state a deployment is in."""

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from tpuctl.agent.protocol import Json
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Resource, ResourceState
from tpuctl.errors import ServerError, TpuctlError
from tpuctl.lifecycle import down, limits, tunnel
from tpuctl.lifecycle.deployment import Deployment
from tpuctl.lifecycle.helpers import Helper, is_in_hand
from tpuctl.lifecycle.logs import LogSource
from tpuctl.lifecycle.serve import confirm_ready
from tpuctl.lifecycle.up import why_not_recreate
from tpuctl.lifecycle.vm import Fleet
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
    enforced_by: str = "unknown"
    capacity: str | None = None
    owner: str | None = None
    local: bool = True  # whether this machine has a record of it
    detail: str | None = None
    healthy: bool | None = None
    idle_seconds: int | None = None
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
        expires_at=rfc3339(record.deadline),
        sandbox=record.sandbox,
        created_at=rfc3339(record.created_at),
        enforced_by=record.enforced_by or "unknown",
        capacity=record.current.capacity if record.current else None,
        owner=record.owner,
        detail=detail,
        tunnel=("connected" if link.connected else "reconnecting") if link else None,
        resolved={key: pin.value for key, pin in record.pins.items()},
    )


def status(deployment: Deployment) -> Summary:
    """Ask the cloud, then the VM."""
    # Of a race that is still open, the request that has got furthest.
    seen = [deployment.look(attempt) for attempt in deployment.record.contenders] or [deployment.look()]
    resource = max(
        seen,
        key=lambda found: (
            bool(found and not found.is_dead),
            bool(found and found.state is not ResourceState.QUEUED),
        ),
    )
    state = cloud_state(deployment, resource)
    if state or not (resource and resource.node):
        if state == "deleted" and deployment.record.intent == "down":
            with contextlib.suppress(TpuctlError):
                down.down(deployment, wait=False, timeout=0)  # only the record is left of a `down --async`
            state = deployment.record.state
        return summarise(deployment, state, _cloud_detail(deployment, resource))
    report = None
    with Fleet(deployment, timeout=_SSH_SECONDS) as fleet:
        working = is_held(deployment.lock_file)
        try:
            report = fleet.head.call("status", timeout=2 * _SSH_SECONDS)
            if not working:
                confirm_ready(deployment, fleet.head, report)
            state, detail = _vm_state(deployment.record, report, working)
        except ServerError as error:
            state, detail = "failed", f"server: {error.message}"
        except TpuctlError as error:
            state, detail = "starting" if working else "unknown", f"The TPU is ACTIVE. {error.message}"
    if not working and state != "unknown":
        deployment.note_state(state)
    with deployment.edit() as record:
        record.deadline = limits.expires_at(resource.node) or record.deadline
        record.enforced_by = limits.enforced_by(resource.node, report["watchdog"] if report else None)
    summary = summarise(deployment, state, detail)
    summary.expires_at = rfc3339(limits.expires_at(resource.node))
    if report and report["servers"]:
        summary.healthy = all(server["healthy"] for server in report["servers"].values())
    if report and (idle := report["watchdog"].get("idle_seconds")) is not None:
        summary.idle_seconds = int(idle)
    return summary


def cloud_state(deployment: Deployment, resource: Resource | None) -> State | None:
    """None when the TPU is ACTIVE and wanted, so that only the VM knows more."""
    record = deployment.record
    if resource:
        if record.intent == "down":
            return "deleting"
        return "deleted" if resource.is_dead and _has_expired(deployment) else _STATES.get(resource.state)
    if record.intent == "up" and is_held(deployment.lock_file):
        return "queued"  # between two requests
    if any(attempt.outcome == "pending" for attempt in record.open_attempts):
        return "unknown"
    return "failed" if record.intent == "up" and not record.contenders else "deleted"


def _has_expired(deployment: Deployment) -> bool:
    """Google ends a flex-start TPU in the same way at its limit as when it preempts it."""
    deadline = deployment.record.deadline
    return bool(deadline and deadline <= deployment.context.clock.now())


def _cloud_detail(deployment: Deployment, resource: Resource | None) -> str | None:
    record = deployment.record
    if record.intent == "down":
        reaping = Helper(deployment, "reaper").is_running and "It is being retried in the background."
        return (
            " ".join(str(part) for part in (resource and resource.detail, record.last_error, reaping) if part)
            or None
        )
    if resource and not resource.is_dead:
        return resource.detail
    if _has_expired(deployment):
        return f"Its lifetime ended at {rfc3339(record.deadline)}. `tpuctl down` clears what is left."
    what = (
        resource.failure.message
        if resource and resource.failure
        else "Google has no TPU for this deployment."
    )
    if is_in_hand(deployment) and (
        is_held(deployment.lock_file) or (resource and not why_not_recreate(deployment))
    ):
        return f"{what} A new one is being requested."
    return " ".join(filter(None, [what, record.last_error, "Run `tpuctl up` for a new one."]))


def _vm_state(record: Record, report: Json, working: bool) -> tuple[State, str | None]:
    tasks = [
        (LogSource(group, name).label, task)
        for group in ("steps", "servers")
        for name, task in report[group].items()
    ]
    verified = [server.verified_run for server in record.servers]
    for label, task in tasks:
        if task["status"] == "failed":
            return "failed", f"{label}: {task['error']['message']}"
    for label, task in tasks:
        if task["status"] == "lost":
            return "failed", f"{label}: it ended without a word, as after a reboot. `tpuctl up` repairs that."
        if task["status"] == "running" and not (task.get("healthy") and task["run"] in verified):
            if task["run"] in verified and not task.get("recovering"):
                return "failed", "server: it runs, but no longer answers its health check."
            return "starting", f"{label}: {task.get('detail') or 'running'}"
    servers = report["servers"].values()
    if not working and any(server["status"] == "stopped" for server in servers):
        return "stopped", "The TPU is still billing."
    if report["steps"] and sum(server["healthy"] for server in servers) == len(record.effective["serve"]):
        crashes = sum(server.get("crashes", 0) for server in servers)
        return (
            "ready",
            f"The server was restarted after {crashes} crash(es); see `tpuctl logs`." if crashes else None,
        )
    return "starting", None if working else "No command is working on it. `tpuctl up` resumes."
