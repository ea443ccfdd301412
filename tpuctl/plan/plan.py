"""Everything that is settled before a TPU is requested."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Self

from tpuctl.errors import ModelAccessError
from tpuctl.preflight.model_access import find_token, hub_endpoint
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Pin, Record

HF_TOKEN = "HF_TOKEN"
RAY_PORT = 6379
DRAIN_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    """What `up` is to bring about. What is learnt on the way goes into a `Resolved`."""

    requested: Recipe  # as the user gave it
    effective: Recipe  # with its project and zone filled in, and the sandbox's swaps
    before: Record | None  # the deployment as it was, if there is one
    hub: str
    pins: Mapping[str, Pin] = field(default_factory=dict)  # those that planning has used
    earlier_pins: Mapping[str, Pin] = field(default_factory=dict)
    facts: Mapping[str, ModelFacts] = field(default_factory=dict)  # by model and commit
    secret_names: Sequence[str] = ()
    secret_values: Mapping[str, str] = field(default_factory=dict, repr=False)
    upload_digests: Sequence[str] = ()
    needs_token: Sequence[str] = ()  # the models that do
    ray_port: int | None = RAY_PORT  # for serving on a slice. None where there is no Ray
    in_the_file: Sequence[str] = ()  # the served names that the recipe's file has
    keeps_folders: bool = False  # local folders stay as they were sent, whatever they hold now
    starts_anew: bool = False  # every server is about to be started, so none needs to be left as it runs
    checks_flags: bool = False  # with the installed vLLM, before a running server is stopped
    drain_seconds: float = DRAIN_SECONDS  # for the requests of a server that is about to be stopped
    run_setup: bool = False  # the sandbox runs the recipe's own commands

    def __post_init__(self) -> None:
        for name in ("pins", "earlier_pins", "facts", "secret_values"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def of(cls, requested: Recipe, effective: Recipe | None = None, before: Record | None = None) -> Self:
        """Return a plan for which nothing has been looked up yet."""
        effective = effective or requested
        hub = effective.env.get("HF_ENDPOINT") or hub_endpoint()
        return cls(requested, effective, before, hub.rstrip("/"), earlier_pins=before.pins if before else {})

    @property
    def token(self) -> str | None:
        """The token for the Hub. A Hub that only the recipe names gets it only if `secrets` lists it."""
        if any(secret.name == HF_TOKEN != secret.source for secret in self.effective.secrets):
            return self.secret_values.get(HF_TOKEN)
        return find_token() if self.hub == hub_endpoint() or HF_TOKEN in self.effective.secret_names else None

    @property
    def can_set_up_a_new_tpu(self) -> bool:
        """Whether this machine has every secret that a new TPU would need."""
        optional = set() if self.needs_token else {HF_TOKEN}
        return set(self.secret_names) - optional <= set(self.secret_values)

    def require_token(self) -> None:
        """Raise if a new TPU could not download the weights. One that is set up has the token already."""
        if self.needs_token and HF_TOKEN not in self.secret_values:
            raise ModelAccessError(
                f"{self.needs_token[0]} is gated or private, and there is no HF_TOKEN.",
                "Export HF_TOKEN, or run `hf auth login`.",
            )
