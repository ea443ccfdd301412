"""What a deployment needs from a cloud, in our own terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from tpuctl.errors import AccessError, CloudError, CloudUnavailableError, TpuctlError

# Given a node's metadata, the keys to set. None removes a key.
Changes = Callable[[Mapping[str, str]], Mapping[str, str | None]]
Sending = Callable[[], None]  # runs before each transmission of a create


class ResourceState(StrEnum):
    QUEUED = "queued"
    PROVISIONING = "provisioning"
    ACTIVE = "active"
    ENDING = "ending"  # it will not run, and the cloud has not yet said why
    FAILED = "failed"
    PREEMPTED = "preempted"
    DELETING = "deleting"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Target:
    """Which cloud, and which project in it."""

    project: str
    endpoint: str
    sandbox: bool = False

    @property
    def flags(self) -> str:
        """What leads a command here on a machine that has no record."""
        return f"--project {self.project}{' --sandbox' if self.sandbox else ''}"


@dataclass(frozen=True)
class Ref:
    zone: str
    id: str
    api: str = "tpu"  # only the provider reads it
    borrowed: bool = False  # someone else made it, so the provider will not delete it


@dataclass(frozen=True)
class TpuRequest:
    ref: Ref
    request_id: str
    accelerator: str
    runtime_version: str
    valid_for: int
    capacity: str = "on-demand"
    reservation: str | None = None
    calendar_mode: bool = False  # of the reservation
    run_duration: int | None = None  # after which the cloud deletes it
    network: str = "default"
    subnetwork: str | None = None
    public_ip: bool = True
    boot_disk_gib: int | None = None  # where the API can size it
    disks: Sequence[tuple[str, bool]] = ()  # each name, and whether it is read-only
    service_account: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    tags: Sequence[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_plain_vm: bool = False  # with no TPU. `accelerator` is then its machine type
    address: str | None = None  # a reserved one: public if it has `public_ip`, else internal


@dataclass(frozen=True)
class Host:
    address: str
    ssh_port: int | None = None  # None: whatever the recipe says
    internal_address: str | None = None
    is_public: bool = True


@dataclass(frozen=True)
class Node:
    uid: str
    hosts: Sequence[Host]
    metadata: Mapping[str, str]
    created_at: datetime | None


@dataclass(frozen=True)
class Resource:
    """A request for a TPU and, once it is granted, the TPU."""

    ref: Ref
    state: ResourceState
    detail: str  # the cloud's own word for the state
    accelerator: str
    labels: Mapping[str, str]
    created_at: datetime | None = None
    failure: TpuctlError | None = None
    node: Node | None = None
    capacity: str = "on-demand"
    is_gone: bool = False  # the cloud has removed it, and only says how it ended
    ended_by_cloud: bool = False  # of one that is ENDING: no user asked for that

    @property
    def is_dead(self) -> bool:
        return self.state in (ResourceState.ENDING, ResourceState.FAILED, ResourceState.PREEMPTED)

    @property
    def is_alive(self) -> bool:
        return not self.is_dead and self.state is not ResourceState.DELETING


@dataclass(frozen=True)
class Deletion:
    """What the cloud remembers of a resource's deletion."""

    at: datetime
    by: str | None = None  # an account, where the API names it


@dataclass(frozen=True)
class Listing:
    resources: Sequence[Resource]
    unreachable: Sequence[str]
    hidden: Sequence[str] = ()  # APIs beside the usual one, which this account may not list
    why_hidden: str = ""  # Google's refusal, with its hint

    def unread_of(self, places: Sequence[str]) -> list[str]:
        """Return those of these zones and APIs that it does not cover. With none given, all such."""
        regions = [place.rpartition("-")[0] for place in places]
        return [one for one in (*self.unreachable, *self.hidden) if one in (*places, *regions) or not places]


@dataclass(frozen=True)
class Rule:
    """A firewall rule that opens one TCP port of the VMs that have a tag."""

    project: str  # the network's, which with Shared VPC is not the TPU's
    name: str
    network: str
    ranges: list[str]
    port: int
    tag: str
    labels: Mapping[str, str]
    source_tag: str | None = None  # it is opened to the VMs that have this one, and SSH with it


@dataclass(frozen=True)
class Address:
    """A reserved IP address."""

    region: str
    name: str
    value: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class DataDisk:
    kind: str  # such as pd-balanced
    users: list[str]  # the VMs that it is attached to


@dataclass(frozen=True)
class Grant:
    role: str
    is_conditional: bool


class NoEndpointError(CloudError):
    """The TPU API has a custom endpoint, and this other API has none set."""


class UncertainCreateError(CloudUnavailableError):
    """A create may have reached the cloud. Every other error from `create` means that it made no TPU."""


class NotSentError(CloudUnavailableError):
    """No connection was made, so the cloud saw nothing."""


class ForeignAnswerError(CloudUnavailableError):
    """The answer is not recognisably the cloud's, so it says nothing, also of whether the call arrived."""


class DeleteRefusedError(CloudUnavailableError):
    """The resource is in a state that cannot be deleted yet."""


class ApiDisabledError(AccessError):
    pass


class ZoneBarredError(AccessError):
    """The zone does not exist, or a policy keeps the project out of it."""


class Survey(Protocol):
    """What a project offers. Each call is tried once, since a check must be quick."""

    def types_in(self, zone: str) -> frozenset[str]: ...

    def quota(self, tpu_type: str, capacity: str, zones: Sequence[str]) -> dict[str, list[int | None]]:
        """Return, for each zone, the limit of every quota that the type may draw on.

        The unit is that of the type's name. -1 is no limit, and None is not stated.
        """

    def bucket_regions(self, bucket: str) -> list[str]: ...

    def has_objects(self, url: str) -> bool:
        """Whether a bucket has an object of this name, or any in a folder of this name."""

    def has_nat(self, network: str, region: str) -> bool: ...

    def has_private_access(self, subnetwork: str, region: str) -> bool:
        """Whether the subnet has Private Google Access."""

    def disk(self, zone: str, name: str) -> DataDisk | None:
        """Return a data disk, or None if the zone has none of that name."""

    def default_account(self) -> str:
        """Return the service account that a VM gets when it names none."""

    def grants_to(self, account: str) -> list[Grant]:
        """Return a service account's roles on the project itself, without those of groups or folders."""

    def permissions_of(self, role: str) -> set[str]: ...

    def enforces(self, constraint: str) -> bool:
        """Whether a boolean policy of the organisation holds for the project."""

    def granted(self, permissions: Sequence[str]) -> set[str]:
        """Return those of the permissions that the caller has on the project."""

    def read_object(self, url: str) -> bytes | None:
        """Return an object's content, or None if the bucket does not have it."""


@dataclass(frozen=True)
class Upload:
    source: Path
    sha256: str
    url: str
    session: str | None = None  # of an earlier try, to go on from


class Buckets(Protocol):
    def sizes(self, url: str, most: int | None = None) -> dict[str, int]:
        """Return the size of each object under a folder, by its path within. Raise if there are `most`."""

    def read_start(self, url: str, length: int) -> bytes: ...

    def upload(
        self, upload: Upload, keep_session: Callable[[str], None], progress: Callable[[int], None]
    ) -> None:
        """Store a file, whole or not at all. `progress` gets the number of bytes that have arrived."""


class Firewall(Protocol):
    def get(self, project: str, name: str, quickly: bool = False) -> Rule | None:
        """Return the rule, or None if there is none. With `quickly`, make one short try."""

    def put(self, rule: Rule, before_sending: Callable[[], None]) -> None:
        """Create the rule or change it. `before_sending` runs before each transmission of a create."""

    def delete(self, project: str, name: str) -> None: ...

    def list_all(self, project: str) -> list[Rule]:
        """Return the project's rules that are named as tpuctl names its own."""


class Addresses(Protocol):
    def get(self, region: str, name: str) -> Address | None: ...

    def reserve(self, instance: Ref, name: str, labels: Mapping[str, str], before_sending: Sending) -> None:
        """Reserve the address that an instance has: its public one, or without that its internal one."""

    def delete(self, region: str, name: str) -> None: ...

    def list_all(self) -> list[Address]:
        """Return the project's addresses that are named as tpuctl names its own."""


@dataclass(frozen=True)
class LoginKey:
    user: str
    name: str | None  # to delete it by. None if it was the account's own already


class OsLogin(Protocol):
    def is_on(self, metadata: Mapping[str, str]) -> bool | None:
        """Whether OS Login is on for a node with this metadata. None where the account may not find out."""

    def import_key(self, account: str, key: str, expiry: datetime) -> LoginKey:
        """Add a key to the account's profile, or move its expiry if it is there."""

    def remove_key(self, name: str) -> None: ...


class Provider(Protocol):
    """A cloud that has TPUs. Calls have deadlines, retry passing faults and raise `TpuctlError`s."""

    def account(self) -> str:
        """Return the caller's e-mail address."""

    def survey(self, api: str = "tpu") -> Survey: ...

    def buckets(self) -> Buckets: ...

    def os_login(self) -> OsLogin: ...

    def read_secret(self, version: str) -> str: ...

    def iap_command(self, ref: Ref, worker: int, port: int) -> list[str]:
        """Return a command that joins its stdin and stdout to a port of a host."""

    def firewall(self) -> Firewall: ...

    def addresses(self) -> Addresses: ...

    def create(self, request: TpuRequest, before_sending: Callable[[], None]) -> None:
        """Request a TPU. It is safe to repeat. `before_sending` runs before each transmission."""

    def get(self, ref: Ref) -> Resource | None:
        """Return the resource. None means that the cloud says neither the request nor its node exists."""

    def deletion_of(self, ref: Ref) -> Deletion | None:
        """Return when a resource was deleted, if that can be found out with one try."""

    def require_google(self) -> None:
        """Raise unless it is the cloud that answers calls."""

    def host_keys(self, ref: Ref, worker: int) -> list[str]:
        """Return the SSH host keys that a host has published, as `type base64`. Empty when unknown."""

    def delete(self, ref: Ref) -> None:
        """Ask for the deletion of the request and its node. Only `get` confirms it."""

    def change_metadata(self, ref: Ref, changes: Changes) -> Node:
        """Set or remove keys and keep the rest. Return the node once it has been read back changed."""

    def list_all(self, zone: str | None = None) -> Listing:
        """Return every request in the project, in one zone or in all, without nodes."""
