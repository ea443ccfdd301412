"""Teardown: all that a deployment made, confirmed gone or named as still there."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from tpuctl.clock import span
from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import Resource
from tpuctl.deployment import service_parts
from tpuctl.deployment.core import recovery
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import Helper, has_had_a_guardian
from tpuctl.deployment.hosts import login
from tpuctl.deployment.serving import firewall
from tpuctl.deployment.tpu import discovery, successors
from tpuctl.deployment.tpu.ownership import ownership_of, removal_of
from tpuctl.deployment.tpu.removal import Removal
from tpuctl.errors import CloudUnavailableError, TeardownError, TpuctlError, as_error, interrupt_behind
from tpuctl.events import ignore
from tpuctl.state import transitions
from tpuctl.state.record import Attempt

TIMEOUT_SECONDS = 1200
PATIENCE_SECONDS = 45  # with a delete that Google refuses. After that it is left to the reaper
_REAPER_SECONDS = 2 * 86400

Agree = Callable[[list[Resource]], bool]  # whether these TPUs, which no record here had, may go too


def down(
    deployment: Deployment,
    wait: bool = True,
    timeout: float = TIMEOUT_SECONDS,
    patience: float = PATIENCE_SECONDS,
    agree: Agree | None = None,
    reason: str | None = None,
) -> None:
    """Delete all that the record has. Without `wait`, return once Google has accepted that.

    A TPU that another machine has given the deployment is deleted only if `agree` says so.
    """
    with _reporting_failure(deployment):
        was_live = deployment.record.state != "deleted"
        deployment.apply(transitions.begin_deletion, reason)
        # A guardian cannot learn of a deletion that is not in the record, and may have written since.
        if _is_unsaved(deployment) and _kill_what_may_request_a_tpu(deployment):
            deployment.context.store.drop_unsaved(deployment.record.id)
            deployment.apply(transitions.begin_deletion, deployment.record.deletion_reason)
        Helper(deployment, "tunnel").stop()
        service_parts.stop_loop(deployment)
        _remove(deployment, deployment.record.open_attempts, wait, timeout, patience)

        record = deployment.record
        if was_live and not record.partial:
            others = _look_for_others(deployment)
            if others and agree and agree(others):
                _remove(deployment, discovery.merge_unknown(deployment, others), wait, timeout, patience)
                others = []
            if record.ready_at or not record.has_recipe:
                firewall.look_for_unrecorded(deployment)
            note_what_may_live_on(deployment, others, is_named=bool(agree))
        if record.service:
            _remove_service(deployment, wait, timeout, patience)
        login.remove_key(deployment)
        firewall.remove(deployment)

        _close_record(deployment)
        if deployment.record.has_anything_left:  # a delete that was accepted can still fail
            _start_reaper(deployment)


def _remove_service(deployment: Deployment, wait: bool, timeout: float, patience: float) -> None:
    """Delete the replicas and the rest. A listing is final only if the controller was gone before it."""
    is_final = all(attempt.is_replica for attempt in deployment.record.open_attempts)
    if is_final and (listing := service_parts.find_replicas(deployment)):
        _remove(deployment, deployment.record.open_attempts, wait, timeout, patience)
        if not deployment.record.open_attempts:
            service_parts.remove_the_rest(deployment, listing)


def remove_withdrawn(deployment: Deployment, patience: float = PATIENCE_SECONDS) -> None:
    """Delete what the deployment has given up. Its record stays, with what it has resolved."""
    with _reporting_failure(deployment):
        _remove(deployment, deployment.record.withdrawn, True, TIMEOUT_SECONDS, patience)


def send_deletes(deployments: list[Deployment]) -> None:
    """Set all that is marked for deletion going, before any is waited for. Failures are left for later."""
    for deployment in deployments:
        with contextlib.suppress(TpuctlError):
            quiet = Deployment(replace(deployment.context, emit=ignore), deployment.record)
            _remove(quiet, quiet.record.open_attempts, wait=False, timeout=0, patience=0)


def reap(deployment: Deployment) -> None:
    """Retry a deletion until it is confirmed. Provisioning can last hours, and a login can be renewed."""
    for _ in deployment.clock.polls(_REAPER_SECONDS, slowest=30):
        try:
            return (down if deployment.reload().intent == "down" else remove_withdrawn)(deployment)
        except TpuctlError as error:
            if interrupt_behind(error) or not deployment.context.store.exists(deployment.record.id):
                raise
            deployment.context.warn(error.message)
            deployment.context.forget_logins()
    raise TpuctlError(f"Gave up after {span(_REAPER_SECONDS)}.")


@contextlib.contextmanager
def _reporting_failure(deployment: Deployment) -> Iterator[None]:
    """Turn any failure into an error that says what may still be billing, and how to end it."""
    try:
        yield
    except BaseException as cause:
        raise _teardown_error(deployment, as_error(cause)) from cause


def _remove(
    deployment: Deployment, attempts: list[Attempt], wait: bool, timeout: float, patience: float
) -> None:
    """Remove the attempts side by side, so that one that is stuck leaves no other billing."""
    if not (removals := [removal_of(deployment, attempt) for attempt in attempts]):
        return
    ownership = ownership_of(deployment)
    with deployment.step("delete", f"{ownership.removal_verb} {deployment.record.name}") as line:
        problems: list[TpuctlError] = []
        stuck_since: dict[Removal, float] = {}
        for waited in deployment.clock.polls(timeout, slowest=5):
            for removal in list(removals):
                try:
                    if removal.advance() or (removal.accepted and not wait):
                        removals.remove(removal)
                except TpuctlError as error:
                    removal.status = error.message
                    stuck_for = waited - stuck_since.setdefault(removal, waited)
                    if not isinstance(error, CloudUnavailableError) or (
                        stuck_for >= patience and not removal.accepted
                    ):
                        problems.append(error)
                        removals.remove(removal)
                    elif stuck_for > 2:  # this command may be killed before Google relents
                        _start_reaper(deployment)
            if not removals:
                break
            line.progress(removals[0].status)
        if problems:
            raise problems[0]
        if removals:
            raise TpuctlError(f"Gave up after {span(timeout)}: {removals[0].status}")
        line.outcome = ownership.describe_removal(is_confirmed=wait)


def _look_for_others(deployment: Deployment) -> list[Resource]:
    """Return what another machine has requested for this deployment."""
    record = deployment.record
    try:
        return successors.unrecorded(deployment)
    except TpuctlError as error:
        had_a_live_tpu = any(
            one.was_granted and one.end and one.end.kind == "deleted" and not one.withdrawn
            for one in record.resources
        )
        if had_a_live_tpu:  # then nobody has replaced it
            return []
        message = f"Cannot see whether another machine gave {record.name} a newer TPU. {error.message}"
        again = f"To be sure: tpuctl down {record.id} --force"
        raise TeardownError(message, "\n".join(filter(None, [error.hint, again]))) from error


def note_what_may_live_on(deployment: Deployment, others: list[Resource], is_named: bool) -> None:
    """Record why "nothing is billing" cannot be said, if so. A TPU that lives on keeps its firewall rule."""
    record = deployment.record
    alive = [f"{one.ref.id} in {one.ref.zone}" for one in others if one.is_alive]
    why = None
    if alive:
        why = (
            f"{record.name} lives on: another machine has given it {', '.join(alive)}, which was left. "
            f"To end that too: tpuctl down {record.id} --force"
        )
    elif recovery.may_be_replaced_elsewhere(record, deployment.clock.now()):
        why = (
            f"{record.name} is gone. Any other machine that has attached to it may yet replace a preempted "
            f"TPU. If there is one, run there too: tpuctl down {record.id} --force"
        )
    deployment.apply(transitions.note_may_live_on, why, leaves_the_rule=bool(alive or (why and not is_named)))


def _kill_what_may_request_a_tpu(deployment: Deployment) -> bool:
    """Kill the guardian, and the jobs' watchers, which would start it again. Return whether any ran."""
    watchers = [Helper(deployment, "watcher", job_id) for job_id in deployment.record.retrying_jobs]
    killed = [helper.stop(gently=False) for helper in [*watchers, Helper(deployment, "guardian"), *watchers]]
    return any(killed)


def _is_unsaved(deployment: Deployment) -> bool:
    return deployment.context.store.is_unsaved(deployment.record.id)


def _start_reaper(deployment: Deployment) -> bool:
    try:
        return not _is_unsaved(deployment) and Helper(deployment, "reaper").ensure()
    except OSError:
        return False


def _close_record(deployment: Deployment) -> None:
    """If nothing is left in the cloud: drop the key, mark the record deleted, and end the helpers.

    The record stays for a while, so that a second `down` knows that it is done.
    """
    if not deployment.reload().has_anything_left:
        with contextlib.suppress(OSError):
            deployment.key_file.unlink()
    deployment.apply(transitions.end_deletion, deployment.clock.now())
    if deployment.record.state == "deleted":
        Helper(deployment, "guardian").stop()
        Helper(deployment, "reaper").stop()
    if _is_unsaved(deployment):
        _warn_of_the_stale_record(deployment)


def _warn_of_the_stale_record(deployment: Deployment) -> None:
    record = deployment.record
    stale = f"The record of {record.name} cannot be written, and does not show its deletion."
    again = f"Once {deployment.folder} can be written: tpuctl down {record.id} --force"
    with contextlib.suppress(OSError):  # which takes no space, and keeps commands from restarting it
        Helper(deployment, "guardian").log.unlink()
    if record.recovering and record.recreates_on_preemption and has_had_a_guardian(deployment):
        raise TeardownError(f"{stale} A later command would go on replacing its TPU.", again)
    deployment.context.warn(f"{stale} {again}")


def _teardown_error(deployment: Deployment, cause: TpuctlError) -> TpuctlError:
    """Start the reaper if a request is left, and return the error that says what may be billing."""
    record = deployment.record
    left = record.open_attempts if record.intent == "down" or not record.withdrawn else record.withdrawn
    if not left and record.intent == "down" and record.service and record.has_anything_left:
        ways = [cause.hint, f"To end it and be sure: tpuctl down {record.id} --force"]
        if _start_reaper(deployment):
            ways.insert(1, "tpuctl goes on trying in the background, for as long as this machine is on.")
        message = f"The controller of {record.name} is gone, but not yet all else. {cause.message}"
        rest = TeardownError(message, "\n".join(filter(None, ways)))
        rest.aftermath = "Its address may still be billing, and any replica until its lease passes."
        return rest
    if not left and record.rule and record.intent == "down" and not isinstance(cause, TeardownError):
        by_hand = f"gcloud compute firewall-rules delete {record.rule.name} --project {record.rule.project}"
        message = f"The TPU of {record.name} is gone, but its firewall rule may not be. {cause.message}"
        ways = [cause.hint, f"To be sure: tpuctl down {record.id} --force", f"or: {by_hand}"]
        unremoved = TeardownError(message, "\n".join(filter(None, ways)), billing=False)
        unremoved.aftermath = "The rule costs nothing, and no VM has its tag."
        return unremoved
    if not left:
        cause.billing = None
        return cause
    if all(attempt.borrowed for attempt in left):
        stays = TeardownError(
            f"{record.name} may not have left its TPU. {cause.message}", cause.hint, billing=False
        )
        stays.aftermath = f"To try again: tpuctl down {record.id} --force"
        return stays
    hints = [cause.hint] if cause.hint else []
    if (record.intent == "down" or record.withdrawn) and _start_reaper(deployment):
        hints.append("tpuctl goes on trying in the background, for as long as this machine is on.")
    again = (
        f"down {record.id}" if record.intent == "down" or not record.wanted else f"gc {record.target.flags}"
    )
    hints.append(f"To end it and be sure: tpuctl {again} --force")
    for attempt in left if deployment.platform.has_real_hosts else []:
        gcloud = DIALECTS[attempt.api].delete_command
        hints.append(
            f"or: {gcloud.format(id=attempt.resource_id, project=record.project, zone=attempt.zone)}"
        )
    message = f"The deletion of {record.name} is not confirmed. {cause.message}"
    error = TeardownError(message, "\n".join(hints), billing=ownership_of(deployment).billing() or None)
    where = ", ".join(f"{attempt.resource_id} in {attempt.zone}" for attempt in left)
    error.aftermath = f"May still be billing: {record.accelerator}, {where}."
    return error
