"""What a service's controller says of it. A later release may add keys."""

from datetime import datetime
from typing import Any, Literal

from tpuctl.state.record import Exposure, Incident, Stored, Usage

ReplicaState = Literal["queued", "provisioning", "starting", "ready", "unhealthy", "draining", "deleting"]


class ReplicaStatus(Stored):
    name: str
    id: str
    state: ReplicaState
    zone: str
    capacity: str
    revision: int
    accelerator: str
    requests: int | None = None  # under way
    detail: str | None = None


class Progress(Stored):
    """The loop's view, as of its latest look."""

    seen_at: datetime | None = None
    turn: int = 0  # the last change that it has taken in
    target: int = 0
    under_way: int | None = None  # requests. None while HAProxy does not answer
    held: int | None = None
    replicas: list[ReplicaStatus] = []
    is_settled: bool = False  # the target is met by the wanted revision, and no other is left
    is_halted: bool = False  # it buys no more TPUs
    failure: dict[str, Any] | None = None  # of the wanted revision, as an error's JSON
    shortage: str | None = None  # why replicas are missing, once every place has refused
    budget_ends_at: datetime | None = None  # at the present rate


class Report(Progress):
    loop_runs: bool
    asked_turn: int  # the last change that was made
    revision: int  # that is wanted
    serving: int | None  # the latest revision that has answered
    update_failed: bool
    applied: dict[str, Any]  # the fields of the record, for the recipe that it runs
    places: list[str] = []  # the APIs and zones of its revisions and replicas
    exposure: Exposure | None
    key_requests: dict[str, int]  # by the key's name
    usage: list[Usage]
    events: list[Incident]

    @property
    def ready(self) -> int:
        return sum(replica.state == "ready" for replica in self.replicas)
