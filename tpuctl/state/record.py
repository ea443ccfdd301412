"""What is stored about a deployment. The cloud is the truth; this is a cache of it, plus intent."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tpuctl.cloud.provider import Ref, Target
from tpuctl.preflight.model_facts import ModelFacts

FORMAT = 1
State = Literal[
    "queued", "provisioning", "starting", "ready", "stopped",
    "failed", "preempted", "deleting", "deleted", "unknown",
]  # fmt: skip


Withdrawal = Literal["failed", "timeout", "lost"]


class Stored(BaseModel):
    # Keys that a later release added survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)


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
    was_ready: bool = False
    was_left: bool = False  # a borrowed one has nothing of ours any more, but perhaps the key

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.resource_id, self.api, self.borrowed)


class Search(Stored):
    """The current hunt for a TPU, over which `limits.queue` is shared out."""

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


class ImportedKey(Stored):
    """The deployment's key in an OS Login profile."""

    user: str
    name: str | None  # None if the profile had it already
    expires_at: datetime


class Exposure(Stored):
    """How other machines are served. It holds nothing secret."""

    allow: list[str]
    port: int
    key_hashes: list[str]
    certificate: str | None = None  # a generated one, as PEM
    own_files: list[str] = []  # or the paths of the user's certificate and its key
    address: str = ""  # of the VM
    bind: str = ""


class Pin(Stored):
    """A resolved default, kept for as long as the part of the recipe that it came from."""

    inputs: Any
    value: Any


class Phase(Stored):
    name: str
    started_at: datetime
    seconds: float


class Record(Stored):
    format: int = FORMAT
    id: str
    name: str
    created_at: datetime
    owner: str
    project: str
    endpoint: str
    sandbox: bool = False
    sandbox_runs_commands: bool = False
    accelerator: str
    ssh_user: str
    logs_in_by: Literal["metadata", "os-login", "either"] | None = None
    imported_key: ImportedKey | None = None
    recipe: dict[str, Any]  # normalised, as the user gave it
    effective: dict[str, Any]  # what runs: with project and zone resolved, and the sandbox's swaps
    intent: Literal["up", "down"] = "up"
    state: State = "queued"
    ready_at: datetime | None = None
    deleted_at: datetime | None = None
    resources: list[Attempt] = []
    hosts: list[HostRecord] = []
    servers: list[ServerRecord] = []
    loaded: list[str] = []  # served names of those in the recipe that `models load` added
    unloaded: list[dict[str, Any]] = []  # entries that `models unload` took out of it
    gateway_port: int | None = None
    exposure: Exposure | None = None
    rule: RuleRecord | None = None
    pins: dict[str, Pin] = {}
    model_facts: dict[str, ModelFacts] = {}  # by model and commit
    upload_digests: list[str] = []
    startup: list[Phase] = []  # of the present TPU, up to its first answer
    ray_port: int | None = None
    local_port: int | None = None
    search: Search | None = None
    booted_at: datetime | None = None  # of the first node
    deadline: datetime | None = None  # a copy: the one that counts is in the node's metadata
    enforced_by: str | None = None
    recreations: int = 0
    last_error: str | None = None  # of a background process
    attached: bool = False  # another machine made it
    partial: bool = False  # only dead requests of a deployment that may live on elsewhere

    @property
    def target(self) -> Target:
        return Target(self.project, self.endpoint, self.sandbox)

    @property
    def is_borrowed(self) -> bool:
        return bool(self.effective["tpu"].get("existing"))

    @property
    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.resources if attempt.outcome != "gone"]

    @property
    def contenders(self) -> list[Attempt]:
        return [attempt for attempt in self.open_attempts if not attempt.withdrawn]

    @property
    def withdrawn(self) -> list[Attempt]:
        return [attempt for attempt in self.open_attempts if attempt.withdrawn]

    @property
    def current(self) -> Attempt | None:
        """The one that has the TPU, or may get it."""
        attempts = self.contenders or (self.open_attempts if self.intent == "down" else [])
        return attempts[-1] if attempts else None

    @property
    def zone(self) -> str | None:
        attempt = self.current or (self.resources[-1] if self.resources else None)
        return attempt.zone if attempt else None

    def attempt(self, resource_id: str) -> Attempt:
        return next(attempt for attempt in self.resources if attempt.resource_id == resource_id)
