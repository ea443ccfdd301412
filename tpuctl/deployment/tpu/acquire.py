"""Getting a TPU when they are scarce: zones and kinds of capacity in order, or zones in a race.

Every decision is made from the record and a fresh look at the cloud, so any command can take over.
"""

import contextlib
from datetime import timedelta

from tpuctl.clock import span
from tpuctl.cloud.compute_wire import LONGEST_WAIT
from tpuctl.cloud.hints import is_held_by_requests
from tpuctl.cloud.provider import (
    ForeignAnswerError,
    NotSentError,
    Resource,
    ResourceState,
    UncertainCreateError,
)
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.tpu import request, successors
from tpuctl.deployment.tpu.removal import Removal
from tpuctl.errors import (
    AccessError,
    CapacityError,
    CloudError,
    CloudUnavailableError,
    CredentialsError,
    QueueTimeoutError,
    QuotaError,
    RateLimitError,
    TpuctlError,
)
from tpuctl.events import Step
from tpuctl.recipe.accelerators import needs_allowlist, region_of
from tpuctl.recipe.models import Recipe
from tpuctl.state import transitions
from tpuctl.state.record import Attempt, End, State, Withdrawal

# Provisioning has been seen to take two hours and then succeed.
PROVISIONING_LIMIT = timedelta(hours=3)
# How long each state may last, once a request has left the queue.
_SECONDS_IN = {ResourceState.UNKNOWN: 300.0, ResourceState.ENDING: 600.0}
_NOT_GRANTED = (ResourceState.QUEUED, ResourceState.ENDING)
_RATE_LIMIT_PAUSE = 30
_CLEARING_SECONDS = 60  # a request that is still being deleted holds quota that the next one may need
Choice = tuple[str, str]  # zone, capacity


def rounds(recipe: Recipe) -> list[list[Choice]]:
    """Return the zones and kinds of capacity to try, in rounds. Those of one round are queued together."""
    tpu = recipe.tpu
    by_capacity = [[(zone, str(capacity)) for zone in tpu.zones] for capacity in tpu.capacity]
    return by_capacity if tpu.race else [[choice] for choices in by_capacity for choice in choices]


def acquire(deployment: Deployment, recipe: Recipe, only_queue: bool = False) -> None:
    """Return once a TPU is ACTIVE or, with `only_queue`, once Google has a request."""
    with deployment.step("tpu", "Controller" if deployment.record.service else "TPU") as line:
        deployment.apply(transitions.begin_search, deployment.clock.now())
        search = _Search(deployment, recipe, line)
        for waited in deployment.clock.polls(float("inf"), slowest=search.pause):
            deployment.require_wanted()
            try:
                search.advance()
            except CloudUnavailableError as error:
                search.wait_or_raise(error)
                continue
            queued = only_queue and any(a.outcome == "created" for a in deployment.record.wanted)
            if search.winner or queued:
                line.changed = waited > 0.1 or search.acted
                break
        record = deployment.record
        held = recipe.tpu.type if search.winner else f"{recipe.tpu.type} queued"
        line.outcome = f"{held} in {record.zone}, project {record.project}"


def _unexplained() -> CloudError:
    return CloudError(
        "The instance ended before it ran, and its reason could not be read.",
        "The reason is in its operations, which take compute.zoneOperations.list to read.",
    )


def _silent_obstacles(attempt: Attempt, recipe: Recipe) -> list[str]:
    """Return what else, beside a stock-out, keeps this request from being granted with no word of why."""
    found = []
    if (attempt.api, attempt.capacity) == ("compute", "flex-start"):
        found.append("A flex-start instance also waits when the project lacks the quota, so check that.")
    if needs_allowlist(recipe.tpu.type, attempt.capacity):
        found.append(f"Google grants {attempt.capacity} TPU7x only to projects on its allowlist.")
    return found


class _Search:
    """The search for a TPU, advanced one look at a time."""

    def __init__(self, deployment: Deployment, recipe: Recipe, line: Step) -> None:
        self._deployment = deployment
        self._clock = deployment.clock
        self._recipe = recipe
        self._line = line
        self._removals: dict[str, Removal] = {}
        self._failures: dict[Choice, TpuctlError] = {}
        self._clearing_until = 0.0
        self._since: dict[str, tuple[float, float]] = {}  # the limit of each one's state, and when it began
        self._ending: set[str] = set()
        self._compared: set[tuple[str, bool]] = set()
        self.winner: Resource | None = None
        self.acted = False

    @property
    def _seconds_left(self) -> float:
        record = self._deployment.record
        assert record.search
        end = record.search.started_at + timedelta(seconds=self._recipe.limits.queue)
        return (min(end, record.deadline or end) - self._clock.now()).total_seconds()

    def pause(self) -> float:
        """Return the longest wait between two looks. It is short when a TPU is about to bill."""
        return 2 if self._deployment.record.state == "provisioning" else 10

    def advance(self) -> None:
        """Look at each request, withdraw the losers, and send the next round if none is granted."""
        seen = self._live_requests()
        active = [one for one in seen if one.state is ResourceState.ACTIVE and one.node and one.node.hosts]
        granted = active[:1] or [resource for resource in seen if resource.state not in _NOT_GRANTED]
        # Two that provision at once cannot be deleted anyway, so both stay until one is ACTIVE.
        for attempt in self._deployment.record.wanted if granted else []:
            if attempt.ref not in [resource.ref for resource in granted]:
                self._withdraw(attempt, "lost")
        self._clear_withdrawn(may_reinstate=not granted)
        self._stand_back_if_behind((active or seen)[:1])
        if active:
            self._deployment.apply(transitions.note_resource, active[0])
            self.winner = active[0]
        elif seen:
            is_queued = not granted and any(resource.state is ResourceState.QUEUED for resource in seen)
            state: State = "queued" if is_queued else "provisioning"
            self._deployment.note_state(state)
            where = ", ".join(f"{resource.ref.zone} ({resource.detail})" for resource in granted or seen)
            self._line.progress(f"{state} in {where}", stage=state)
        if not granted:
            self._request()

    def _stand_back_if_behind(self, own: list[Resource]) -> None:
        """Give up a replacement if another machine's came first. That is asked when queued and granted."""
        for resource in own:
            record = self._deployment.record
            is_replacement = any(one.was_granted and one.ref != resource.ref for one in record.resources)
            stage = (resource.ref.id, bool(resource.node))
            if not is_replacement or record.tpu_was_ready or stage in self._compared:
                return
            with contextlib.suppress(AccessError, CloudError):
                if successors.is_behind(self._deployment, resource):
                    self._deployment.apply(transitions.withdraw_keeping_hosts)
                    raise successors.ReplacedElsewhereError(self._deployment.record)
                self._compared.add(stage)

    def wait_or_raise(self, error: CloudUnavailableError) -> None:
        """Sit out an outage or a rate limit while there is time, since the requests live on at Google."""
        granted = self._deployment.record.state == "provisioning"
        slack = PROVISIONING_LIMIT.total_seconds() if granted else 0
        record = self._deployment.record
        never_got_through = isinstance(error, NotSentError) and not any(a.sent_at for a in record.resources)
        is_foreign = ForeignAnswerError in (type(error), type(error.__cause__))
        never_got_through |= is_foreign and all(a.outcome == "pending" for a in record.wanted)
        if not record.wanted or record.hosts or never_got_through:
            raise error
        if self._seconds_left + slack <= 0:
            raise QueueTimeoutError(
                f"No TPU within {span(self._recipe.limits.queue)}. {error.message}", error.hint
            )
        self._line.progress(f"still trying. {error.message}")
        if isinstance(error, RateLimitError):
            self._clock.sleep(min(_RATE_LIMIT_PAUSE, max(self._seconds_left, 0)))

    def _live_requests(self) -> list[Resource]:
        """Return the requests that are alive, and withdraw those that are dead or out of time."""
        seen = []
        for attempt in self._deployment.record.wanted:
            resource = self._deployment.refresh(attempt) if attempt.sent_at else None
            if resource is None and attempt.outcome == "pending" and not self._was_deleted_unseen(attempt):
                continue
            if resource is None and attempt.resource_id in self._ending:
                self._withdraw(attempt, "failed", _unexplained())
                continue
            if resource is None or resource.state is ResourceState.DELETING:
                self._deployment.require_wanted()
                self._deployment.apply(transitions.end_recovery)  # someone wants it gone
                seen_as = resource.detail if resource else "gone"
                raise CloudError(
                    f"The request in {attempt.zone} is {seen_as}, and this command did not delete it.",
                    f"`tpuctl up {self._deployment.record.id}` makes another.",
                )
            is_ending = resource.state is ResourceState.ENDING  # waited for, or its reason would be lost
            if is_ending and attempt.api == "compute":
                self._ending.add(attempt.resource_id)
            if resource.is_dead and not is_ending:
                self._withdraw(attempt, "failed", resource.failure)
            elif overdue := self._timeout_error(attempt, resource):
                self._withdraw(
                    attempt, "timeout" if resource.state is ResourceState.QUEUED else "failed", overdue
                )
            else:
                seen.append(resource)
        return seen

    def _was_deleted_unseen(self, attempt: Attempt) -> bool:
        """Whether a request with no known outcome was made, and another machine has deleted it since."""
        deployment = self._deployment
        if not (attempt.sent_at and deployment.record.may_be_attached_elsewhere):
            return False
        if not deployment.provider.deletion_of(attempt.ref):
            return False
        deployment.apply(transitions.settle_request, attempt.resource_id, "created")
        return True

    def _timeout_error(self, attempt: Attempt, resource: Resource) -> TpuctlError | None:
        """Return the error for a request that is too long in one state. Raise it for one that must stay."""
        if resource.state is ResourceState.QUEUED:
            limit = float(attempt.valid_for or self._recipe.limits.queue)
            waited = (self._clock.now() - (attempt.sent_at or self._clock.now())).total_seconds()
        else:
            limit = _SECONDS_IN.get(resource.state, PROVISIONING_LIMIT.total_seconds())
            if self._since.get(attempt.resource_id, (None, 0))[0] != limit:
                self._since[attempt.resource_id] = (limit, self._clock.monotonic())
            waited = self._clock.monotonic() - self._since[attempt.resource_id][1]
        if waited <= limit:
            return None
        if resource.state is ResourceState.ENDING:
            return resource.failure
        if attempt.was_ready or resource.state is ResourceState.UNKNOWN:  # not ours to give up on
            raise CloudError(
                f"The TPU has been {resource.detail} for {span(limit)}.", "Try again later, or delete it."
            )
        hint = "Add zones or kinds of capacity, or try again."
        if resource.state is ResourceState.QUEUED and (attempt.api == "tpu" or limit < LONGEST_WAIT):
            hint = "A stock-out is often just a long wait. Raise limits.queue, or add zones or capacities."
        return QueueTimeoutError(f"Still {resource.detail} after {span(limit)}.", hint)

    def _withdraw(self, attempt: Attempt, why: Withdrawal, error: TpuctlError | None = None) -> None:
        self.acted = True
        self._deployment.apply(transitions.withdraw, attempt.resource_id, why)
        if error:
            end = End(at=self._clock.now(), kind="failed", reason=error.message)
            self._deployment.apply(transitions.note_end, attempt.resource_id, end)
        self._clearing_until = self._clock.monotonic() + _CLEARING_SECONDS
        if error:
            if isinstance(error, CapacityError) and not isinstance(error, QuotaError):
                error.hint = "\n".join(filter(None, [error.hint, *_silent_obstacles(attempt, self._recipe)]))
            self._failures[attempt.zone, attempt.capacity] = error
            if sum(map(len, rounds(self._recipe))) > 1:
                self._deployment.context.say(f"{attempt.zone}, {attempt.capacity}: {error.message}")

    def _clear_withdrawn(self, may_reinstate: bool) -> None:
        for attempt in self._deployment.record.withdrawn:
            removal = self._removals.setdefault(
                attempt.resource_id, Removal(self._deployment, attempt.resource_id)
            )
            with contextlib.suppress(TpuctlError):  # what is left over is the reaper's
                if may_reinstate and not removal.accepted and self._was_granted_after_all(attempt):
                    may_reinstate = False
                    self._deployment.apply(transitions.reinstate, attempt.resource_id)
                else:
                    removal.advance()

    def _was_granted_after_all(self, attempt: Attempt) -> bool:
        resource = (
            self._deployment.refresh(attempt) if attempt.withdrawn != "failed" and attempt.sent_at else None
        )
        return bool(resource and resource.state in (ResourceState.PROVISIONING, ResourceState.ACTIVE))

    def _request(self) -> None:
        """Send the pending requests, starting the next round if none is open."""
        record = self._deployment.record
        if not record.wanted:
            if record.withdrawn and self._clock.monotonic() < self._clearing_until:
                return
            self._next_round()
        for attempt in self._deployment.record.wanted:
            if attempt.outcome == "pending":
                self.acted = True
                self._line.progress(
                    f"requesting {self._recipe.tpu.type} in {attempt.zone}, {attempt.capacity}"
                )
                try:
                    request.send(self._deployment, attempt, self._recipe)
                except (UncertainCreateError, RateLimitError, NotSentError, CredentialsError):
                    raise
                except TpuctlError as error:
                    self._deployment.require_wanted()
                    self._withdraw(attempt, "failed", error)

    def _next_round(self) -> None:
        record = self._deployment.record
        assert record.search
        # One that only lost a race is asked again, if the winner has failed since.
        spent = {
            (a.zone, a.capacity) for a in record.resources[record.search.first :] if a.withdrawn != "lost"
        }
        left = [
            fresh for choices in rounds(self._recipe) if (fresh := [c for c in choices if c not in spent])
        ]
        if not left or self._seconds_left <= 0:
            raise self._final_error()
        is_first = len(record.resources) == record.search.first and not record.deadline
        share = (self._recipe.limits.queue if is_first else self._seconds_left) / len(left)
        attempts = request.new_attempts(record, self._recipe, left[0], max(int(share), 1))
        self._deployment.apply(transitions.add_requests, attempts)
        self._deployment.require_wanted()

    def _final_error(self) -> TpuctlError:
        errors = list(self._failures.values()) or [QueueTimeoutError("The time in the queue has run out.")]
        failures = self._failures.items()
        short_of_quota = {
            region_of(zone) for (zone, _), error in failures if is_held_by_requests(error.message)
        }
        # Waiting longer can cure a lack of capacity, so that is the news even if some zone was refused.
        worst = next((error for error in errors if isinstance(error, CapacityError)), errors[0])
        if len(errors) > 1:
            lines = [f"\n  {zone}, {kind}: {error.message}" for (zone, kind), error in self._failures.items()]
            worst.message = "No TPU could be had:" + "".join(lines)
            worst.hint = "\n".join(dict.fromkeys(error.hint for error in errors if error.hint))
        if short_of_quota:
            worst.hint = f"{worst.hint}{self._dead_requests(short_of_quota)}"
        return worst

    def _dead_requests(self, regions: set[str]) -> str:
        with contextlib.suppress(TpuctlError):
            listed = self._deployment.provider.list_all().resources
            dead = [
                r for r in listed if r.is_dead and r.ref.api == "tpu" and region_of(r.ref.zone) in regions
            ]
            lines = []
            for one in dead[:10]:
                remedy = (
                    f" (`tpuctl gc {self._deployment.record.target.flags}`)" if labels.is_ours(one) else ""
                )
                lines.append(f"\n  {one.ref.id} in {one.ref.zone}, {one.detail}{remedy}")
            return f"\nThese {len(dead)} dead requests hold quota:{''.join(lines)}" if dead else ""
        return ""
