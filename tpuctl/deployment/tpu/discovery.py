"""Finding deployments by their labels, whatever this machine remembers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tpuctl.cloud.provider import Address, Listing, NoEndpointError, Resource, ResourceState, Rule, Target
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import AccessError, TeardownError, TpuctlError, UsageError
from tpuctl.state import transitions
from tpuctl.state.record import Attempt, Condition, Record, ServiceParts

_LIVELIEST_LAST = [
    ResourceState.FAILED, ResourceState.PREEMPTED, ResourceState.ENDING, ResourceState.DELETING,
    ResourceState.UNKNOWN, ResourceState.QUEUED, ResourceState.PROVISIONING, ResourceState.ACTIVE,
]  # fmt: skip


@dataclass(frozen=True)
class Found:
    """The resources that carry one deployment's id. A service may have lost those, and have only the rest."""

    target: Target
    resources: list[Resource] = field(default_factory=list)
    replicas: list[Resource] = field(default_factory=list)
    addresses: list[Address] = field(default_factory=list)

    @property
    def main(self) -> Resource:
        return self.resources[-1]

    @property
    def id(self) -> str:
        return self._labels[labels.ID]

    @property
    def name(self) -> str:
        return self._labels[labels.NAME]

    @property
    def owner(self) -> str:
        return self._labels[labels.OWNER]

    @property
    def is_service(self) -> bool:
        return self._labels.get(labels.SERVICE) == self.id

    @property
    def _labels(self) -> Mapping[str, str]:
        if self.resources:
            return self.main.labels
        held = self.replicas[-1].labels if self.replicas else self.addresses[-1].labels
        service = labels.replica_of(held)
        return {**held, labels.ID: service.id, labels.NAME: service.name} if service else held

    def __str__(self) -> str:
        if not self.resources:
            return "a service without its controller"
        return f"{self.main.accelerator} in {self.main.ref.zone}, {self.main.detail}"

    def as_record(self, context: Context) -> Record:
        """Return a record of all that labels can tell. It has no recipe, which is on the VM."""
        created_at = self.main.created_at if self.resources else None
        record = _from_labels(self.target, self._labels, created_at or context.clock.now())
        accelerator = "".join(one.accelerator for one in [*self.resources, *self.replicas][-1:])
        return record.model_copy(
            update={"accelerator": accelerator, "resources": as_attempts(self.resources)}
        )


def _from_labels(target: Target, held: Mapping[str, str], created_at: datetime) -> Record:
    is_service = held.get(labels.SERVICE) == held[labels.ID]
    return Record(
        id=held[labels.ID],
        name=held[labels.NAME],
        created_at=created_at,
        owner=held[labels.OWNER],
        project=target.project,
        endpoint=target.endpoint,
        sandbox=target.sandbox,
        accelerator="",
        ssh_user="",
        recipe={},
        effective={"serve": [], "limits": {}, "tpu": {}, "ssh": {"port": 22}},
        service=ServiceParts(may_have_replicas=True) if is_service else None,
        replica_of=None if is_service else labels.replica_of(held),
    )


def adopt_rule(context: Context, target: Target, rule: Rule) -> Deployment:
    """Record a firewall rule whose TPU has gone, so that `down` can delete it."""
    record = _from_labels(target, rule.labels, context.clock.now())
    transitions.note_rule(record, rule)
    return adopt_for_deletion(context, record, is_partial=True)


def group(
    target: Target, listing: Listing, owner: str | None, addresses: Sequence[Address] = ()
) -> list[Found]:
    """Return the deployments of one owner, or of all. A replica counts as a part of its service."""
    by_id: dict[str, Found] = defaultdict(lambda: Found(target))
    for resource in sorted(listing.resources, key=lambda resource: _LIVELIEST_LAST.index(resource.state)):
        if labels.is_ours(resource) and owner in (None, resource.labels[labels.OWNER]):
            if service := labels.replica_of(resource.labels):
                by_id[service.id].replicas.append(resource)
            else:
                by_id[resource.labels[labels.ID]].resources.append(resource)
    for address in addresses:
        if labels.is_ours(address) and owner in (None, address.labels[labels.OWNER]):
            by_id[address.labels[labels.ID]].addresses.append(address)
    return list(by_id.values())


def addresses_in(context: Context, target: Target) -> list[Address]:
    """Return the addresses of services. Who may not list them could not have reserved one."""
    try:
        return context.cloud(target).addresses().list_all()
    except (AccessError, NoEndpointError):
        pass
    except TpuctlError as error:
        context.warn(f"Could not look for reserved addresses in project {target.project}. {error.message}")
    return []


def caller(context: Context, target: Target) -> str:
    """Return the owner label of the account in use."""
    return labels.owner_of(context.cloud(target).account())


def read(context: Context, target: Target) -> tuple[Listing, str] | None:
    """Return a project's listing and the caller's owner label. If it cannot be read, warn."""
    try:
        listing = context.cloud(target).list_all()
        for api in listing.hidden:
            context.warn(f"What the {api} has in project {target.project} is not shown. {listing.why_hidden}")
        return listing, caller(context, target)
    except TpuctlError as error:
        context.warn(f"Cannot read project {target.project}. {error.message} {error.hint or ''}".strip())
        return None


def only_match(matches: list[Found], name: str) -> Found:
    if len(matches) > 1:
        listed = "".join(f"\n  {found.id}: {found}" for found in matches)
        raise UsageError(
            f"{len(matches)} deployments are called {name}:{listed}", "Give the id in place of the name."
        )
    return matches[0]


def find_own(
    context: Context, target: Target, name: str, zone: str | None, was_attached: bool = False
) -> tuple[Found | None, TeardownError | None]:
    """Return the caller's deployment of this name or id, and an error if some zone could hide more of it."""
    try:
        listing = context.cloud(target).list_all(zone)
        owner = None if was_attached else caller(context, target)
    except TpuctlError as error:
        raise TeardownError(
            f"Cannot look for {name} in project {target.project}. {error.message}", error.hint
        ) from error
    own = group(target, listing, owner, addresses_in(context, target))
    matches = [found for found in own if name in (found.name, found.id)]
    others = [found for found in group(target, listing, None) if found.id == name]
    if others and not matches:
        raise UsageError(
            f"{name} is another account's deployment.",
            f"To delete it, first run: tpuctl attach {others[0].id} {target.flags}",
        )
    unread = [*listing.unreachable, *([] if matches else listing.hidden)]
    unread_error = TeardownError(
        f"Could not read {', '.join(unread)}, so whether {name} has anything there is unknown.",
        "Try again later, or name its zone with --zone." if listing.unreachable else listing.why_hidden,
    )
    found = only_match(matches, name) if matches else None
    return found, unread_error if unread else None


def adopt_for_deletion(
    context: Context, record: Record, is_partial: bool = False, only_if: Condition | None = None
) -> Deployment:
    """Store a record made from labels, so that its deletion is finished even if this command is killed."""
    record = record.model_copy(update={"partial": is_partial})
    transitions.begin_deletion(record)
    if only_if:
        transitions.withdraw_keeping_hosts(record, only_if=only_if)
    context.store.add(record)
    return Deployment(context, record)


def merge_unknown(deployment: Deployment, resources: list[Resource]) -> list[Attempt]:
    """Record the resources that another machine made for this deployment, and return them."""
    record = deployment.reload()
    known = [attempt.resource_id for attempt in record.open_attempts]
    new = [_attempt(r) for r in resources if r.labels.get(labels.ID) == record.id and r.ref.id not in known]
    deployment.apply(transitions.add_found, new)
    return new


def as_attempts(resources: list[Resource]) -> list[Attempt]:
    return [_attempt(resource) for resource in resources]


def _attempt(resource: Resource) -> Attempt:
    return Attempt(
        api=resource.ref.api,
        zone=resource.ref.zone,
        capacity=resource.capacity,
        resource_id=resource.ref.id,
        request_id="",
        sent_at=resource.created_at,
        outcome="created",
    )
