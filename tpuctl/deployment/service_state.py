"""What the report of a controller says about its service: the state, and the keys of its JSON."""

from typing import Any

from tpuctl.clock import rfc3339
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.vm_state import VmState
from tpuctl.errors import UsageError
from tpuctl.preflight.prices import Prices
from tpuctl.state.service_report import Report

_DECISIONS_SHOWN = 5


def judge(report: Report | None, working: bool) -> VmState:
    if not report:
        return VmState(
            "starting", None if working else "Its controller is not set up. `tpuctl up <id>` resumes."
        )
    why = report.failure["message"].replace("\n", " ") if report.failure else ""
    if not report.loop_runs:
        return VmState(
            "unknown",
            "The loop is not running, so the replicas end themselves when their leases pass. "
            "`tpuctl up <id>` starts it, and `tpuctl logs <id> --step controller` may say why.",
        )
    if report.seen_at and report.under_way is None:
        return VmState("failed", "HAProxy does not answer. `tpuctl logs <id> --step access` may say why.")
    if report.is_halted:
        halted = f"It buys no more TPUs until `tpuctl up <id>`, since they keep failing. {why}"
        return VmState("ready" if report.ready else "failed", halted)
    notes = []
    if report.update_failed:
        notes.append(f"Revision {report.revision} failed, and {report.serving} serves on. {why}")
    elif report.serving not in (None, report.revision):
        notes.append(f"Revision {report.revision} is {'being' if report.target else 'yet to be'} tried.")
    elif why:
        notes.append(f"A replica failed, and another will be tried. {why}")
    if report.ready < report.target:
        notes.append(f"{report.ready} of {report.target} replicas are ready. {report.shortage or ''}".strip())
    is_at_rest = bool(report.serving and not report.target)
    if is_at_rest:
        may_wake = report.applied["effective"]["service"]["replicas"]["max"]
        notes.append("It has no replica, and a request wakes it." if may_wake else "It is scaled to 0.")
    return VmState("ready" if report.ready or is_at_rest else "starting", " ".join(notes) or None)


def as_json(report: Report) -> dict[str, Any]:
    """Return the `service` of a summary."""
    return {
        **report.applied["effective"]["service"]["replicas"],
        **report.model_dump(
            include={"target", "under_way", "held", "revision", "update_failed", "loop_runs"}
        ),
        "serving_revision": report.serving,
        "halted": report.is_halted,
        "seen_at": rfc3339(report.seen_at),
        "decisions": [
            {"time": rfc3339(event.at), "kind": event.kind, "reason": event.reason}
            for event in sorted(report.events, key=lambda event: event.at)[-_DECISIONS_SHOWN:]
        ],
    }


def price_per_hour(deployment: Deployment, report: Report) -> float | None:
    """Return the list price of the controller and the replicas that run."""
    service = deployment.record.effective.service
    if deployment.platform.is_free:
        return 0
    try:
        prices = Prices(deployment.context.prices_file)
    except UsageError as error:
        deployment.context.warn(error.message)
        return None
    running = [one for one in report.replicas if one.state not in ("queued", "provisioning")]
    controller = service and prices.of_controller(service.controller.machine)
    now = [prices.per_hour(one.accelerator, one.zone, one.capacity) for one in running]
    return round(controller + sum(filter(None, now)), 2) if controller and None not in now else None
