"""A recipe, normalised: one spelling for each value."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from tpuctl.recipe import sharing
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.install import Install
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.serve import Server
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import (
    Bucket,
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

    type: TpuType = Field(
        description="`v6e-1`, `-4`, `-8`; `v5e-1`, `-4`, `-8`; `v5p-8`, `v4-8`; or a slice such as `v6e-16`."
    )
    zones: list[Zone] = Field(
        default=[],
        description="One zone or a list. Default: gcloud's, else one that offers the type.",
    )
    race: bool = Field(default=False, description="Queue in all zones at once, and not in order.")
    capacity: Annotated[list[Capacity], BeforeValidator(as_list), Field(min_length=1)] = Field(
        default=["on-demand"], description="One kind, or a list to try in order."
    )
    reservation: Text | None = Field(
        default=None, description="The reservation to use. Default: any that matches."
    )
    on_preempt: Literal["fail", "recreate"] = Field(
        default="fail", description="Whether a preempted TPU is replaced."
    )
    project: Project | None = Field(default=None, description="The Google Cloud project. Default: gcloud's.")
    runtime_version: Text | None = Field(default=None, description="The VM's image. Default: by generation.")
    service_account: Annotated[str, matching(r"\S+@\S+", "a service account's e-mail address")] | None = (
        Field(None, description="The VM's account. Default: the project's default one.")
    )
    network: Text = Field(default="default", description="The VPC network.")
    subnetwork: Text | None = Field(default=None, description="A subnet in the TPU's region.")
    labels: Labels = Field(default={}, description="Added to tpuctl's own.")

    @field_validator("type")
    @classmethod
    def _in_this_api(cls, tpu_type: str) -> str:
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
    queue: Duration = Field(default=2 * 3600, description="How long to wait for capacity.")
    ready: Duration = Field(default=3600, description="From the first SSH connection to a ready server.")
    claim: Duration = Field(
        default=3600, description="A VM that tpuctl has not reached by then deletes itself."
    )
    lifetime: Duration | None = Field(
        default=None, description="The TPU is deleted this long after its first boot."
    )
    idle: Duration | None = Field(default=None, description="The TPU is deleted after this long without use.")
    enforce: Literal["strict", "best-effort"] = Field(
        default="strict", description="Whether `up` fails when the VM may not delete itself."
    )


class Ssh(RecipeSection):
    not_built = ("key_file", "via")

    user: Annotated[str, matching(r"[a-z_][a-z0-9_.-]{0,31}", "a Linux user name")] = Field(
        default="tpuctl", description="The user that is created on the VM."
    )
    port: Port = Field(default=22, description="The VM's SSH port.")


class Cache(RecipeSection):
    not_built = ("weights",)

    bucket: Bucket | None = Field(
        default=None, description="Where compiled programs are kept for the next TPU."
    )

    @field_validator("bucket", mode="before")
    @classmethod
    def _one_spelling(cls, typed: Any) -> Any:
        return f"gs://{typed.removeprefix('gs://').rstrip('/')}" if isinstance(typed, str) else typed


class Recipe(RecipeSection):
    name: Name = Field(
        description="At most 40 lowercase letters, digits and hyphens. Default: the file's name."
    )
    tpu: Tpu = Field(description="Which TPU, and where.")
    install: Install = Field(default_factory=Install, description="How vLLM gets onto the VM.")
    serve: list[Server] = Field(
        default=[], description="A model to serve, or a list of them. Left out, the TPU is a bare one."
    )
    env: Env = Field(default={}, description="Plain variables for the server and the set-up scripts.")
    secrets: Annotated[list[SecretName], BeforeValidator(as_list)] = Field(
        default=[], description="Names of variables to take from your environment."
    )
    limits: Limits = Field(
        default_factory=Limits, description="Durations need a unit: `90m`, `1h30m`, `2 hours`."
    )
    ssh: Ssh = Field(default_factory=Ssh, description="How the VM is reached.")
    cache: Cache = Field(default_factory=Cache, description="What outlives the TPU.")
    bench: Bench = Field(default_factory=Bench, description="The settings of `tpuctl bench`.")

    @field_validator("serve")
    @classmethod
    def _share_the_host(cls, servers: list[Server], info: ValidationInfo) -> list[Server]:
        tpu, install = info.data.get("tpu"), info.data.get("install")
        for server in servers if install and install.method == "docker" and not install.image else []:
            if server.kind.pinned_version and not server.kind.is_vllm:
                raise ValueError(f"vLLM's image has no {server.engine}; use install.method pip, or an image")
        return sharing.settled(servers, tpu and tpu.type)

    @field_validator("limits")
    @classmethod
    def _idleness_can_be_seen(cls, limits: Limits, info: ValidationInfo) -> Limits:
        for server in info.data.get("serve", []) if limits.idle else []:
            if not server.kind.work_counters:
                raise ValueError(
                    "`idle` cannot hold, "
                    f"since engine {server.engine} gives no sign of activity; use `lifetime`"
                )
        return limits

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
