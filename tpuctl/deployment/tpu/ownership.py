"""How a deployment holds its TPU: it is tpuctl's own, or borrowed through `tpu.existing`."""

from tpuctl.deployment.core import recovery
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import has_had_a_guardian
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.tpu import acquire, borrowing, limits, successors
from tpuctl.deployment.tpu.removal import Removal
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Attempt, Record


class Owned:
    """The usual case: tpuctl requests the TPU, limits it, replaces it and deletes it."""

    is_replaceable = True
    removal_verb = "Delete"
    note_when_lost: str | None = None

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    @property
    def _record(self) -> Record:
        return self._deployment.record

    @property
    def _to_end_it(self) -> str:
        return f"To end it: tpuctl down {self._record.id} --force"

    def acquire(self, recipe: Recipe, only_queue: bool) -> None:
        acquire.acquire(self._deployment, recipe, only_queue)

    def arm_limits(self, recipe: Recipe, before: Record | None, hosts: Hosts) -> None:
        limits.arm(self._deployment, recipe, before, hosts)

    def extend(self, seconds: int) -> None:
        limits.extend(self._deployment, seconds)

    def require_network_tag(self) -> None:
        """Raise unless a firewall rule can open this TPU alone."""

    def billing(self) -> bool | None:
        """Whether it was billing when last seen. Unknown for a queued request, which bills once granted."""
        record = self._record
        unended = [
            one for one in record.open_attempts if not one.end or one.end.kind in ("failed", "deleted")
        ]
        if not unended or (record.state == "preempted" and not record.withdrawn):
            return False
        return True if record.hosts or record.state == "provisioning" else None

    def conclude(self, error: TpuctlError, was_torn_down: bool = False) -> None:
        """Tell a failure whether a TPU is billing. Every "not billing" about a deployment is said here."""
        record = self._record
        if error.billing is None or was_torn_down:
            error.billing = self.billing()
        if error.billing and isinstance(error, UsageError) and record.state == "ready" and not was_torn_down:
            return  # a mistyped command leaves it serving, as its user knows
        if error.billing is not False:
            verb = "is still billing" if error.billing else "is requested, and bills once it is granted"
            what = "The service" if record.service else "The TPU of"
            error.aftermath = f"{what} {record.name} {verb}, as last seen. {self._to_end_it}"
        elif doubt := self._why_it_may_bill(was_torn_down):
            error.billing = None
            if self._record.successor and self._record.intent == "up":
                error.hint = f"`tpuctl status {record.id}` follows the new TPU once it runs. Then try again."
            error.aftermath = f"{doubt} {self._to_end_it}" if record.state != "deleted" else doubt
        else:
            error.aftermath = self.describe_teardown() if was_torn_down else f"{record.name} is not billing."

    def _why_it_may_bill(self, was_torn_down: bool) -> str | None:
        """Return what may yet bill, though the TPU that this command knows does not."""
        deployment = self._deployment
        name = self._record.name
        try:
            record = deployment.reload()
            now = deployment.clock.now()
            if record.state == "deleted":  # another machine may have brought it up again since
                is_back = not was_torn_down and any(one.is_alive for one in successors.unrecorded(deployment))
                return (
                    f"Another machine has given {name} a new TPU. {self._to_end_it}"
                    if is_back
                    else record.may_live_on
                )
            if recovery.is_owed_a_tpu(record, now) and has_had_a_guardian(deployment):
                return f"{name} is to get a new TPU in place of the preempted one, which bills once granted."
            for attempt in record.open_attempts:
                found = deployment.provider.get(attempt.ref)
                if found.is_alive if found else attempt.outcome == "pending" and attempt.sent_at:
                    return f"{name} has {attempt.resource_id}, which bills once it is granted."
            if record.service and record.has_anything_left:
                return f"The address of {name} may be billing, and any replica until its lease passes."
            if successor := successors.find(deployment):
                return f"Another machine has given {name} a new TPU, {successor.ref.id}, which bills."
        except TpuctlError:
            return f"Whether anything of {name} is billing could not be read."
        if deployment.is_locked_elsewhere:
            return f"Another command is working on {name}, and may get it a new TPU."
        if recovery.may_be_replaced_elsewhere(deployment.record, now):
            return f"{name} has no TPU now. Any other machine that has attached to it may yet replace that."
        return None

    def describe_removal(self, is_confirmed: bool) -> str:
        return "confirmed gone" if is_confirmed else "accepted by Google"

    def describe_teardown(self) -> str:
        """Return what to say after a teardown that was confirmed."""
        record = self._record
        return (
            record.may_live_on or f"Nothing is left in the cloud, and nothing is billing, for {record.name}."
        )


class Borrowed(Owned):
    """Someone else made the TPU. tpuctl enters and leaves it, and never limits, replaces or deletes it."""

    is_replaceable = False
    removal_verb = "Leave"
    note_when_lost = "tpuctl does not replace a TPU that it did not make."

    def acquire(self, recipe: Recipe, only_queue: bool) -> None:
        borrowing.enter(self._deployment, recipe)

    def arm_limits(self, recipe: Recipe, before: Record | None, hosts: Hosts) -> None:
        pass

    def extend(self, seconds: int) -> None:
        raise UsageError(
            f"The TPU of {self._record.name} is not tpuctl's, and has no deadline of its making."
        )

    def require_network_tag(self) -> None:
        raise UsageError(
            "An existing TPU has no network tag of tpuctl's, so no rule could open it alone.",
            f"Use `tpuctl tunnel {self._record.id}`.",
        )

    def billing(self) -> bool:
        return False

    def conclude(self, error: TpuctlError, was_torn_down: bool = False) -> None:
        error.billing = False
        stays = f"The TPU of {self._record.name} is not tpuctl's, and bills as it did before."
        error.aftermath = self.describe_teardown() if was_torn_down else stays

    def describe_removal(self, is_confirmed: bool) -> str:
        return "our processes, secrets and key are gone"

    def describe_teardown(self) -> str:
        runs = any(attempt.was_left for attempt in self._record.resources)
        more = ", which goes on billing as it did before" if runs else ""
        return f"tpuctl has left {self._record.borrowed_tpu}{more}."


def ownership_of(deployment: Deployment) -> Owned:
    return Borrowed(deployment) if deployment.record.borrowed_tpu else Owned(deployment)


def removal_of(deployment: Deployment, attempt: Attempt) -> Removal:
    """Return what ends an attempt. The attempt decides, since the recipe may have changed since."""
    return (borrowing.Leaving if attempt.borrowed else Removal)(deployment, attempt.resource_id)
