"""How a deployment is recognised in the cloud."""

import hashlib
import re
import secrets
from collections.abc import Mapping

from tpuctl.cloud.provider import Address, Resource, Rule
from tpuctl.state.record import Record, ReplicaOf

FORMAT = "tpuctl-format"
ID = "tpuctl-id"
NAME = "tpuctl-name"
OWNER = "tpuctl-owner"
PROJECT = "tpuctl-project"  # of a firewall rule, which may be in another
KEYS = "tpuctl-keys"  # of a firewall rule: it changes with the API key
PREEMPTED = "tpuctl-preempted"  # of a replacement: the numbers of the latest TPUs that were preempted
SERVICE = "tpuctl-service"  # its id, on all that belongs to a service
SERVICE_NAME = "tpuctl-service-name"  # on a replica
REVISION = "tpuctl-revision"  # on a replica: the number, a hyphen and the fingerprint
_FORMAT_VERSION = "1"


def owner_of(account: str) -> str:
    return hashlib.sha256(account.lower().encode()).hexdigest()[:16]


def labels_for(record: Record) -> dict[str, str]:
    found = {FORMAT: _FORMAT_VERSION, ID: record.id, NAME: record.name, OWNER: record.owner}
    if record.service:
        found[SERVICE] = record.id
    if service := record.replica_of:
        revision = f"{service.revision}-{service.fingerprint}"
        found |= {SERVICE: service.id, SERVICE_NAME: service.name, REVISION: revision}
    return found


def replica_of(held: Mapping[str, str]) -> ReplicaOf | None:
    """Return the service that these labels make their resource a replica of."""
    number, _, fingerprint = held.get(REVISION, "").partition("-")
    if not (number.isdecimal() and re.fullmatch("[0-9a-f]+", held.get(SERVICE, "")) and SERVICE_NAME in held):
        return None
    return ReplicaOf(id=held[SERVICE], name=held[SERVICE_NAME], revision=int(number), fingerprint=fingerprint)


def is_replica_of(resource: Resource, service_id: str) -> bool:
    service = replica_of(resource.labels) if is_ours(resource) else None
    return bool(service and service.id == service_id)


def of_a_replacement(record: Record) -> dict[str, str]:
    """Return the label that tells other machines why the TPU that they knew has vanished."""
    lost = [one.resource_id for one in record.resources if one.end and one.end.kind == "preempted"]
    return {PREEMPTED: "-".join(_number(name) for name in lost[-8:])} if lost else {}


def says_preempted(resource: Resource, record: Record, resource_id: str) -> bool:
    is_its_own = resource.labels.get(ID) == record.id
    return is_its_own and _number(resource_id) in resource.labels.get(PREEMPTED, "").split("-")


def _number(resource_id: str) -> str:
    return resource_id.rpartition("-")[2]


def is_ours(resource: Resource | Rule | Address) -> bool:
    """Whether a tpuctl made it, with labels that this release understands."""
    held = resource.labels
    well_formed = re.fullmatch("[0-9a-f]+", held.get(ID, "")) and NAME in held and OWNER in held
    return held.get(FORMAT) == _FORMAT_VERSION and bool(well_formed)


def network_tag(record: Record) -> str:
    return f"tpuctl-{record.id}"


def replica_tag(service_id: str) -> str:
    """Return the network tag of a service's replicas, which is also the name of their firewall rule."""
    return f"tpuctl-{service_id}-replicas"


def next_resource_id(record: Record) -> str:
    """Return an id that was never used. It starts with a letter, and fits a DNS label's 63 characters."""
    numbers = [_number(attempt.resource_id) for attempt in record.resources]
    last = max((int(number) for number in numbers if number.isdecimal()), default=0)
    # Two machines that replace one TPU at the same moment must not take each other's for their own.
    number = last + 1 + (secrets.randbelow(9000) + 100 if record.attached else 0)
    return f"tpuctl-{record.name}-{record.id}-{number}"
