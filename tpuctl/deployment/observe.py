"""Asking Google and the VM for the state of a deployment, without changing it or its record."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from tpuctl.agent.messages import StatusReport
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Node, Resource, ResourceState
from tpuctl.deployment import service_state, vm_state
from tpuctl.deployment.core import recovery
from tpuctl.deployment.core.deployment import Deployment, ReadOnlyDeployment
from tpuctl.deployment.core.helpers import Helper, is_attended
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import applied
from tpuctl.deployment.tpu import successors
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.deployment.vm_state import VmState
from tpuctl.diagnosis.reading import Diagnosis
from tpuctl.errors import TpuctlError
from tpuctl.state.record import Record, State
from tpuctl.state.service_report import Report

SSH_SECONDS = 10
STATES: dict[ResourceState, State] = {
    ResourceState.QUEUED: "queued",
    ResourceState.PROVISIONING: "provisioning",
    ResourceState.ENDING: "unknown",
    ResourceState.FAILED: "failed",
    ResourceState.PREEMPTED: "preempted",
    ResourceState.DELETING: "deleting",
    ResourceState.UNKNOWN: "unknown",
}


@dataclass(frozen=True)
class Observation:
    state: State
    detail: str | None
    changes: list[Callable[[Record], None]]  # transitions that would bring the record up to date
    node: Node | None = None  # only if the TPU is ACTIVE and wanted
    report: StatusReport | None = None  # only if the VM has answered
    diagnosis: Diagnosis | None = None
    is_locked: bool = False  # a command is changing the deployment
    service: Report | None = None  # only if a service's controller has answered


def observe(deployment: Deployment) -> Observation:
    """Ask Google, then the VM. To log in by OS Login, a key that expires within an hour is imported."""
    view = ReadOnlyDeployment(deployment)
    resource = _furthest_request(view)
    if not (resource and resource.is_alive) and (successor := _successor(view)):
        return Observation(*state_of_successor(successor), view.unsaved)
    state = cloud_state(view, resource)
    if state or not (resource and resource.node):
        return Observation(state or view.record.state, _cloud_detail(view, resource), view.unsaved)
    working = view.is_locked
    is_active = "The controller is RUNNING." if view.record.service else "The TPU is ACTIVE."
    report = service = None
    with Hosts(view, timeout=SSH_SECONDS) as hosts:
        try:
            report = hosts.head.agent.status(vm_state.SECONDS)
            if view.record.service:
                service = Controller(view, hosts.head).catch_up(vm_state.SECONDS)
                vm = service_state.judge(service, working)
            else:
                applied.catch_up(view, hosts.head)
                vm = vm_state.judge(view, hosts, report, working)
        except TpuctlError as error:
            vm = VmState("starting" if working else "unknown", f"{is_active} {error.message}")
    detail = vm.detail
    if view.record.vm_is_behind and not working:
        behind = (
            "Another machine has replaced its TPU from an older recipe. `tpuctl up <id>` restores the last."
        )
        detail = " ".join(filter(None, [detail, behind]))
    if vm.state == "ready" and not detail and view.record.last_error:
        detail = f"It serves, but the `up` in the background failed. {view.record.last_error}"
    return Observation(vm.state, detail, view.unsaved, resource.node, report, vm.diagnosis, working, service)


def _furthest_request(deployment: Deployment) -> Resource | None:
    """Return the deployment's TPU or, of a race that is still open, the request that has got furthest."""

    def progress(found: Resource | None) -> tuple[bool, bool]:
        return bool(found and not found.is_dead), bool(found and found.state is not ResourceState.QUEUED)

    seen = [deployment.refresh(attempt) for attempt in deployment.record.wanted] or [deployment.refresh()]
    return max(seen, key=progress)


def _successor(deployment: Deployment) -> Resource | None:
    if deployment.record.intent == "up":
        with contextlib.suppress(TpuctlError):
            return successors.find(deployment)
    return None


def state_of_successor(successor: Resource) -> tuple[State, str]:
    """Return the state and its detail for a TPU that another machine has requested."""
    detail = f"Another machine has requested {successor.ref.id} for it, which is {successor.detail}."
    return STATES.get(successor.state, "unknown"), detail


def cloud_state(deployment: Deployment, resource: Resource | None) -> State | None:
    """Return the state by Google's word. None for a TPU that is ACTIVE and wanted: only its VM knows."""
    record = deployment.record
    if resource:
        if record.intent == "down":
            return "deleting"
        # Google ends a flex-start TPU at its deadline just as when it preempts one.
        has_expired = resource.is_dead and record.deadline_has_passed(deployment.clock.now())
        return "deleted" if has_expired else STATES.get(resource.state)
    if record.intent == "up" and deployment.is_locked:
        return "queued"  # between two requests
    if any(attempt.outcome == "pending" for attempt in record.open_attempts):
        return "unknown"
    was_preempted = record.state == "preempted" or (record.recovering and is_attended(deployment))
    if record.intent == "up" and was_preempted and not record.wanted:
        return "preempted"
    return "failed" if record.intent == "up" and not record.wanted else "deleted"


def _cloud_detail(deployment: Deployment, resource: Resource | None) -> str | None:
    record = deployment.record
    loss = record.loss
    if record.intent == "down":
        reaping = Helper(deployment, "reaper").is_running and "It is being retried in the background."
        why = loss.reason if loss else record.deletion_reason
        parts = [resource and resource.detail, why, record.last_error, reaping, record.may_live_on]
        return " ".join(str(part) for part in dict.fromkeys(parts) if part) or None
    if resource and resource.is_alive:
        return resource.detail
    failure = resource.failure if resource else None
    what = failure.message if failure else "Google has no TPU for this deployment."
    if resource and resource.state is ResourceState.ENDING:
        return what
    what = loss.reason if loss else what
    if record.service:
        what = f"The controller has ended, and any replica ends when its lease passes. {what}"
    now = deployment.clock.now()
    if loss and loss.kind == "budget":
        return f"{what} `tpuctl down {record.id} --force` clears what is left."
    if record.deadline_has_passed(now):
        over = "" if loss and loss.kind == "lifetime" else f" Its deadline was {rfc3339(record.deadline)}."
        return f"{what}{over} `tpuctl down {record.id} --force` clears what is left."
    if note := ownership_of(deployment).note_when_lost:
        return f"{what} {note}"
    if deployment.is_locked or (is_attended(deployment) and recovery.is_owed_a_tpu(record, now)):
        last_try = f" The last try failed: {record.last_error}" if record.last_error else ""
        return f"{what} A new one is being requested.{last_try}"
    return " ".join(filter(None, [what, record.last_error, f"Run `tpuctl up {record.id}` for a new one."]))
