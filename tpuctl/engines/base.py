"""How a kind of server is installed, started and asked. `registry` lists the engines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
NO_SUCH_ROUTE = (404, 501)
SANDBOX_CANNOT = "The sandbox cannot"  # how its server begins a 400 for what only the real one does


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any]
    answer_key: str = ""  # of a proof: what its answer must hold


class Engine(ABC):
    pin_key: str  # names its version among a record's pins, so it must never change
    pinned_version: str | None = None
    device_library: str | None = None  # for the device check. None: JAX, if that is installed
    health_patience = 0  # seconds for which a health check that gets no answer means busy, and not hung
    streams = True
    models_route: str | None = None  # where it says which weights it has loaded
    # What other machines may POST to: inference, and nothing that changes the server or shows its insides.
    routes: Sequence[str] = (
        COMPLETIONS, CHAT, f"{CHAT}/batch", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens",
        "/cohere/v2/chat", "/v1/decisions", "/v1/systemone", "/generative_scoring",
        "/v1/embeddings", "/v2/embed", "/pooling", "/classify",
        "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank",
        "/tokenize", "/detokenize", "/v1/audio/transcriptions", "/v1/audio/translations",
    )  # fmt: skip
    idle_gauges: Sequence[str] = ()  # metrics that are zero while it has no work
    work_counters: Sequence[str] = ()  # metrics that grow with any work
    phases: Sequence[tuple[str, str]] = ()  # name and log pattern, in order

    @abstractmethod
    def command(self, server: Server, model_path: str, defaults: Args) -> list[str]: ...

    @abstractmethod
    def proofs(self, server: Server) -> list[Call]:
        """Return requests that show that the model runs. They are tried until the server has one's route."""

    def loaded_models(self, listing: Any) -> dict[str, str | None]:
        """Return the path of the weights under each served name, from the answer of `models_route`."""
        return {}

    def requirements(self, version: str | None) -> list[str]:
        """Return the packages that `install.method: pip` installs."""
        return []

    def bounds(self, version: str | None) -> list[str]:
        """Return limits on the dependencies that this version leaves free to drift."""
        return []

    def environment(self, server: Server, model_path: str, cache: str) -> dict[str, str]:
        return {}

    def files(self, models: Sequence[tuple[Server, str]]) -> dict[str, str]:
        """Return the files to write into the work folder, for a process with these models at these paths."""
        return {}

    def check_fit(self, models: Sequence[tuple[Server, ModelFacts | None]], tpu: Accelerator) -> list[Check]:
        return []

    def load(self, server: Server, model_path: str) -> Call | None:
        return None

    def unload(self, server: Server) -> Call | None:
        return None
