"""What the lifecycle needs to know about a kind of server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args


@dataclass(frozen=True)
class Proof:
    """A request whose answer shows that the model really runs: it must hold a non-empty `answer_key`."""

    path: str
    body: dict[str, Any]
    answer_key: str


class Engine(Protocol):
    health_path: str
    idle_gauges: Sequence[str]  # metrics that are zero while it has no work
    work_counters: Sequence[str]  # metrics that grow with any work
    phases: Sequence[tuple[str, str]]  # name and log pattern, in order

    def command(self, server: Server, model_path: str, defaults: Args) -> list[str]: ...

    def environment(self, cache: str) -> dict[str, str]: ...

    def proofs(self, server: Server) -> list[Proof]:
        """Tried in order, until the server has the route."""
