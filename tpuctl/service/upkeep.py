"""Carrying each replica from its start to its end, and writing down what becomes of it."""

import functools
import math
from collections.abc import Mapping
from datetime import UTC, datetime

from tpuctl.advice import ID
from tpuctl.cloud.provider import ZoneBarredError
from tpuctl.deployment import failure
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.observe import Observation
from tpuctl.deployment.tpu.discovery import Found
from tpuctl.errors import CapacityError, PreemptedError, ServerError, TpuctlError
from tpuctl.service.errands import Errands
from tpuctl.service.home import Home
from tpuctl.service.ledger import STEADY_SECONDS, Ledger, Member
from tpuctl.service.policy import Action, Drain, Start
from tpuctl.service.replicas import Replicas
from tpuctl.state.record import Record, ReplicaOf

_LISTING_SECONDS = 60
_LOOK_SECONDS = 3
_RETRY_SECONDS = 10
_SILENT_SECONDS = 30  # of failed health checks, after which a replica is given up
_RESTART_SECONDS = 900  # the same while its VM is starting the server again


class Upkeep:
    def __init__(
        self, context: Context, home: Home, ledger: Ledger, replicas: Replicas, errands: Errands
    ) -> None:
        self._context = context
        self._home = home
        self._ledger = ledger
        self._replicas = replicas
        self._errands = errands
        self._down_since: dict[str, float] = {}
        self._dropped: set[str] = set()  # since the last listing
        self.has_listed = False  # until then, there may be replicas that it does not know of
        self.deadline = math.inf  # of the whole service

    @property
    def _now(self) -> float:
        return self._context.clock.now().timestamp()

    def take_in_records(self) -> None:
        """Make a member of each replica that has a record."""
        for record in self._replicas.recorded():
            if record.id not in self._ledger.members and record.replica_of:
                attempt = record.resources[-1] if record.resources else None
                place = (attempt.zone, attempt.capacity) if attempt else ("", "")
                self._add_found(record.id, record.name, record.replica_of, record.accelerator, *place)

    def drop_unrecorded(self, records: Mapping[str, Record | None]) -> None:
        """Forget the members whose records are lost, and buy nothing until a listing has found their TPUs."""
        for replica, record in records.items():
            member = self._ledger.members[replica]
            if not record and (member.joined_at or member.was_found) and not self._errands.under_way(replica):
                del self._ledger.members[replica]
                self._dropped.add(replica)
                self.expect_strays()

    def expect_strays(self) -> None:
        self.has_listed = False
        self._ledger.strays_until = self._now + self._home.wanted().rules.lease

    def look_for_strays(self) -> None:
        """List the replicas by their labels, and take over those that the ledger lacks."""
        known = set(self._ledger.members)  # one that ends during the listing is no stray
        pause = _LISTING_SECONDS if self.has_listed else _LOOK_SECONDS
        adopt = functools.partial(self._adopt, known)
        self._errands.start(("", "list"), self._replicas.listed, adopt, self._warn, pause)

    def act(self, action: Action) -> None:
        ledger = self._ledger
        if isinstance(action, Start):
            replica, name = self._replicas.new_name()
            accelerator = self._home.wanted().revisions[action.revision].recipe.tpu.type
            place = action.place._asdict()
            ledger.members[replica] = Member(
                name=name, revision=action.revision, accelerator=accelerator, started_at=self._now, **place
            )
            what = f"{accelerator}, {action.place}, revision {action.revision}."
            self._note(replica, "requested", f"{what} {action.reason}")
        elif isinstance(action, Drain):
            self._home.proxy.drain(action.replica)
            ledger.members[action.replica].draining_since = self._now
            self._note(action.replica, "draining", action.reason)
        else:
            member = ledger.members[action.replica]
            member.is_deleting = True
            if not member.trouble:  # which has had an event of its own
                self._note(action.replica, "ended", action.reason)

    def tend(self, replica: str, record: Record | None, is_healthy: bool | None) -> None:
        """Start whatever work this replica needs now."""
        member = self._ledger.members[replica]
        if "adopt" in self._errands.under_way(replica):
            return
        if member.is_deleting:
            self._delete(replica, member, record)
            return
        if record and record.intent == "down":
            if "up" not in self._errands.under_way(replica):
                self._give_up(replica, "ended", "It cannot be used, or was being deleted already.")
            return
        if record:
            self._renew(replica, record)
        if member.trouble or (member.was_found and not record):
            return
        if not member.joined_at:
            work = functools.partial(self._replicas.bring_up, replica, member, self.deadline - self._now)
            failed = functools.partial(self._not_brought_up, replica)
            self._errands.start((replica, "up"), work, self._join, failed, _RETRY_SECONDS)
        elif is_healthy is False:
            self._down_since.setdefault(replica, self._now)
            look = functools.partial(self._replicas.look, replica)
            judge = functools.partial(self._judge, replica)
            self._errands.start((replica, "look"), look, judge, self._warn, _LOOK_SECONDS)
        else:
            self._down_since.pop(replica, None)
            is_steady = self._now - member.joined_at > STEADY_SECONDS
            if is_steady and member.started_at >= self._ledger.failed_at:
                self._ledger.forgive()

    def _adopt(self, known: set[str], listing: tuple[list[Found], list[str]]) -> None:
        listed, unread = listing
        if not unread:
            self._ledger.strays_until = 0
        self.has_listed = self._now >= self._ledger.strays_until
        if not self.has_listed:
            self._context.warn(f"It buys nothing until it has looked for replicas in {', '.join(unread)}.")
        known -= self._dropped
        self._dropped.clear()
        for found in listed:
            parent = labels.replica_of(found.main.labels)
            if parent and found.id not in {*known, *self._ledger.members}:
                main = found.main
                self._add_found(found.id, found.name, parent, main.accelerator, main.ref.zone, main.capacity)
                work = functools.partial(self._replicas.adopt, found)
                self._errands.start((found.id, "adopt"), work, lambda _: None, self._warn, 0)
        if self.has_listed:
            for replica in self._home.proxy.backends.keys() - self._ledger.members.keys():
                self._home.proxy.remove(replica)

    def _add_found(
        self, replica: str, name: str, parent: ReplicaOf, accelerator: str, zone: str, capacity: str
    ) -> None:
        revisions = self._home.wanted().revisions
        alike = [number for number, one in revisions.items() if one.fingerprint == parent.fingerprint]
        revision = parent.revision if parent.revision in alike else max(alike, default=0)
        self._ledger.members[replica] = Member(
            name=name,
            revision=revision,
            accelerator=accelerator,
            zone=zone,
            capacity=capacity,
            started_at=self._now,
            was_found=True,
        )
        self._note(replica, "adopted", "It was found by its labels.")

    def _join(self, record: Record) -> None:
        member = self._ledger.members.get(record.id)
        if not member or member.is_deleting or not record.exposure:
            return
        self._home.proxy.add(record.id, member.name, record.exposure.bind, record.exposure.port)
        is_first = not any(
            one.joined_at and one.revision == member.revision for one in self._ledger.members.values()
        )
        member.joined_at = self._now
        is_earlier = member.revision in self._home.wanted().revisions.keys() - {self._home.wanted().revision}
        if is_earlier and self._ledger.serving is None:  # the ledger was lost, during or after an update
            self._ledger.serving = member.revision
        self._ledger.note_grant(member.place)
        self._note(record.id, "ready", "It has answered, and gets requests.")
        with self._home.changing() as wanted:
            if is_first and member.revision in wanted.revisions:
                wanted.revisions[member.revision].learn(record.pins, record.model_facts)

    def _not_brought_up(self, replica: str, error: TpuctlError) -> None:
        member = self._ledger.members.get(replica)
        if not member or member.is_deleting:
            return
        record = self._replicas.record(replica)
        # Google has refused the request, or failed it, whatever kind of error its words make.
        was_refused = bool(record and record.resources and not (record.wanted or record.hosts))
        if isinstance(error, PreemptedError):
            self._ledger.note_refusal(member.place, CapacityError(error.message), self._now)
            self._lose(replica, "preempted", error.message)
        elif isinstance(error, CapacityError | ZoneBarredError) or (was_refused and failure.may_pass(error)):
            self._ledger.note_refusal(member.place, _for_the_user(error, replica), self._now)
            self._give_up(replica, "failed", f"No TPU, {member.place}. {error.message}")
        elif failure.may_pass(error):
            self._warn(error)
        else:
            self._fail(replica, error)

    def _judge(self, replica: str, seen: Observation) -> None:
        """Decide about a replica that fails HAProxy's health checks, by what Google and its VM say."""
        member = self._ledger.members.get(replica)
        if not member or member.is_deleting or member.trouble or replica not in self._down_since:
            return
        patience = _RESTART_SECONDS if seen.state == "starting" else _SILENT_SECONDS
        if not seen.node and seen.state in ("preempted", "failed", "deleting", "deleted"):
            kind = "preempted" if seen.state == "preempted" else "ended"
            reason = "Google has preempted it." if kind == "preempted" else f"Its TPU is {seen.state}."
            self._lose(replica, kind, reason, may_bill=seen.state in ("failed", "deleting"))
        elif self._now - self._down_since[replica] > patience:
            found = seen.diagnosis
            why = found.message if found else seen.detail or "Its VM reports no fault."
            error = ServerError(
                f"It has stopped answering. {why}",
                found.hint if found else None,
                log=found.log if found else (),
            )
            if self._now - (member.joined_at or 0) < STEADY_SECONDS + patience:
                self._fail(replica, error)
            else:
                self._give_up(replica, "crashed", error.message)

    def _fail(self, replica: str, error: TpuctlError) -> None:
        ledger = self._ledger
        member = ledger.members[replica]
        self._give_up(replica, "crashed" if member.joined_at else "failed", error.message)
        if member.was_found:
            return
        error = _for_the_user(error, replica)
        wanted = self._home.wanted().revision
        if ledger.serving not in (None, wanted) and member.revision == wanted:
            self.fail_update(error)
        elif member.revision in (wanted, ledger.serving):
            was_halted = ledger.is_halted
            ledger.note_failure(member, error, self._now)
            if ledger.is_halted and not was_halted:
                halted = f"{ledger.failures} tries in a row have failed, so it buys no more TPUs."
                ledger.note_event("halted", f"{halted} `tpuctl up {ID}` tries again.", self._now)

    def fail_update(self, error: TpuctlError) -> None:
        ledger = self._ledger
        if not ledger.update_failed:
            ledger.update_failed = True
            ledger.failure = error.to_json()
            stays = f"Revision {self._home.wanted().revision} has failed, and {ledger.serving} serves on."
            ledger.note_event("update-failed", f"{stays} {error.message}", self._now)

    def _lose(self, replica: str, kind: str, reason: str, may_bill: bool = False) -> None:
        member = self._ledger.members[replica]
        member.may_bill = may_bill
        if kind == "preempted":
            self._ledger.preempted[member.zone] = self._now
        self._give_up(replica, kind, reason)

    def _give_up(self, replica: str, kind: str, reason: str) -> None:
        member = self._ledger.members[replica]
        if not member.trouble:
            member.trouble = reason.replace(f" {replica}", f" {ID}")
            self._note(replica, kind, member.trouble)

    def _renew(self, replica: str, record: Record) -> None:
        lease = self._home.wanted().rules.lease
        until = int(min(self._now + lease, self.deadline))
        held = record.deadline.timestamp() if record.deadline and record.hosts else None
        if held and until != held and (held - self._now < lease * 2 / 3 or until < held):
            work = functools.partial(self._replicas.renew, replica, datetime.fromtimestamp(until, UTC))
            self._errands.start((replica, "renew"), work, lambda _: None, self._warn, min(lease / 10, 30))

    def _delete(self, replica: str, member: Member, record: Record | None) -> None:
        if replica in self._home.proxy.backends:
            self._home.proxy.remove(replica)
        if record and record.intent == "up":
            self._replicas.cancel(replica, member.trouble or "Its service no longer needs it.")
        if self._errands.under_way(replica) - {"delete"}:
            return

        def ended(_: None) -> None:
            self._replicas.forget(replica)
            self._errands.forget(replica)
            self._down_since.pop(replica, None)
            del self._ledger.members[replica]

        work = functools.partial(
            self._replicas.delete, replica, keeps_logs=bool(member.trouble and member.may_bill)
        )
        self._errands.start((replica, "delete"), work, ended, self._warn, _RETRY_SECONDS)

    def _note(self, replica: str, kind: str, reason: str) -> None:
        name = self._ledger.members[replica].name
        self._ledger.note_event(kind, f"{name}: {reason}", self._now, name)
        self._context.say(f"{name}: {kind}. {reason}")

    def _warn(self, error: TpuctlError) -> None:
        self._context.warn(error.message)


def _for_the_user(error: TpuctlError, replica: str) -> TpuctlError:
    """Return the error with its advice aimed at the service, since only the controller knows the replica."""
    error.aftermath = None
    error.message = error.message.replace(f" {replica}", f" {ID}")
    error.hint = error.hint and error.hint.replace(f" {replica}", f" {ID}")
    return error
