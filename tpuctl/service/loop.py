"""The loop on a service's controller: look, decide, act, and say how it stands."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping

from tpuctl import errors
from tpuctl.agent.limits import budget_in, deadline_in
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.tpu.budget import as_time
from tpuctl.errors import StateError, TpuctlError, as_error
from tpuctl.events import Event
from tpuctl.service import allowance, policy
from tpuctl.service.demand import Demand
from tpuctl.service.errands import Errands
from tpuctl.service.home import Home, running_revision
from tpuctl.service.ledger import Member, Refusal
from tpuctl.service.placing import Offer
from tpuctl.service.policy import LONGEST_DRAIN, Delete, Goal, Replica
from tpuctl.service.proxy import ProxyDownError, Traffic
from tpuctl.service.replicas import Replicas
from tpuctl.service.upkeep import Upkeep
from tpuctl.service.wanted import Wanted
from tpuctl.state.files import write_atomically
from tpuctl.state.record import Record
from tpuctl.state.service_report import Progress, ReplicaState, ReplicaStatus

TICK_SECONDS = 1
_SAVE_SECONDS = 10  # of the counters. Any decision is saved at once
_DEADLINE_SECONDS = 5


class Loop:
    def __init__(
        self,
        context: Context,
        home: Home,
        replicas: Replicas,
        errands: Errands,
        read_metadata: Callable[[], Mapping[str, str]],
    ) -> None:
        self._context = context
        self._home = home
        self._replicas = replicas
        self._errands = errands
        self._read_metadata = read_metadata
        self._metadata: Mapping[str, str] = {}  # the controller's own, which has the limits
        self._budget_ends_at = math.inf
        self.ledger = home.ledger()
        self.progress = Progress()
        self._upkeep = Upkeep(context, home, self.ledger, replicas, errands)
        self._demand = Demand()
        self._details: dict[str, str] = {}
        self._ticked_at: float | None = None
        self._saved_at = -math.inf
        self._saved_event: str | None = None
        self._forwarded = self.ledger.totals.get("forwarded", 0)

    def note(self, event: Event) -> None:
        """Keep the latest step of each replica's start, for `status`."""
        if event.deployment in self.ledger.members and event.status == "running" and event.deployment:
            self._details[event.deployment] = f"{event.title}: {event.text}".removesuffix(": ")

    def run(self) -> None:
        """Tick until `down` stops the service. No error ends it."""
        clock = self._context.clock
        while not self._home.wanted().is_stopped:
            try:
                self.tick()
            except Exception as error:
                self._context.warn(as_error(error).message)
            clock.sleep(TICK_SECONDS)

    def tick(self) -> None:
        now = self._context.clock.now().timestamp()
        wanted = self._home.wanted()
        ledger = self.ledger
        if self._ticked_at is None:
            if not ledger.attempt and (wanted.has_predecessor or self._home.progress().seen_at):
                self._upkeep.expect_strays()
            self._upkeep.take_in_records()
            self._ticked_at = now
        if ledger.attempt != wanted.attempt:
            ledger.begin_attempt(wanted.attempt, now)
        self._errands.collect()
        self._send_errands()
        records = {replica: self._record(replica) for replica in ledger.members}
        self._upkeep.drop_unrecorded(records)
        traffic = self._traffic()
        seen = [self._see(replica, records[replica], traffic) for replica in ledger.members]
        self._follow_the_update(wanted, seen, now)
        goal = self._goal(wanted, seen, traffic, now)
        actions = policy.decide(goal, seen, ledger.setbacks, now)
        self._follow_the_limits(seen, now)
        if now >= self._upkeep.deadline:
            why = "budget is spent" if now >= self._budget_ends_at else "lifetime has ended"
            actions = [Delete(one.id, f"The service's {why}.") for one in seen if one.state != "deleting"]
        for action in actions:
            self._upkeep.act(action)
        self._count_usage(seen, now)
        try:
            self._save(now)  # before any request for a TPU
        except OSError as error:
            self._context.warn(f"Cannot write the ledger: {error.strerror}.")
        for replica in list(ledger.members):
            is_healthy = replica in traffic.healthy if traffic else None
            self._upkeep.tend(replica, records.get(replica), is_healthy)
        self._publish(wanted, goal, seen, traffic, is_quiet=not actions)

    def _follow_the_limits(self, seen: list[Replica], now: float) -> None:
        """Set the deadline, to which the leases are cut. At a budget, the controller ends last."""
        ledger = self.ledger
        ledger.began_at = ledger.began_at or now
        self._budget_ends_at = math.inf
        if budget := budget_in(self._metadata):
            billing = [ledger.members[one.id] for one in seen if _bills(one)]
            left = allowance.seconds_left(budget, now - ledger.began_at, ledger.usage, billing)
            if left < 2 * TICK_SECONDS:
                ledger.spent_budget = budget["dollars"]
            is_spent = ledger.spent_budget == budget["dollars"]
            self._budget_ends_at = now if is_spent else now + left
            if is_spent and not ledger.members:
                write_atomically(self._home.spent_budget, json.dumps(budget["dollars"]).encode())
        deadline = deadline_in(self._metadata)
        self._upkeep.deadline = min(deadline.timestamp() if deadline else math.inf, self._budget_ends_at)

    def _send_errands(self) -> None:
        def take(metadata: Mapping[str, str]) -> None:
            self._metadata = metadata

        def ignore(_: object) -> None:
            pass

        self._errands.start(("", "deadline"), self._read_metadata, take, ignore, _DEADLINE_SECONDS)
        self._errands.start(("", "sync"), self._home.proxy.sync, ignore, ignore, 60)
        self._upkeep.look_for_strays()

    def _record(self, replica: str) -> Record | None:
        """Return a replica's record. A damaged one is dropped, and the next listing finds its TPU."""
        try:
            return self._replicas.record(replica)
        except StateError:
            self._replicas.forget(replica)
            return None

    def _traffic(self) -> Traffic | None:
        with contextlib.suppress(ProxyDownError):
            traffic = self._home.proxy.traffic()
            self.ledger.note_counters(traffic.counters)
            return traffic
        return None

    def _see(self, replica: str, record: Record | None, traffic: Traffic | None) -> Replica:
        member = self.ledger.members[replica]
        return Replica(
            replica,
            member.revision,
            member.place,
            _state(member, record, is_healthy=not traffic or replica in traffic.healthy),
            traffic.requests[replica] if traffic else None,
            member.trouble,
            member.may_bill,
            member.draining_since,
            _rotate_at(record),
            member.was_found,
        )

    def _follow_the_update(self, wanted: Wanted, seen: list[Replica], now: float) -> None:
        """Note when the wanted revision has answered, and end an update that no place has a TPU for."""
        ledger = self.ledger
        if ledger.serving == wanted.revision or ledger.update_failed:
            return
        revision = wanted.revisions[wanted.revision]
        its_own = [one for one in seen if one.revision == wanted.revision and not one.trouble]
        if any(one.state == "ready" for one in its_own):
            ledger.previous = ledger.serving
            ledger.serving = wanted.revision
            ledger.note_event("revision", f"Revision {wanted.revision} has answered.", now)
            return
        refusals = self._refusals_of_all(wanted, revision.offer)
        may_come = any(one.error["kind"] == "queue_timeout" for one in refusals)
        has_time = now < ledger.attempt_at + revision.recipe.limits.queue
        is_granted = any(one.state in ("provisioning", "starting") for one in its_own)
        if refusals and not is_granted and not (may_come and has_time):
            error = _no_tpu(refusals)
            if ledger.serving is None:
                ledger.failure = error.to_json()
            else:
                self._upkeep.fail_update(error)

    def _refusals_of_all(self, wanted: Wanted, offer: Offer) -> list[Refusal]:
        """Return each place's refusal if all have refused, of those for the floor or those for the rest."""
        by_place = {(one.zone, one.capacity): one for one in self.ledger.refusals}
        for places in (offer.places(), offer.places(never_spot=True) if wanted.rules.on_demand else []):
            if places and all(place in by_place for place in places):
                return [by_place[place] for place in places]
        return []

    def _goal(self, wanted: Wanted, seen: list[Replica], traffic: Traffic | None, now: float) -> Goal:
        ledger = self.ledger
        rules = wanted.rules
        revision = running_revision(wanted, ledger)
        is_on_trial = revision != ledger.serving
        staying = [one for one in seen if one.state not in ("draining", "deleting") and not one.trouble]
        if not (
            traffic and self.progress.seen_at and self._upkeep.has_listed
        ):  # an unknown load ends nothing
            self._demand.note_need(len(staying), now)
        if is_on_trial or (staying and all(one.state in ("provisioning", "starting") for one in staying)):
            self._demand.note_need(1, now)  # a cold start may take longer than its client waits
        if traffic:
            forwarded = ledger.totals.get("forwarded", 0)  # a short request can fall between two looks
            load = max(traffic.requests.total() + traffic.held, forwarded > self._forwarded)
            self._forwarded = forwarded
            self._demand.note_load(load, rules, now)
        target, why = self._demand.target(rules, now)
        if is_on_trial and target == 1 > rules.replicas.min:
            why = "A revision is tried on one replica, even with no load."
        earlier = wanted.revisions.get(ledger.serving or 0) if is_on_trial else None
        return Goal(
            target=target,
            most=rules.replicas.max,
            surge=rules.surge,
            on_demand=rules.on_demand,
            wanted=wanted.revisions[revision].offer,
            fallback=earlier.offer if earlier else None,
            may_buy=self._upkeep.has_listed and ledger.may_buy(now),
            one_at_a_time=bool(ledger.failures) and (is_on_trial or ledger.failures > 1),
            why=why,
        )

    def _count_usage(self, seen: list[Replica], now: float) -> None:
        for one in seen:
            if _bills(one):
                self.ledger.note_usage(self.ledger.members[one.id], now - (self._ticked_at or now), now)
        self._ticked_at = now

    def _save(self, now: float) -> None:
        latest = self.ledger.events[-1].key if self.ledger.events else None
        mark = f"{latest} {self.ledger.attempt} {self.ledger.failure} {sorted(self.ledger.members)}"
        if mark != self._saved_event or now - self._saved_at >= _SAVE_SECONDS:
            self._home.save(self.ledger)
            self._saved_event = mark
            self._saved_at = now

    def _publish(
        self, wanted: Wanted, goal: Goal, seen: list[Replica], traffic: Traffic | None, is_quiet: bool
    ) -> None:
        ledger = self.ledger
        self._details = {
            replica: text for replica, text in self._details.items() if replica in ledger.members
        }
        misplaced = policy.misplaced(goal, seen)
        current = [one for one in seen if one.state == "ready" and one.id not in misplaced]
        is_short = len(current) < goal.target
        refusals = self._refusals_of_all(wanted, goal.wanted) if is_short else []
        others = [one for one in seen if one.revision != goal.wanted.revision or one.state == "draining"]
        self.progress = Progress(
            seen_at=self._context.clock.now(),
            turn=wanted.turn,
            target=goal.target,
            under_way=traffic.requests.total() if traffic else None,
            held=traffic.held if traffic else None,
            replicas=[self._status(one) for one in seen],
            is_settled=bool(traffic) and is_quiet and not is_short and not others,
            is_halted=ledger.is_halted,
            failure=ledger.failure,
            shortage=_no_tpu(refusals).message if refusals else None,
            budget_ends_at=as_time(self._budget_ends_at),
        )
        self._home.save(self.progress)

    def _status(self, seen: Replica) -> ReplicaStatus:
        member = self.ledger.members[seen.id]
        return ReplicaStatus(
            **member.model_dump(include={"name", "zone", "capacity", "revision", "accelerator"}),
            id=seen.id,
            state=seen.state,
            requests=seen.requests,
            detail=member.trouble
            or (None if member.joined_at or member.is_deleting else self._details.get(seen.id)),
        )


def _bills(replica: Replica) -> bool:
    return replica.may_bill and replica.state not in ("queued", "provisioning", "deleting")


def _state(member: Member, record: Record | None, is_healthy: bool) -> ReplicaState:
    if member.is_deleting:
        return "deleting"
    if member.draining_since:
        return "draining"
    if member.joined_at:
        return "ready" if is_healthy else "unhealthy"
    if member.was_found or (record and record.hosts):
        return "starting"
    return "provisioning" if record and record.state == "provisioning" else "queued"


def _rotate_at(record: Record | None) -> float | None:
    """Return when to replace a TPU that Google will end: in time to queue, start and drain."""
    attempt = record.current if record and record.has_recipe else None
    if not (record and attempt and attempt.run_duration and attempt.granted_at):
        return None
    limits = record.effective_json["limits"]
    lead = min(3 * limits["queue"] + limits["ready"] + LONGEST_DRAIN, attempt.run_duration / 2)
    return float(attempt.granted_at.timestamp() + attempt.run_duration - lead)


def _no_tpu(refusals: list[Refusal]) -> TpuctlError:
    error = errors.from_json(refusals[-1].error)
    lines = [f"\n  {one.zone}, {one.capacity}: {one.error['message']}" for one in refusals]
    error.message = "No TPU could be had:" + "".join(lines)
    return error
