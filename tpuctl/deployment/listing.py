"""Every deployment: those on record here, and those that only their labels tell of."""

from dataclasses import replace

from tpuctl.cloud.provider import Listing, ResourceState, Target
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.observe import STATES, cloud_state, state_of_successor
from tpuctl.deployment.summary import Summary, summarise
from tpuctl.deployment.tpu import discovery, successors
from tpuctl.deployment.tpu.discovery import Found
from tpuctl.errors import TpuctlError
from tpuctl.state.record import Record


def list_all(
    context: Context, targets: list[Target], all_owners: bool = False
) -> tuple[list[Summary], list[str]]:
    """Return the deployments, and what could not be read. It lists each project once, and uses no SSH."""
    summaries: list[Summary] = []
    unreachable: list[str] = []
    for target in targets:
        records = [
            record for record in context.store.live() if record.target == target and not record.partial
        ]
        read = discovery.read(context, target)
        if not read:
            unreachable.append(target.project)
            summaries += [summarise(Deployment(context, record), "unknown") for record in records]
            continue
        listing, mine = read
        unreachable += [*listing.unreachable, *listing.hidden]
        here = [_recorded(context, record, listing) for record in records]
        addresses = discovery.addresses_in(context, target)
        in_the_cloud = discovery.group(target, listing, None if all_owners else mine, addresses)
        recorded = [record.id for record in records]
        here += [_unrecorded(context, found) for found in in_the_cloud if found.id not in recorded]
        summaries += [one if one.replicas is None else _with_replicas(context, one, listing) for one in here]
    return summaries, sorted(set(unreachable))


def _recorded(context: Context, record: Record, listing: Listing) -> Summary:
    deployment = Deployment(context, record)
    resource = next((r for r in listing.resources if record.current and r.ref == record.current.ref), None)
    others = [one for one in successors.in_listing(record, listing) if one.is_alive]
    if others and record.intent == "up" and not (resource and resource.is_alive):
        return summarise(deployment, *state_of_successor(others[-1]))
    if not resource and record.zone in listing.unreachable:
        return summarise(deployment, "unknown")
    # A listing has no borrowed or vanished ones, and does not say why an instance is stopping.
    is_unclear = not resource or resource.state is ResourceState.DELETING
    if is_unclear and record.current and record.state != "deleted":
        try:
            resource = context.cloud(record.target).get(record.current.ref)
        except TpuctlError:
            return summarise(deployment, "unknown")
    resource = resource and deployment.classify_end(resource)
    last_seen = "starting" if record.state in ("queued", "provisioning") else record.state
    return summarise(
        deployment, cloud_state(deployment, resource) or last_seen, resource.detail if resource else None
    )


def _unrecorded(context: Context, found: Found) -> Summary:
    deployment = Deployment(context, found.as_record(context))
    if found.resources:  # only its VM knows how an ACTIVE one is doing
        summary = summarise(deployment, cloud_state(deployment, found.main) or "unknown", found.main.detail)
    else:
        summary = summarise(deployment, "failed", "its controller is gone")
    return replace(summary, local=False, url=None, tunnel=None)


def _with_replicas(context: Context, service: Summary, listing: Listing) -> Summary:
    """Add its replicas. One that should have some and has none is not called ready: only its VM knows why."""
    replicas = [
        {
            "name": one.labels[labels.NAME],
            "id": one.labels[labels.ID],
            "state": STATES.get(one.state, "unknown"),
            "zone": one.ref.zone,
            "capacity": one.capacity,
            "revision": parent.revision,
            "accelerator": one.accelerator,
            "requests": None,
            "detail": one.detail,
        }
        for one in listing.resources
        if labels.is_replica_of(one, service.id) and (parent := labels.replica_of(one.labels))
    ]
    record = context.store.load(service.id) if service.local else None
    rules = (record.effective_json.get("service") if record else None) or {}
    is_short = not replicas and rules.get("replicas", {}).get("min")
    return replace(
        service,
        replicas=replicas,
        state="unknown" if is_short and service.state == "ready" else service.state,
    )
