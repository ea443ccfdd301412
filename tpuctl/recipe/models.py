"""A recipe, normalised: one spelling for each value."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from tpuctl.recipe import accelerators
from tpuctl.recipe.install import Install
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.serve import Server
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


class Tpu(RecipeSection):
    not_built = ("race", "reservation", "public_ip", "disks", "topology", "on_preempt", "existing", "api")

    type: TpuType
    zones: list[Zone] = []
    capacity: Annotated[list[Literal["on-demand"]], BeforeValidator(as_list)] = ["on-demand"]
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
    def _one_choice(cls, choices: list[str]) -> list[str]:
        if len(choices) > 1:
            raise ValueError("several choices are not supported in this release; keep one")
        return choices


class Limits(RecipeSection):
    not_built = ("lifetime", "idle", "claim", "enforce")

    queue: Duration = 2 * 3600
    ready: Duration = 3600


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
