"""`status`: observe a deployment, record what was seen, and finish what only needs confirming."""

import contextlib
from dataclasses import replace
from datetime import timedelta

from tpuctl import advice
from tpuctl.agent.messages import StatusReport
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Node
from tpuctl.deployment import attach, down, vm_state
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.observe import SSH_SECONDS, Observation, observe
from tpuctl.deployment.serving.serve import confirm_ready, needs_confirming
from tpuctl.deployment.summary import Summary, add_service, cost, price_per_hour, summarise
from tpuctl.deployment.tpu import limits
from tpuctl.errors import ServerError, TpuctlError
from tpuctl.state import transitions
from tpuctl.state.record import State


def status(deployment: Deployment) -> Summary:
    seen = _observe_and_record(deployment)
    if deployment.record.successor and deployment.record.intent == "up" and not seen.node:
        with contextlib.suppress(TpuctlError):
            attach.follow_successor(deployment)
            seen = _observe_and_record(deployment)
    if not seen.node:
        return summarise(deployment, _close_if_gone(deployment, seen.state), seen.detail)
    node = seen.node
    if deployment.record.current and not (seen.is_locked or deployment.record.borrowed_tpu):
        node = limits.sync(deployment, deployment.record.current.ref, node)
    may_act = not seen.is_locked and seen.state != "unknown" and not deployment.record.service
    if may_act and seen.report and needs_confirming(deployment.record, seen.report):
        seen = _confirm_servers(deployment, seen, seen.report)
    if not seen.is_locked and seen.state != "unknown":
        deployment.note_state(seen.state)
    enforced_by = limits.enforced_by(node, seen.report["watchdog"] if seen.report else None)
    deployment.apply(
        transitions.note_limits, limits.expires_at(node) or deployment.record.deadline, enforced_by
    )
    if seen.report:
        limits.note_budget(deployment, node, seen.report["watchdog"])
    if seen.report and deployment.record.idle_limit:
        idle = timedelta(seconds=seen.report["watchdog"].get("idle_seconds") or 0)
        deployment.apply(transitions.note_use, deployment.clock.now() - idle)
    return _summary(deployment, seen, node)


def _observe_and_record(deployment: Deployment) -> Observation:
    seen = observe(deployment)
    for change in seen.changes:
        deployment.apply(change)
    return seen


def _close_if_gone(deployment: Deployment, state: State) -> State:
    """Finish a `down --async` of which only the record is left, and return the state after that."""
    if state != "deleted" or deployment.record.intent != "down":
        return state
    with contextlib.suppress(TpuctlError):
        down.down(deployment, wait=False, timeout=0)
    return deployment.record.state


def _confirm_servers(deployment: Deployment, seen: Observation, report: StatusReport) -> Observation:
    """Send a first request to servers that became healthy with no command watching, and observe again."""
    with Hosts(deployment, timeout=SSH_SECONDS) as hosts:
        try:
            confirm_ready(deployment, hosts.head, report)
        except ServerError as error:
            failed = vm_state.unanswered(deployment.record, hosts.head, report, error)
            return replace(seen, state=failed.state, detail=failed.detail, diagnosis=failed.diagnosis)
        except TpuctlError as error:
            return replace(seen, state="unknown", detail=f"The TPU is ACTIVE. {error.message}")
    return seen if seen.state == "ready" else _observe_and_record(deployment)


def _summary(deployment: Deployment, seen: Observation, node: Node) -> Summary:
    summary = summarise(deployment, seen.state, seen.detail)
    summary.expires_at = rfc3339(limits.expires_at(node))
    if not deployment.record.service:
        summary.cost = cost(deployment, price_per_hour(deployment))
    if seen.service:
        add_service(summary, deployment, seen.service)
    if found := seen.diagnosis:
        hint = found.hint and advice.addressed(found.hint, summary.id)
        summary.diagnosis = replace(found, hint=hint).to_json()
    if report := seen.report:
        summary.disk = report["disk"]
        summary.jobs = report["jobs"]
        if report["servers"]:
            summary.healthy = all(server["healthy"] for server in report["servers"].values())
        if (idle := report["watchdog"].get("idle_seconds")) is not None:
            summary.idle_seconds = int(idle)
    return summary
