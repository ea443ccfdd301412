"""Leftovers: dead requests, expired deployments, and deletions that were never finished."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tpuctl.agent.limits import deadline_in
from tpuctl.clock import rfc3339
from tpuctl.cloud.provider import Listing, Resource, ResourceState, Rule, Target
from tpuctl.deployment import down
from tpuctl.deployment.core import labels, recovery
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import is_attended
from tpuctl.deployment.serving import firewall
from tpuctl.deployment.tpu import discovery
from tpuctl.deployment.tpu.discovery import Found
from tpuctl.errors import TpuctlError
from tpuctl.state import deadlines, transitions
from tpuctl.state.record import Attempt, Condition, Record


@dataclass(frozen=True)
class Leftover:
    id: str
    name: str
    reason: str
    target: Target
    resources: list[Resource]
    whole: bool  # all of the deployment, or only some requests of one that lives on
    only_if: Condition | None = None  # judged again as each resource is deleted
    absent: Sequence[str] = ()  # recorded requests that Google does not have
    rule: Rule | None = None  # a firewall rule whose TPU has gone
    is_lifeless: bool = False  # no request of it lives, listed or recorded
    service: Found | None = None  # with the replicas and the address that go with these resources

    @property
    def parts(self) -> dict[str, str]:
        """What is to be deleted: each name, with the words for it."""
        replicas = self.service.replicas if self.service else []
        addresses = self.service.addresses if self.service else []
        return {
            **{one.ref.id: f"{one.ref.id} in {one.ref.zone}" for one in [*self.resources, *replicas]},
            **{one.name: f"address {one.value} in {one.region}" for one in addresses},
            **({self.rule.name: f"firewall rule {self.rule.name}"} if self.rule else {}),
        }


@dataclass
class Sweep:
    leftovers: list[Leftover] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)


def find(context: Context, targets: list[Target], all_owners: bool) -> Sweep:
    sweep = Sweep()
    records = {record.id: record for record in context.store.live()}
    for target in targets:
        if not (read := discovery.read(context, target)):
            sweep.unreachable.append(target.project)
            continue
        listing, mine = read
        sweep.unreachable += listing.unreachable
        addresses = discovery.addresses_in(context, target)
        everyones = {found.id: found for found in discovery.group(target, listing, None, addresses)}
        ids = [found.id for found in everyones.values() if all_owners or found.owner == mine]
        for deployment_id in dict.fromkeys([*ids, *(r.id for r in records.values() if r.target == target)]):
            try:
                if deployment_id not in records and context.store.exists(deployment_id):
                    context.store.load(deployment_id)  # raises if it cannot be read
                leftover = _judge(context, target, everyones.get(deployment_id), records.get(deployment_id))
            except TpuctlError as error:
                context.warn(f"Cannot read deployment {deployment_id}. {error.message}")
                sweep.unreachable.append(deployment_id)
                continue
            if leftover := _with_its_service(leftover, everyones.get(deployment_id), listing):
                sweep.leftovers.append(leftover)
        for rule in firewall.ours_in(context, target, None if all_owners else mine):
            if rule.labels[labels.ID] not in records and _has_no_tpu(context, target, rule, listing):
                _add_rule(sweep, target, rule)
    return sweep


def _with_its_service(leftover: Leftover | None, found: Found | None, listing: Listing) -> Leftover | None:
    """Return a leftover as all of its service, unless a controller of that may live."""
    if not (leftover and found and found.is_service):
        return leftover
    if leftover.only_if == "dead" and not leftover.is_lifeless:
        return leftover
    if leftover.only_if == "dead" and not found.resources and (listing.unreachable or listing.hidden):
        return None
    if leftover.only_if == "dead":
        leftover = replace(leftover, reason="a service whose controller is gone or stopped", whole=True)
    return replace(leftover, service=found) if leftover.whole else leftover


def _has_no_tpu(context: Context, target: Target, rule: Rule, listing: Listing) -> bool:
    if (project := rule.labels.get(labels.PROJECT, target.project)) != target.project:  # Shared VPC
        if not (read := discovery.read(context, replace(target, project=project))):
            return False
        listing = read[0]
    its_own = [found for found in listing.resources if found.labels.get(labels.ID) == rule.labels[labels.ID]]
    return not (listing.unreachable or listing.hidden) and all(resource.is_dead for resource in its_own)


def _add_rule(sweep: Sweep, target: Target, rule: Rule) -> None:
    for index, leftover in enumerate(sweep.leftovers):
        if leftover.id == rule.labels[labels.ID]:
            sweep.leftovers[index] = replace(leftover, rule=rule)
            return
    reason = "a firewall rule whose TPU has gone"
    sweep.leftovers.append(
        Leftover(rule.labels[labels.ID], rule.labels[labels.NAME], reason, target, [], False, rule=rule)
    )


def still_left(context: Context, sweep: Sweep, targets: list[Target], all_owners: bool) -> Sweep:
    """Return the leftovers that have not changed. While the user was asked, `up` may have made a new TPU."""

    def verdict(leftover: Leftover) -> object:
        return leftover.id, leftover.whole, [resource.ref for resource in leftover.resources]

    shown = list(map(verdict, sweep.leftovers))
    now = find(context, targets, all_owners)
    return Sweep([leftover for leftover in now.leftovers if verdict(leftover) in shown], now.unreachable)


def prepare(context: Context, leftover: Leftover) -> Deployment | None:
    """Mark the listed resources for deletion, and nothing else. None if a command works on them now."""
    record = context.store.named(leftover.id)
    ids = [resource.ref.id for resource in leftover.resources]
    if not record or record.state == "deleted":
        if not (leftover.resources or leftover.service):
            return discovery.adopt_rule(context, leftover.target, leftover.rule) if leftover.rule else None
        found = (leftover.service or Found(leftover.target, leftover.resources)).as_record(context)
        deployment = discovery.adopt_for_deletion(context, found, not leftover.whole, leftover.only_if)
        if leftover.rule:
            firewall.remember(deployment, leftover.rule)
        return deployment
    deployment = Deployment(context, record)
    if record.intent == "down":
        return deployment
    if leftover.whole and leftover.only_if != "expired" and is_attended(deployment):
        return None
    deployment.apply(
        transitions.give_up_leftovers,
        discovery.as_attempts(leftover.resources),
        [*ids, *leftover.absent],
        leftover.only_if,
    )
    return deployment


def finish(deployment: Deployment, leftover: Leftover) -> None:
    """Delete what `prepare` has marked. The record is closed only if nothing has come to live meanwhile."""
    if deployment.record.intent == "up":
        down.remove_withdrawn(deployment)
        if leftover.whole and not deployment.is_locked:
            deployment.apply(transitions.begin_deletion_if_empty, f"`gc` cleared it: {leftover.reason}.")
    if deployment.record.intent == "down":
        down.down(deployment)


def was_spared(deployment: Deployment, leftover: Leftover) -> bool:
    gone = [attempt.ref for attempt in deployment.record.resources if attempt.outcome == "gone"]
    return any(resource.ref not in gone for resource in leftover.resources)


def _judge(context: Context, target: Target, found: Found | None, record: Record | None) -> Leftover | None:
    """Return what is left over of one deployment, if anything."""
    resources = found.resources if found else []
    known = record or found
    assert known
    leftover = functools.partial(Leftover, known.id, known.name, target=target)

    def among(attempts: list[Attempt]) -> list[Resource]:
        return [resource for resource in resources if resource.ref in [attempt.ref for attempt in attempts]]

    if record and record.intent == "down":
        return leftover("its deletion was not finished", resources=among(record.open_attempts), whole=True)
    if record and record.borrowed_tpu:  # it has no request of tpuctl's
        return None
    if found and found.resources and (deadline := _expired(context, target, found.main, record)):
        return leftover(f"expired at {deadline}", resources=resources, whole=True, only_if="expired")
    losers = among(record.withdrawn) if record else []
    if record and is_attended(Deployment(context, record)):
        return leftover("a request that it has given up", resources=losers, whole=False) if losers else None
    dead = [resource for resource in resources if resource.is_dead or resource in losers]
    # A listing may lack a zone, so only a look at each recorded request shows that nothing lives.
    attempts = record.wanted if record and len(dead) == len(resources) else []
    recorded = {attempt.resource_id: context.cloud(target).get(attempt.ref) for attempt in attempts}
    nothing_lives = len(dead) == len(resources) and all(r is None or r.is_dead for r in recorded.values())
    if not (dead or nothing_lives):
        return None
    # Its maker's guardian, which may be off for now, goes by the preempted request.
    is_theirs = record and record.attached and not recovery.reason_not_to_replace(record, context.clock.now())
    if is_theirs and nothing_lives and any(one.state is ResourceState.PREEMPTED for one in dead):
        return None
    words = ", ".join(sorted({resource.detail for resource in dead}))
    return leftover(
        f"{words}, and holds quota" if dead else "has no TPU any more",
        resources=dead,
        whole=nothing_lives and record is not None,
        only_if="dead",
        absent=list(recorded) if nothing_lives else [],
        is_lifeless=nothing_lives,
    )


def _expired(context: Context, target: Target, resource: Resource, record: Record | None) -> str | None:
    """Return the deadline if it has passed. It is read from the node: the request's copy never changes."""
    live = context.cloud(target).get(resource.ref) if resource.state is ResourceState.ACTIVE else None
    if not (live and live.node) or deadlines.undone(
        record.deadline_changes if record else [], live.node.metadata
    ):
        return None
    deadline = deadline_in(live.node.metadata)
    return rfc3339(deadline) if deadline and deadline < context.clock.now() else None
