"""What is stored about a deployment. The cloud is the truth; this is a cache of it, plus intent."""

import re
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError

from tpuctl import masking
from tpuctl.cloud.provider import Ref, Target
from tpuctl.errors import StateError, UsageError
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.loader import reload, reload_server
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server, name_of
from tpuctl.recipe.ssh import Via

FORMAT = 1
DEFAULT_KEY = "default"  # the name of the key that `expose` makes
State = Literal[
    "queued", "provisioning", "starting", "ready", "stopped",
    "failed", "preempted", "deleting", "deleted", "unknown",
]  # fmt: skip


Withdrawal = Literal["failed", "timeout", "lost"]  # lost: another request got the TPU
LoginMethod = Literal["metadata", "os-login", "either"]
# Text that is only read, and may quote a server or Google. The rest is acted on, and must stay exact.
Prose = Annotated[str, PlainSerializer(masking.masked, when_used="json")]
Condition = Literal["dead", "expired"]
# deleted: by this machine, while it lived. removed: by something else, and not by a limit.
EndKind = Literal["preempted", "failed", "lifetime", "idle", "claim", "budget", "removed", "deleted"]
FOLDER_PIN = "folder:"  # before the source of a local model, in the key of the pin that lists its files
# What the VM keeps of the record, for other machines.
APPLIED_FIELDS = (
    "requested_json", "effective_json", "pins", "model_facts", "servers", "loaded", "unloaded",
    "gateway_port", "exposure", "rule", "upload_digests", "booted_at", "ray_port", "startup", "revision",
    "made_for_a_job",
)  # fmt: skip


class Stored(BaseModel):
    # Keys that a later release added survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True, serialize_by_alias=True)


class End(Stored):
    """Why a TPU, or a request for one, has ended."""

    at: datetime
    kind: EndKind
    reason: Prose
    by: str | None = None
    billed_until: datetime | None = None  # if `at` is only when it was seen, and a limit had passed before

    @property
    def is_by_a_limit(self) -> bool:
        return self.kind in ("lifetime", "idle", "claim", "budget")


class Attempt(Stored):
    """One cloud resource. It is on disk before the request that creates it is sent."""

    kind: Literal["tpu"] = "tpu"
    api: str = "tpu"
    borrowed: bool = False  # someone else made it, and it is never deleted
    zone: str
    capacity: str = "on-demand"
    resource_id: str
    request_id: str
    valid_for: int | None = None
    run_duration: int | None = None
    boot_disk_gib: int | None = None
    sent_at: datetime | None = None
    outcome: Literal["pending", "created", "gone"] = "pending"
    withdrawn: Withdrawal | None = None  # it is to be deleted, though the deployment goes on
    only_if: Condition | None = None  # what must still be so at the moment of its deletion
    delete_sent: bool = False  # by this machine
    granted_at: datetime | None = None
    was_ready: bool = False
    accelerator: str | None = None  # once the record has another
    ready_at: datetime | None = None
    end: End | None = None
    budget_ends_at: datetime | None = Field(default=None, exclude_if=lambda at: at is None)
    was_left: bool = False  # a borrowed one has nothing of ours any more, but perhaps the key
    is_replica: bool = Field(default=False, exclude_if=lambda is_so: not is_so)  # of a service being deleted

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.resource_id, self.api, self.borrowed)

    @property
    def was_granted(self) -> bool:
        return bool(self.granted_at or self.was_ready)


class Search(Stored):
    """The current search for a TPU. Its attempts share the time of `limits.queue`."""

    started_at: datetime
    first: int  # its first attempt's place in `resources`


class HostRecord(Stored):
    resource_id: str
    node_uid: str
    worker: int
    address: str
    internal_address: str | None = None
    is_public: bool = True
    port: int
    host_key: str | None = None  # belongs to the node: addresses change hands


class ServerRecord(Stored):
    task: str
    name: str
    port: int
    verified_run: str | None = None  # the run of the server that has given a real completion


class RuleRecord(Stored):
    """A firewall rule. It is on disk before the request that creates it is sent."""

    project: str
    name: str
    unanswered_since: datetime | None = None  # of a create with no known outcome


class AddressRecord(Stored):
    """A reserved address. It is on disk before the request that reserves it is sent."""

    region: str
    name: str
    value: str
    unanswered_since: datetime | None = None


class Usage(Stored):
    """How long TPUs of one kind have run on one day."""

    accelerator: str
    zone: str
    capacity: str
    day: date | None = None  # in UTC
    seconds: float = 0


class ReplicaUsage(Stored):
    """What a controller had counted when it last reported, and the replicas that ran then."""

    seen_at: datetime
    counted: list[Usage]
    running: list[Usage]


class ServiceParts(Stored):
    """What a service has in the cloud beside its controller, which is the deployment's VM."""

    address: AddressRecord | None = None
    replica_rule: RuleRecord | None = None  # lets the controller reach the replicas
    may_have_replicas: bool = False  # the controller records them, and their labels name the service
    places: list[str] = []  # the APIs and zones in which it has had replicas, as far as this machine knows
    lost_exposure: "Exposure | None" = None  # of an earlier controller, to be given to the present one
    usage: dict[str, ReplicaUsage] = {}  # by the controller's resource id, since a new one counts from zero


class ReplicaOf(Stored):
    id: str
    name: str
    revision: int
    fingerprint: str  # of the revision, which a new controller may number differently


class ImportedKey(Stored):
    """The deployment's key in an OS Login profile."""

    user: str
    name: str | None  # None if the profile had it already
    expires_at: datetime


class NamedKey(Stored):
    name: str
    hash: str
    rate: int | None = None  # requests a minute
    created_at: datetime | None = None


class Exposure(Stored):
    """How other machines are served. It holds nothing secret."""

    allow: list[str]  # empty for a service that has keys, and is not exposed
    port: int
    key_hashes: list[str]
    keys: list[NamedKey] = Field(default=[], exclude_if=lambda keys: not keys)  # those of `keys add`
    certificate: str | None = None  # a generated one, as PEM
    own_files: list[str] = []  # or the paths of the user's certificate and its key
    address: str = ""  # of the VM
    bind: str = ""
    shows_metrics: bool = Field(
        default=False, exclude_if=lambda is_so: not is_so
    )  # a replica, to its controller

    @property
    def all_keys(self) -> list[NamedKey]:
        """Every key that is in force, with that of `expose` under its name."""
        named = {key.hash: key for key in self.keys}
        return [named.get(one) or NamedKey(name=DEFAULT_KEY, hash=one) for one in self.key_hashes]

    def with_keys(self, keys: list[NamedKey]) -> "Exposure":
        named = [key for key in keys if key.name != DEFAULT_KEY]
        return self.model_copy(update={"key_hashes": [key.hash for key in keys], "keys": named})


class Pin(Stored):
    """A resolved default, kept for as long as the part of the recipe that it came from."""

    inputs: Any
    value: Any


class Phase(Stored):
    name: str
    started_at: datetime
    seconds: float


class Incident(Stored):
    """Something that happened, and that no other field of the record tells of."""

    key: str  # the same for every sighting of it
    at: datetime
    kind: str
    reason: Prose
    resource: str | None = Field(default=None, exclude_if=lambda name: name is None)  # a service's replica
    by: str | None = Field(default=None, exclude_if=lambda account: account is None)


class DeadlineChange(Stored):
    """One move of the deadline. The node's metadata has the latest of them."""

    key: str
    at: datetime
    kind: str  # `extended`, or `set` by a lifetime
    by: str | None
    until: datetime | None
    lifetime: int | None


class Record(Stored):
    """A deployment on disk. Only `transitions` changes a stored one."""

    format: int = FORMAT
    id: str
    name: str
    created_at: datetime
    owner: str
    project: str
    endpoint: str
    sandbox: bool = False
    sandbox_runs_commands: bool = False
    checks_flags: bool = False  # whether the installed vLLM is asked before a server is stopped
    accelerator: str
    ssh_user: str
    logs_in_by: LoginMethod | None = None
    imported_key: ImportedKey | None = None
    requested_json: dict[str, Any] = Field(alias="recipe")
    effective_json: dict[str, Any] = Field(alias="effective")
    revision: int = 0  # of the recipe. It grows with each change, on any machine
    revision_on_a_vm: int = 0  # the latest that is known to have reached one
    vm_is_behind: bool = False  # the present VM has an older one than that
    intent: Literal["up", "down"] = "up"
    state: State = "queued"
    ready_at: datetime | None = None
    deleted_at: datetime | None = None
    resources: list[Attempt] = []  # every request that was made for it, oldest first
    hosts: list[HostRecord] = []
    servers: list[ServerRecord] = []
    loaded: list[str] = []  # the served names of the models that `models load` added
    unloaded: list[dict[str, Any]] = []  # the `serve` entries that `models unload` took out of the recipe
    gateway_port: int | None = None
    exposure: Exposure | None = None
    rule: RuleRecord | None = None
    pins: dict[str, Pin] = {}
    model_facts: dict[str, ModelFacts] = {}  # by model and commit
    upload_digests: list[str] = []
    uploaded_elsewhere: bool = False  # another machine has sent the VM other files than this one's
    startup: list[Phase] = []  # of the present TPU, up to its first answer
    ray_port: int | None = None
    local_port: int | None = None
    search: Search | None = None
    booted_at: datetime | None = None  # of the first node
    deadline: datetime | None = None  # a copy: the one that counts is in the node's metadata
    enforced_by: str | None = None
    lifetime_given_here: int | None = None  # the last one that this machine has set
    deadline_changes: list[DeadlineChange] = []
    used_at: datetime | None = None  # the latest use that this machine knows of
    recreations: int = 0
    recovering: bool = False  # from a preemption, until a TPU is ready again
    made_for_a_job: bool = False  # it ends with its last job, unless a recipe is applied to it
    retrying_jobs: list[str] = []  # this machine's, for whose sake a preempted TPU is replaced
    unready_replacements: int = 0  # TPUs in a row that were granted and never got ready
    incidents: list[Incident] = []
    deletion_reason: Prose | None = None
    is_shared: bool = False  # another machine has been seen to use it
    successor: str | None = None  # a TPU that another machine has requested for it, not yet followed
    may_live_on: Prose | None = None  # after its deletion here, why something of it may yet bill
    awaits_guardian: bool = False  # to apply the stored recipe, which is newer than the VM's
    last_error: Prose | None = None  # of a background process
    attached: bool = False  # another machine made it
    partial: bool = False  # only leftovers, requests or a rule, of a deployment that may run elsewhere
    service: ServiceParts | None = Field(default=None, exclude_if=lambda parts: parts is None)
    replica_of: ReplicaOf | None = Field(default=None, exclude_if=lambda service: service is None)

    @property
    def target(self) -> Target:
        return Target(self.project, self.endpoint, self.sandbox)

    @property
    def has_recipe(self) -> bool:
        """False for a deployment that is known only from its labels."""
        return bool(self.requested_json)

    @property
    def requested(self) -> Recipe:
        """The recipe as the user gave it."""
        return self._read(self.requested_json)

    @property
    def effective(self) -> Recipe:
        """The recipe that runs: with its project and zone filled in, and the sandbox's swaps."""
        return self._read(self.effective_json)

    def _read(self, stored: dict[str, Any]) -> Recipe:
        if not self.has_recipe:
            raise UsageError(
                f"This machine has no recipe for {self.name}.",
                f"Run `tpuctl attach {self.id} {self.target.flags}` first.",
            )
        try:
            return reload(stored)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            message = f"The recipe of {self.name} has a value of {field} that this tpuctl does not know."
            raise StateError(message, "Upgrade tpuctl. `list` and `down` work as it is.") from None

    @property
    def unloaded_servers(self) -> list[Server]:
        return [reload_server(entry) for entry in self.unloaded]

    def with_applied(self, applied: Mapping[str, Any]) -> "Record":
        """Return a copy with the fields that a VM keeps."""
        return Record.model_validate({**self.model_dump(), **applied})

    def applied(self) -> dict[str, Any]:
        """Return the part of the record that the VM keeps."""
        return self.model_dump(mode="json", include=set(APPLIED_FIELDS))

    # These read single fields of the effective recipe, so that a deployment can be listed, reached and
    # deleted even if it has no recipe, or one that this release cannot validate.

    @property
    def borrowed_tpu(self) -> str | None:
        """The name in `tpu.existing`."""
        return self.effective_json["tpu"].get("existing") or None

    @property
    def zones(self) -> list[str]:
        return list(self.effective_json["tpu"].get("zones", []))

    @property
    def network(self) -> str:
        return str(self.effective_json["tpu"].get("network") or "default")

    @property
    def network_parts(self) -> tuple[str, str]:
        """The network's project, which with Shared VPC is another, and its name."""
        shared = re.search(r"projects/([^/]+)/", self.network)
        return shared[1] if shared else self.project, self.network.rpartition("/")[2]

    @property
    def recreates_on_preemption(self) -> bool:
        """Whether this machine replaces a preempted TPU: by the recipe, or to retry a job."""
        return self.recipe_recreates or bool(self.retrying_jobs)

    @property
    def recipe_recreates(self) -> bool:
        return not self.service and self.effective_json["tpu"].get("on_preempt") == "recreate"

    @property
    def lifetime(self) -> int | None:
        return cast(int | None, self.effective_json["limits"].get("lifetime"))

    @property
    def idle_limit(self) -> int | None:
        return cast(int | None, self.effective_json["limits"].get("idle"))

    @property
    def budget(self) -> float | None:
        return cast(float | None, self.effective_json["limits"].get("budget"))

    @property
    def budget_ends_at(self) -> datetime | None:
        """When the present TPU will have used the budget up. For a service, at its latest rate."""
        return self.current.budget_ends_at if self.current and self.budget else None

    @property
    def claim_limit(self) -> int | None:
        return cast(int | None, self.effective_json["limits"].get("claim"))

    @property
    def ssh_port(self) -> int:
        return int(self.effective_json["ssh"]["port"])

    @property
    def ssh_via(self) -> Via | None:
        return cast(Via | None, self.effective_json["ssh"].get("via"))

    @property
    def own_key_file(self) -> str | None:
        return cast(str | None, self.effective_json["ssh"].get("key_file"))

    @property
    def model_ports(self) -> dict[str, int]:
        """Each model's port on the VM, by its served name."""
        return {name_of(entry): entry["port"] for entry in self.effective_json["serve"]}

    @property
    def model_names(self) -> list[str]:
        return list(self.model_ports)

    @property
    def served_names(self) -> list[str]:
        """Those of its models, and then of their adapters."""
        return [*self.model_names, *self.adapter_bases]

    @property
    def folder_pins(self) -> dict[str, Any]:
        """The files of each local model and adapter, by the key of its pin."""
        return {key: pin.value["files"] for key, pin in self.pins.items() if key.startswith(FOLDER_PIN)}

    @property
    def adapter_bases(self) -> dict[str, str]:
        """The served name of each adapter's model, by the adapter's."""
        entries = self.effective_json["serve"]
        return {name: name_of(entry) for entry in entries for name in entry.get("adapters", {})}

    @property
    def secret_sources(self) -> list[str]:
        return [
            one if isinstance(one, str) else one["from"] for one in self.effective_json.get("secrets", [])
        ]

    @property
    def upload_targets(self) -> list[str]:
        return [upload["to"] for upload in self.effective_json["install"]["files"]]

    @property
    def tpu_was_ready(self) -> bool:
        """Whether the present TPU has ever been ready. `ready_at` may be that of an earlier one."""
        return any(attempt.was_ready for attempt in self.wanted)

    @property
    def may_be_attached_elsewhere(self) -> bool:
        """Whether it has got far enough for another machine to use it, and so to replace its TPU."""
        has_run = self.ready_at or self.booted_at or any(attempt.was_granted for attempt in self.resources)
        return bool(has_run or not self.has_recipe) and not self.borrowed_tpu

    @property
    def loss(self) -> End | None:
        """Why the deployment has no TPU, if it is known to have lost its latest one."""
        if any(not attempt.end for attempt in self.wanted):
            return None
        ends = [one.end for one in self.resources if one.end and (one.was_granted or not one.withdrawn)]
        return ends[-1] if ends else None

    @property
    def open_attempts(self) -> list[Attempt]:
        """The attempts that are not confirmed gone."""
        return [attempt for attempt in self.resources if attempt.outcome != "gone"]

    @property
    def has_anything_left(self) -> bool:
        """Whether something of it may be in the cloud."""
        parts = self.service
        of_a_service = parts and (parts.address or parts.replica_rule or parts.may_have_replicas)
        return bool(self.open_attempts or self.rule or of_a_service)

    @property
    def wanted(self) -> list[Attempt]:
        """The open attempts that are still wanted: one, or several in a race."""
        return [attempt for attempt in self.open_attempts if not attempt.withdrawn]

    @property
    def withdrawn(self) -> list[Attempt]:
        """The open attempts that are to be deleted."""
        return [attempt for attempt in self.open_attempts if attempt.withdrawn]

    @property
    def current(self) -> Attempt | None:
        """The attempt that has the TPU, or may get it."""
        attempts = self.wanted or (self.open_attempts if self.intent == "down" else [])
        return attempts[-1] if attempts else None

    @property
    def zone(self) -> str | None:
        own = [attempt for attempt in (*self.resources, self.current) if attempt and not attempt.is_replica]
        return own[-1].zone if own else None

    def identity(self) -> dict[str, Any]:
        """Return the keys by which a JSON document names the deployment."""
        return {"name": self.name, "id": self.id, "sandbox": self.sandbox}

    def was_ready_in(self, earlier: "Record") -> bool:
        """Whether the present TPU is the one that an earlier copy of the record had ready."""
        present = [attempt.ref for attempt in self.wanted]
        return any(attempt.was_ready and attempt.ref in present for attempt in earlier.wanted)

    def deadline_has_passed(self, now: datetime) -> bool:
        return bool(self.deadline and self.deadline <= now)

    def attempt(self, resource_id: str) -> Attempt:
        for attempt in self.resources:
            if attempt.resource_id == resource_id:
                return attempt
        # `down` makes a damaged record anew from the labels.
        raise StateError(
            f"The record of {self.name} was made anew while this command ran, and lacks {resource_id}.",
            f"To be sure that nothing is left: tpuctl down {self.id} --force",
        )
