"""What is stored about a deployment. The cloud is the truth; this is a cache of it, plus intent."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tpuctl.cloud.provider import Ref, Target

FORMAT = 1
State = Literal[
    "queued", "provisioning", "starting", "ready", "stopped",
    "failed", "preempted", "deleting", "deleted", "unknown",
]  # fmt: skip


class Stored(BaseModel):
    # Keys that a later release added survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)


class Attempt(Stored):
    """One cloud resource. It is on disk before the request that creates it is sent."""

    kind: Literal["tpu"] = "tpu"
    zone: str
    resource_id: str
    request_id: str
    sent_at: datetime | None = None
    outcome: Literal["pending", "created", "gone"] = "pending"

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.resource_id)


class HostRecord(Stored):
    resource_id: str
    node_uid: str
    worker: int
    address: str
    port: int
    host_key: str | None = None  # belongs to the node: addresses change hands


class ServerRecord(Stored):
    task: str
    name: str
    port: int
    verified_run: str | None = None  # the run of the server that has given a real completion


class Pin(Stored):
    """A resolved default, kept for as long as the part of the recipe that it came from."""

    inputs: Any
    value: Any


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
    recipe: dict[str, Any]  # normalised, as the user gave it
    effective: dict[str, Any]  # what runs: with project and zone resolved, and the sandbox's swaps
    intent: Literal["up", "down"] = "up"
    state: State = "queued"
    ready_at: datetime | None = None
    deleted_at: datetime | None = None
    resources: list[Attempt] = []
    hosts: list[HostRecord] = []
    servers: list[ServerRecord] = []
    pins: dict[str, Pin] = {}
    local_port: int | None = None

    @property
    def target(self) -> Target:
        return Target(self.project, self.endpoint, self.sandbox)

    @property
    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.resources if attempt.outcome != "gone"]

    @property
    def zone(self) -> str | None:
        attempts = self.open_attempts or self.resources
        return attempts[-1].zone if attempts else None

    def attempt(self, resource_id: str) -> Attempt:
        return next(attempt for attempt in self.resources if attempt.resource_id == resource_id)
