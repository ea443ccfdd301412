"""One deployment: its record, its lock and its view of the cloud."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Concatenate, ParamSpec

from filelock import FileLock, Timeout

from tpuctl import advice
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Provider, Resource, ResourceState
from tpuctl.cloud.tpu_wire import preempted
from tpuctl.deployment.core import endings, labels
from tpuctl.deployment.core.context import Context
from tpuctl.errors import BusyError, CloudError, StateError, TpuctlError, UsageError
from tpuctl.events import Event, Kind, Step, step
from tpuctl.plan.platform import Platform
from tpuctl.state import transitions
from tpuctl.state.files import is_held
from tpuctl.state.record import Attempt, End, Incident, Record, State

P = ParamSpec("P")
LOCK_SECONDS = 2
_SETTLE_SECONDS = 120  # SUSPENDING has been seen to last about a minute


class Deployment:
    def __init__(self, context: Context, record: Record) -> None:
        def emit(event: Event) -> None:
            text = advice.addressed(event.text, record.id)
            context.emit(replace(event, text=text, deployment=record.id, sandbox=record.sandbox))

        self.context = replace(context, emit=emit)
        self.clock = context.clock
        self.record = record
        self.folder = context.store.folder(record.id)
        self.key_file = self.folder / "id_ed25519"
        self.lock_file = self.folder / "command.lock"
        self._lock = FileLock(self.lock_file)
        self.turn: str | None = None  # to change the VM, for as long as the lock is held
        self._unrecorded: Resource | None = None  # seen with its node while the record could not be written

    @property
    def provider(self) -> Provider:
        return self.context.cloud(self.record.target)

    @property
    def platform(self) -> Platform:
        return self.context.platform(self.record.sandbox)

    def step(self, kind: Kind, title: str) -> AbstractContextManager[Step]:
        return step(self.context.emit, kind, title)

    def apply(
        self, transition: Callable[Concatenate[Record, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Make one of the `transitions` on the latest record, and save it."""
        with self.context.store.edit(self.record.id) as record:
            self._require_its_recipe(record)
            transition(record, *args, **kwargs)
        self.record = record

    def reload(self) -> Record:
        latest = self.context.store.load(self.record.id)
        self._require_its_recipe(latest)
        self.record = latest
        return latest

    def _require_its_recipe(self, latest: Record) -> None:
        """Raise, once, if `attach` has just made a damaged record anew and has yet to read its recipe."""
        if self.record.has_recipe and not latest.has_recipe and latest.intent == "up":
            self.record = latest
            raise StateError(
                f"The record of {latest.name} was made anew while this command ran.", "Run this again."
            )

    def note_state(self, state: State) -> None:
        self.apply(transitions.set_state, state, self.clock.now())

    def note_incident(self, kind: str, reason: str) -> None:
        """Keep something for `events`, unless it only repeats the last one and no TPU has come between."""
        record = self.record
        granted = sum(attempt.was_granted for attempt in record.resources)
        now = self.clock.now()
        last = record.incidents[-1] if record.incidents else None
        if not (
            last and (last.kind, last.reason, last.key.partition(" ")[0]) == (kind, reason, str(granted))
        ):
            incident = Incident(key=f"{granted} {secrets.token_hex(4)}", at=now, kind=kind, reason=reason)
            self.apply(transitions.note_incidents, [incident])

    @property
    def is_locked(self) -> bool:
        """Whether some command is changing the deployment."""
        return is_held(self.lock_file)

    @property
    def is_locked_elsewhere(self) -> bool:
        return not self._lock.is_locked and self.is_locked

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the lock of commands that change the VM. Blocks may be nested.

        `down` does without it, since it must work while another command waits.
        """
        try:
            held = self._lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise BusyError(
                f"Another tpuctl command is working on {self.record.name}.",
                f"Wait for it to end; `tpuctl status {self.record.id}` shows how far it is.",
            ) from None
        try:
            with held:
                self.require_wanted()
                yield
        finally:
            if not self._lock.is_locked:
                self.turn = None

    def require_wanted(self) -> None:
        """Reload the record, and raise if a `down` has begun. Every long wait calls this."""
        record = self.reload()
        if record.intent == "down":
            done = "has been" if record.state == "deleted" else "is being"
            anew = f"`tpuctl up {record.id}` starts it anew." if record.has_recipe else None
            raise CloudError(f"{record.name} {done} deleted.", anew)

    def require_one_tpu(self, what: str, instead: str) -> None:
        """Raise if this is a service, whose own VM has no TPU."""
        if self.record.service:
            raise UsageError(f"{self.record.name} is a service, and {what} is for one TPU.", instead)

    def refresh(self, attempt: Attempt | None = None) -> Resource | None:
        """Fetch an attempt, or the current one, and record its state, hosts, deadline and end."""
        if not (attempt := attempt or self.record.current):
            return None
        found = self.provider.get(attempt.ref)
        resource = found and self.classify_end(found)
        self._note_resource(resource)
        if not (resource and resource.is_alive):
            self._note_end(attempt.resource_id, resource)
        return resource

    def _note_resource(self, resource: Resource | None) -> None:
        if resource and resource.node:
            self._unrecorded = resource
        elif self._unrecorded:  # a preemption takes the node, and with it the deadline
            self.apply(transitions.take_missed_limits, self._unrecorded)
        if resource:
            self.apply(transitions.note_resource, resource)
        self._unrecorded = None

    def _note_end(self, resource_id: str, resource: Resource | None) -> None:
        attempt = self.reload().attempt(resource_id)  # another process may have just deleted it
        is_unexplained = resource and resource.state is ResourceState.ENDING
        # A stocked-out instance vanishes by itself, and its reason is in its operations.
        is_unexplained = is_unexplained or (
            attempt.api == "compute" and not (resource or attempt.was_granted)
        )
        was_preempted = attempt.end and attempt.end.kind == "preempted"
        if was_preempted and not (resource or attempt.delete_sent or attempt.withdrawn):
            self.apply(transitions.note_cleared_away, resource_id)
        if attempt.end or attempt.outcome != "created" or is_unexplained:
            return
        if resource and resource.is_dead:
            end = endings.of_dead(resource, self.clock.now())
        elif attempt.was_granted and self._was_replaced_as_preempted(resource_id):
            end = End(at=self.clock.now(), kind="preempted", reason=preempted().message)
        else:
            end = endings.of_vanished(
                self.record, attempt, self.provider.deletion_of(attempt.ref), self.clock.now()
            )
        self.apply(transitions.note_end, resource_id, end)

    def _was_replaced_as_preempted(self, resource_id: str) -> bool:
        """Whether the TPU that another machine has requested in its place says so."""
        with contextlib.suppress(TpuctlError):
            listed = [] if self.record.borrowed_tpu else self.provider.list_all().resources
            return any(labels.says_preempted(one, self.record, resource_id) for one in listed)
        return False

    def refresh_until_settled(self, attempt: Attempt | None = None) -> Resource | None:
        """Like `refresh`, but wait a while for the reason why a TPU is ending."""
        for _ in self.clock.polls(_SETTLE_SECONDS, slowest=2):
            resource = self.refresh(attempt)
            if not (resource and resource.state is ResourceState.ENDING):
                break
        return resource

    def classify_end(self, resource: Resource) -> Resource:
        """Return it as PREEMPTED if Google ended it after it ran, or FAILED at a flex-start deadline."""
        record = self.record
        attempt = record.attempt(resource.ref.id)
        has_run = attempt.was_ready or any(host.resource_id == attempt.resource_id for host in record.hosts)
        if resource.state is ResourceState.ENDING and resource.ended_by_cloud and has_run:
            resource = replace(resource, state=ResourceState.PREEMPTED, failure=preempted())
        # Google ends a flex-start TPU at its limit in the same way as it preempts one.
        is_over = attempt.capacity == "flex-start" and record.deadline_has_passed(self.clock.now())
        if resource.state is ResourceState.PREEMPTED and is_over and has_run:
            message = f"The lifetime of {record.name} ended at {rfc3339(record.deadline)} (limits.lifetime)."
            ended = CloudError(message, cause=endings.LIFETIME)
            return replace(resource, state=ResourceState.FAILED, failure=ended)
        return resource

    def require_tpu(self) -> Resource:
        """Refresh and return the TPU or its queued request. Raise if it is dead or gone."""
        resource = self.refresh_until_settled()
        self.require_wanted()
        if self.record.borrowed_tpu and not (resource and resource.state is ResourceState.ACTIVE):
            raise CloudError(
                f"The TPU {self.record.borrowed_tpu} is {resource.detail if resource else 'gone'}.",
                "tpuctl did not make it, and does not replace it. "
                f"`tpuctl down {self.record.id} --force` drops the record.",
            )
        if resource is None or resource.state is ResourceState.DELETING:
            gone = f"The TPU of {self.record.name} no longer exists, or is being deleted."
            raise CloudError(
                f"{gone} {self.record.loss.reason}" if self.record.loss else gone,
                f"`tpuctl up {self.record.id}` requests a new one, and "
                f"`tpuctl down {self.record.id} --force` ends the deployment.",
                billing=None if resource else False,
            )
        if resource.is_dead:
            error = resource.failure or TpuctlError(f"The TPU is {resource.detail}.")
            error.billing = bool(error.billing)
            raise error
        return resource


class ReadOnlyDeployment(Deployment):
    """A copy for observing. Its transitions are not saved, but collected in `unsaved`."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment.context, deployment.record.model_copy(deep=True))
        self.unsaved: list[Callable[[Record], None]] = []

    def apply(
        self, transition: Callable[Concatenate[Record, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        transition(self.record, *args, **kwargs)
        self.unsaved.append(lambda record: transition(record, *args, **kwargs))

    def reload(self) -> Record:
        return self.record
