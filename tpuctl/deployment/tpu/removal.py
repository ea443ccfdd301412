"""Deleting one cloud resource. Gone means a 404, after its create has settled."""

import contextlib
from datetime import timedelta

from tpuctl.agent.limits import deadline_in
from tpuctl.cloud.provider import DeleteRefusedError, Resource, ResourceState
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import CloudUnavailableError, StateError, TpuctlError
from tpuctl.state import deadlines, transitions
from tpuctl.state.record import Attempt

SETTLE_TIME = timedelta(minutes=5)
_ASK_AGAIN_SECONDS = 60


class Removal:
    """The deletion of one resource, advanced one call at a time."""

    def __init__(self, deployment: Deployment, resource_id: str) -> None:
        self._deployment = deployment
        self._clock = deployment.clock
        self._resource_id = resource_id
        self._asked_at = float("-inf")
        self.accepted = False
        self.status = ""

    def advance(self) -> bool:
        """Do the next thing, and say whether nothing is left to do."""
        deployment = self._deployment
        # Read before the cloud is asked: a create that settles in between would make a 404 look final.
        record = deployment.reload()
        attempt = next((one for one in record.open_attempts if one.resource_id == self._resource_id), None)
        if not attempt or (record.intent == "up" and not attempt.withdrawn):  # gone, or wanted again
            return True
        return self._remove(attempt)

    def _remove(self, attempt: Attempt) -> bool:
        deployment = self._deployment
        never_sent = attempt.outcome == "pending" and not attempt.sent_at
        resource = None if never_sent else deployment.refresh(attempt)
        if resource is None or resource.is_gone:
            return self._confirm_gone(deployment.record.attempt(self._resource_id) if resource else attempt)
        belongs_to = resource.labels.get(labels.SERVICE if attempt.is_replica else labels.ID)
        if belongs_to not in (None, deployment.record.id):
            raise TpuctlError(
                f"{self._resource_id} carries another deployment's label, so it was left alone."
            )
        if not self._is_still_to_go(attempt, resource):
            deployment.context.say(f"{self._resource_id} is no longer {attempt.only_if}, so it stays.")
            deployment.apply(transitions.spare, self._resource_id)
            return True
        if resource.state is ResourceState.DELETING and self._asked_at > float("-inf"):
            self.accepted = True
            self._asked_at = self._clock.monotonic()
        provisioning = resource.state is ResourceState.PROVISIONING
        due = self._clock.monotonic() - self._asked_at > _ASK_AGAIN_SECONDS
        if due or not (self.accepted or provisioning):
            with contextlib.suppress(StateError):
                deployment.apply(transitions.note_delete_sent, self._resource_id, self._clock.now())
            try:
                deployment.provider.delete(attempt.ref)
            except CloudUnavailableError:
                if resource.detail not in ("DELETING", "STOPPING"):
                    raise
            self.accepted = not provisioning
            self._asked_at = self._clock.monotonic()
        # Google's refusal may come late, so only a change of state shows that it has begun.
        if provisioning:
            self.accepted = False
            raise DeleteRefusedError(f"It is still {resource.detail}, and cannot be deleted in that state.")
        self.status = "deleting"
        return False

    def _is_still_to_go(self, attempt: Attempt, resource: Resource) -> bool:
        """Judge again, on what Google has just said, a deletion that was decided on a condition."""
        if not (attempt.only_if and resource.is_alive):
            return True
        if attempt.only_if == "dead" or not resource.node:
            return False
        deadline = deadline_in(resource.node.metadata)
        was_extended = deadlines.undone(self._deployment.record.deadline_changes, resource.node.metadata)
        return bool(deadline and deadline < self._clock.now() and not was_extended)

    def _confirm_gone(self, attempt: Attempt) -> bool:
        """Record an absent resource as gone, unless a create that was never answered may still make it."""
        is_unanswered = attempt.outcome == "pending"
        if is_unanswered and attempt.sent_at and self._clock.now() < attempt.sent_at + SETTLE_TIME:
            self.status = (
                "Google never answered the create, so it may still appear; watching for five minutes"
            )
            return False
        self._deployment.apply(transitions.note_gone, self._resource_id)
        return True
