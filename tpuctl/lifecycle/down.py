"""Teardown. Gone means a 404, after every create has settled."""

import contextlib
from dataclasses import replace
from datetime import timedelta

from tpuctl.clock import span
from tpuctl.cloud.provider import ResourceState
from tpuctl.errors import CloudUnavailableError, TeardownError, TpuctlError, as_error
from tpuctl.events import Step, ignore, step
from tpuctl.lifecycle import labels, tunnel
from tpuctl.lifecycle.deployment import Deployment, billing
from tpuctl.state.record import Attempt

SETTLE_TIME = timedelta(minutes=5)
TIMEOUT_SECONDS = 1200
_ASK_AGAIN_SECONDS = 60


def down(deployment: Deployment, wait: bool = True, timeout: float = TIMEOUT_SECONDS) -> None:
    """Delete all that the deployment made. Without `wait`, return once Google has accepted that."""
    try:
        with deployment.edit() as record:
            record.intent = "down"
            if record.state != "deleted":
                record.state = "deleting"
        tunnel.stop(deployment)
        remove(deployment, deployment.record.open_attempts, wait, timeout)
        _close_record(deployment)
    except BaseException as cause:
        raise _unconfirmed(deployment, as_error(cause)) from cause


def ask_once(deployments: list[Deployment]) -> None:
    """Set every deletion going before any is waited for. What fails here is left for `down` to report."""
    for deployment in deployments:
        with contextlib.suppress(TpuctlError):
            down(
                Deployment(replace(deployment.context, emit=ignore), deployment.record), wait=False, timeout=0
            )


def remove(
    deployment: Deployment, attempts: list[Attempt], wait: bool = True, timeout: float = TIMEOUT_SECONDS
) -> None:
    """Delete these resources side by side, so that one that is stuck leaves no other billing."""
    if not attempts:
        return
    with step(deployment.context.emit, f"Delete {deployment.record.name}") as line:
        removals = [_Removal(deployment, attempt.resource_id, line) for attempt in attempts]
        problems: list[TpuctlError] = []
        for _ in deployment.context.clock.polls(timeout, slowest=5):
            for removal in list(removals):
                try:
                    if removal.advance() or (removal.accepted and not wait):
                        removals.remove(removal)
                except CloudUnavailableError as error:
                    removal.waiting_for(error.message)
                except TpuctlError as error:
                    problems.append(error)
                    removals.remove(removal)
            if not removals:
                break
        if problems:
            raise problems[0]
        if removals:
            raise TpuctlError(f"Gave up after {span(timeout)}: {removals[0].status}")
        line.outcome = "confirmed gone" if wait else "accepted by Google"


class _Removal:
    def __init__(self, deployment: Deployment, resource_id: str, line: Step) -> None:
        self._deployment = deployment
        self._clock = deployment.context.clock
        self._resource_id = resource_id
        self._line = line
        self._asked_at = float("-inf")
        self.accepted = False
        self.status = ""

    def waiting_for(self, status: str) -> None:
        self.status = status
        self._line.progress(status)

    def advance(self) -> bool:
        """Do the next thing, and say whether the resource is confirmed gone."""
        deployment = self._deployment
        # Read before the cloud is asked: a create that settles in between would make a 404 look final.
        attempt = deployment.context.store.load(deployment.record.id).attempt(self._resource_id)
        never_sent = attempt.outcome == "pending" and not attempt.sent_at
        resource = None if never_sent else deployment.provider.get(attempt.ref)
        if resource is None:
            return self._absent(attempt)
        if resource.labels.get(labels.ID, deployment.record.id) != deployment.record.id:
            raise TpuctlError(
                f"{self._resource_id} carries another deployment's label, so it was left alone."
            )
        deployment.remember(resource)
        if resource.state is ResourceState.DELETING and self.accepted:
            self._asked_at = self._clock.monotonic()
        if self._clock.monotonic() - self._asked_at > _ASK_AGAIN_SECONDS:
            try:
                deployment.provider.delete(attempt.ref)
            except CloudUnavailableError:
                if resource.detail != "DELETING":
                    raise
            self.accepted, self._asked_at = True, self._clock.monotonic()
        self.waiting_for("deleting")
        return False

    def _absent(self, attempt: Attempt) -> bool:
        if (
            attempt.outcome == "pending"
            and attempt.sent_at
            and self._clock.now() < attempt.sent_at + SETTLE_TIME
        ):
            self.waiting_for(
                "Google never answered the create, so it may still appear; watching for five minutes"
            )
            return False
        with self._deployment.edit() as record:
            record.attempt(self._resource_id).outcome = "gone"
            record.hosts = [host for host in record.hosts if host.resource_id != self._resource_id]
        return True


def _close_record(deployment: Deployment) -> None:
    """The record stays for a while, with the saved logs, so that a second `down` knows it is done."""
    with deployment.edit() as record:
        if not record.open_attempts:
            record.state = "deleted"
            record.deleted_at = record.deleted_at or deployment.context.clock.now()
            deployment.key_file.unlink(missing_ok=True)


def _unconfirmed(deployment: Deployment, cause: TpuctlError) -> TpuctlError:
    record = deployment.record
    if not record.open_attempts:
        cause.billing = False
        return cause
    by_hand = [
        f"gcloud compute tpus queued-resources delete {attempt.resource_id} "
        f"--project {record.project} --zone {attempt.zone} --force"
        for attempt in record.open_attempts
    ]
    again = f"Run `tpuctl down {record.name} --force` again" + (
        "." if record.sandbox else f", or: {'; '.join(by_hand)}"
    )
    error = TeardownError(
        f"The deletion of {record.name} is not confirmed. {cause.message}",
        f"{cause.hint} {again}" if cause.hint else again,
        billing=billing(record),
    )
    where = ", ".join(f"{attempt.resource_id} in {attempt.zone}" for attempt in record.open_attempts)
    error.aftermath = f"May still be billing: {record.accelerator}, {where}."
    return error
