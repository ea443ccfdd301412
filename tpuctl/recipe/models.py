"""A recipe, normalised: one spelling for each value."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from tpuctl.recipe import sharing
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.install import Install
from tpuctl.recipe.secrets import Secret, one_spelling
from tpuctl.recipe.section import KEEP_LATER_FIELDS, RecipeSection
from tpuctl.recipe.serve import Server
from tpuctl.recipe.service import Service
from tpuctl.recipe.ssh import Ssh
from tpuctl.recipe.tpu import Tpu
from tpuctl.recipe.values import Bucket, Dollars, Duration, Env, Name, VmFolder, as_list

LONGEST_FLEX_START = 7 * 86400
LONGEST_RUN = 120 * 86400  # of a Compute Engine instance that has a limit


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
    budget: Dollars | None = Field(
        default=None,
        exclude_if=lambda budget: budget is None,
        description="It is deleted once it has cost about this many dollars, at list prices.",
    )
    enforce: Literal["strict", "best-effort"] = Field(
        default="strict", description="Whether `up` fails when the VM may not delete itself."
    )


class Cache(RecipeSection):
    weights: VmFolder | None = Field(
        default=None, description="A folder for every model's weights, such as one on a disk of `tpu.disks`."
    )
    bucket: Bucket | None = Field(
        default=None,
        description="Where compiled programs and weights from the Hub are kept for the next TPU.",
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
    secrets: Annotated[list[Annotated[Secret, BeforeValidator(one_spelling)]], BeforeValidator(as_list)] = (
        Field(default=[], description="Names of variables to take from your environment, or `{name, from}`.")
    )
    limits: Limits = Field(
        default_factory=Limits, description="Durations need a unit: `90m`, `1h30m`, `2 hours`."
    )
    ssh: Ssh = Field(default_factory=Ssh, description="How the VM is reached.")
    cache: Cache = Field(default_factory=Cache, description="What outlives the TPU.")
    bench: Bench = Field(default_factory=Bench, description="The settings of `tpuctl bench`.")
    service: Service | None = Field(
        default=None,
        exclude_if=lambda service: service is None,
        description="Replicas behind one URL, looked after by a small VM. Left out, there is one TPU.",
    )

    @field_validator("service")
    @classmethod
    def _check_it_can_be_a_service(cls, service: Service | None, info: ValidationInfo) -> Service | None:
        fields = info.data
        if not (service and {"tpu", "serve", "limits", "ssh", "cache"} <= fields.keys()):
            return service
        if not fields["serve"]:
            raise ValueError("a service needs a model; add `serve`")
        if fields["limits"].idle:
            raise ValueError("`limits.idle` is for one TPU; remove it, and set `replicas: {min: 0, max: N}`")
        if any(one.is_local for one in _with_adapters(fields["serve"])) and not fields["cache"].bucket:
            raise ValueError(
                "replicas cannot fetch a folder from this machine; set `cache.bucket` to hold it"
            )
        if fields["ssh"].port != 22:
            raise ValueError("the controller's SSH port is 22; remove `ssh.port`")
        service.require_it_suits(fields["tpu"])
        return service

    @field_validator("serve")
    @classmethod
    def _assign_ports_and_chips(cls, servers: list[Server], info: ValidationInfo) -> list[Server]:
        tpu = info.data.get("tpu")
        install = info.data.get("install")
        uses_vllms_image = install and install.method == "docker" and not install.image
        for server in servers:
            if uses_vllms_image and server.kind.has_a_package and not server.kind.is_vllm:
                raise ValueError(f"vLLM's image has no {server.engine}; use install.method pip, or an image")
        return sharing.settled(servers, tpu and tpu.type)

    @field_validator("limits")
    @classmethod
    def _check_idle_is_measurable(cls, limits: Limits, info: ValidationInfo) -> Limits:
        for server in info.data.get("serve", []):
            if limits.idle and not server.kind.reports_activity:
                raise ValueError(
                    "`idle` cannot hold, "
                    f"since engine {server.engine} gives no sign of activity; use `lifetime`"
                )
        return limits

    @field_validator("limits")
    @classmethod
    def _check_limits_suit_the_tpu(cls, limits: Limits, info: ValidationInfo) -> Limits:
        tpu = info.data.get("tpu")
        if tpu and "flex-start" in tpu.capacity and (limits.lifetime or 0) > LONGEST_FLEX_START:
            raise ValueError("a flex-start TPU runs for at most 7d; shorten the lifetime")
        if tpu and tpu.api == "compute" and (limits.lifetime or 0) > LONGEST_RUN:
            raise ValueError("Compute Engine enforces a lifetime of at most 120d; shorten it")
        if tpu and tpu.existing and (stated := limits.model_dump(exclude_defaults=True, exclude={"ready"})):
            raise ValueError(f"tpuctl never deletes a TPU of `tpu.existing`; remove `{next(iter(stated))}`")
        return limits

    @field_validator("ssh")
    @classmethod
    def _check_vm_is_reachable(cls, ssh: Ssh, info: ValidationInfo) -> Ssh:
        if ssh.via == "direct" and "tpu" in info.data and not info.data["tpu"].public_ip:
            raise ValueError(
                "`via: direct` needs a public address; use iap, internal, a jump host or a command"
            )
        return ssh

    @field_validator("secrets")
    @classmethod
    def _each_name_once(cls, secrets: list[Secret]) -> list[Secret]:
        unique = list(dict.fromkeys(secrets))
        if len({secret.name for secret in unique}) < len(unique):
            raise ValueError("two secrets have the same name; keep one")
        return unique

    @property
    def models_and_adapters(self) -> list[Server]:
        return _with_adapters(self.serve)

    def entry_named(self, name: str) -> Server:
        """Return the model or adapter that is served under this name."""
        return next(one for one in self.models_and_adapters if one.served_name == name)

    @property
    def secret_names(self) -> list[str]:
        return [secret.name for secret in self.secrets]

    @property
    def controller_account(self) -> str | None:
        """The service account of a service's controller, or None for the project's default one."""
        return (self.service and self.service.controller.service_account) or self.tpu.service_account

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored, with any fields of a later release."""
        return self.model_dump(mode="json", context=KEEP_LATER_FIELDS)


def _with_adapters(servers: list[Server]) -> list[Server]:
    return [one for server in servers for one in (server, *server.adapter_entries) if one.model]
