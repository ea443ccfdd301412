"""The recipe that the VM was last given. Any machine can change it, so a record is only its cache."""

import contextlib

from tpuctl.agent.protocol import Json
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import crashes
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.tpu import limits
from tpuctl.errors import OvertakenError, TpuctlError, UsageError
from tpuctl.plan.plan import Plan
from tpuctl.state import transitions
from tpuctl.state.record import Record

_GLANCE_SECONDS = 5


def pull(deployment: Deployment, head: Vm | None = None) -> Json | None:
    """Take the limits from the node and the recipe from the VM, and return the latter. It needs the lock.

    Without `head`, what does not answer is left for the command's own work to report.
    """
    if head:
        return _pull(deployment, head)
    if deployment.record.ready_at and deployment.record.hosts:
        with contextlib.suppress(TpuctlError), Hosts(deployment, timeout=_GLANCE_SECONDS) as hosts:
            return _pull(deployment, hosts.head)
    return None


def pull_to_change(deployment: Deployment, head: Vm | None = None) -> None:
    """Like `pull`, for a command that starts from that recipe. Raise if it would undo a part of it."""
    applied = pull(deployment, head)
    require_the_same_uploads(deployment.record, applied)


def require_the_same_uploads(record: Record, applied: Json | None) -> None:
    if applied and _sent_from_here(record.with_applied(applied)) != _sent_from_here(record):
        raise UsageError(
            f"{record.name} last got other `secrets` or `install.files` than this machine's, "
            "and this would undo that.",
            f"`tpuctl attach {record.id}` takes them over, and lets this machine send those that it has.",
        )


def catch_up(deployment: Deployment, head: Vm, mark: str | None = None) -> str | None:
    """Without the lock, take in the VM's recipe and crashes. Return the mark to give next time.

    The mark changes with the limits too, which are then the caller's to take from the node.
    """
    is_unlocked = not deployment.is_locked
    before = deployment.reload().applied()
    news = head.agent.news(mark, _GLANCE_SECONDS * 2)
    crashes.note(deployment, news)
    if not is_unlocked:
        return None
    if applied := news.get("applied"):
        deployment.apply(transitions.update_from_vm_unless_changed, applied, before)
    return news["mark"]


def take_turn(deployment: Deployment, head: Vm, plan: Plan | None = None) -> None:
    """Become the one command that changes the VM. Raise if another machine has changed it under `plan`."""
    deployment.turn = None
    applied = head.agent.applied()
    before = plan and plan.before
    if plan and before and applied and deployment.record.was_ready_in(before) and not before.awaits_guardian:
        latest = before.model_copy(deep=True)
        transitions.update_from_vm(latest, applied)
        if latest.requested_json not in (before.requested_json, plan.requested.to_json()):
            deployment.apply(transitions.update_from_vm, applied)
            raise OvertakenError(
                f"Another machine has changed {before.name} since this command looked.",
                "Nothing was changed. Run it again.",
            )
    deployment.turn = head.agent.take_turn(applied)


def pull_limits(deployment: Deployment) -> None:
    """Take the limits from the node, if Google answers."""
    with contextlib.suppress(TpuctlError):
        if (resource := deployment.refresh()) and resource.node and not deployment.record.borrowed_tpu:
            limits.sync(deployment, resource.ref, resource.node)


def _pull(deployment: Deployment, head: Vm) -> Json | None:
    if not deployment.record.has_recipe or deployment.record.awaits_guardian:  # then the record is the newer
        return None
    pull_limits(deployment)
    if applied := head.agent.applied():
        deployment.apply(transitions.update_from_vm, applied)
    return applied


def _sent_from_here(record: Record) -> tuple[list[str], list[str]]:
    return record.effective.secret_names, record.upload_targets
