"""A recipe, normalised: one spelling for each value."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tpuctl.recipe import accelerators
from tpuctl.recipe.install import Install
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.serve import Server
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import (
    Duration,
    Env,
    Labels,
    Name,
    Port,
    Project,
    SecretName,
    Text,
    TpuType,
    Zone,
    as_list,
    matching,
)

Capacity = Literal["on-demand", "spot", "flex-start", "reserved"]
LONGEST_FLEX_START = 7 * 86400


class Tpu(RecipeSection):
    not_built = ("public_ip", "disks", "topology", "existing", "api")

    type: TpuType
    zones: list[Zone] = []
    race: bool = False
    capacity: Annotated[list[Capacity], BeforeValidator(as_list), Field(min_length=1)] = ["on-demand"]
    reservation: Text | None = None
    on_preempt: Literal["fail", "recreate"] = "fail"
    project: Project | None = None
    runtime_version: Text | None = None
    service_account: Annotated[str, matching(r"\S+@\S+", "a service account's e-mail address")] | None = None
    network: Text = "default"
    subnetwork: Text | None = None
    labels: Labels = {}

    @field_validator("type")
    @classmethod
    def _one_host(cls, tpu_type: str) -> str:
        shape = accelerators.lookup(tpu_type)
        if shape and shape.hosts > 1:
            raise ValueError(f"{tpu_type} has {shape.hosts} hosts, and this release runs on one")
        if tpu_type.startswith("tpu7x"):
            raise ValueError("TPU7x exists only in Compute Engine, which this release does not support")
        return tpu_type

    @field_validator("zones", "capacity")
    @classmethod
    def _each_once(cls, choices: list[str]) -> list[str]:
        return list(dict.fromkeys(choices))

    @model_validator(mode="before")
    @classmethod
    def _a_reservation_means_reserved(cls, typed: Any) -> Any:
        implied = (
            isinstance(typed, dict)
            and not is_null(typed.get("reservation"))
            and is_null(typed.get("capacity"))
        )
        return {**typed, "capacity": "reserved"} if implied else typed

    @model_validator(mode="after")
    def _uses_its_reservation(self) -> Self:
        if self.reservation and "reserved" not in self.capacity:
            raise ValueError("`reservation` would go unused; add reserved to `capacity`")
        return self


class Limits(RecipeSection):
    queue: Duration = 2 * 3600
    ready: Duration = 3600
    claim: Duration = 3600
    lifetime: Duration | None = None
    idle: Duration | None = None
    enforce: Literal["strict", "best-effort"] = "strict"


class Ssh(RecipeSection):
    not_built = ("key_file", "via")

    user: Annotated[str, matching(r"[a-z_][a-z0-9_.-]{0,31}", "a Linux user name")] = "tpuctl"
    port: Port = 22


class Recipe(RecipeSection):
    not_built = ("cache", "bench")

    name: Name
    tpu: Tpu
    install: Install = Field(default_factory=Install)
    serve: list[Server] = []
    env: Env = {}
    secrets: Annotated[list[SecretName], BeforeValidator(as_list)] = []
    limits: Limits = Field(default_factory=Limits)
    ssh: Ssh = Field(default_factory=Ssh)

    @field_validator("serve")
    @classmethod
    def _one_server(cls, servers: list[Server]) -> list[Server]:
        if len(servers) > 1:
            raise ValueError("several models are not supported in this release; keep one")
        return servers

    @field_validator("limits")
    @classmethod
    def _within_flex_start(cls, limits: Limits, info: ValidationInfo) -> Limits:
        tpu = info.data.get("tpu")
        if tpu and "flex-start" in tpu.capacity and (limits.lifetime or 0) > LONGEST_FLEX_START:
            raise ValueError("a flex-start TPU runs for at most 7d; shorten the lifetime")
        return limits

    @field_validator("secrets", mode="before")
    @classmethod
    def _names_only(cls, typed: Any) -> Any:
        for entry in as_list(typed):
            if isinstance(entry, dict):
                raise ValueError("list only names, such as [HF_TOKEN]; this release has no {name, from}")
            if isinstance(entry, str) and entry.startswith("hf_"):
                raise ValueError("this looks like a token; export it as HF_TOKEN and list that name")
        return typed

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
