"""The `tpu` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tpuctl.recipe import accelerators
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import (
    Labels,
    MountPoint,
    Project,
    Text,
    TpuType,
    Zone,
    as_list,
    matching,
    parse_gigabytes,
)

Capacity = Literal["on-demand", "spot", "flex-start", "reserved"]
ResourceName = Annotated[
    str, matching(r"[a-z0-9][-a-z0-9_]*", "the name of a TPU or a disk, without its path")
]
ServiceAccount = Annotated[str, matching(r"\S+@\S+", "a service account's e-mail address")]
# All that a TPU which exists already can be said to have.
_FIELDS_OF_AN_EXISTING_TPU = ("existing", "type", "zones", "project", "api")


class Disk(RecipeSection):
    name: ResourceName = Field(description="A disk in the TPU's project and zone.")
    mount: MountPoint = Field(description="Its folder on the VM. Default: `/mnt/disks/NAME`.")
    mode: Literal["read-write", "read-only"] = Field(default="read-write", description="How it is attached.")

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, typed: Any) -> Any:
        if isinstance(typed, str):
            name, mount, mode, *_ = [*typed.split(":", 2), "", ""]
            modes = {"": "read-write", "rw": "read-write", "ro": "read-only"}
            typed = {"name": name, "mount": mount, "mode": modes.get(mode, mode)}
        if isinstance(typed, dict) and not typed.get("mount"):
            return {**typed, "mount": f"/mnt/disks/{typed.get('name')}"}
        return typed


class Tpu(RecipeSection):
    not_built = ("topology",)

    type: TpuType = Field(
        description="`v6e-1`, `-4`, `-8`; `v5e-1`, `-4`, `-8`; `v5p-8`, `v4-8`, `tpu7x-2`, `-8`; "
        "or a slice such as `v6e-16`. `existing` needs none."
    )
    api: Literal["tpu", "compute"] = Field(
        default="tpu", description="The Cloud TPU API, or Compute Engine, which TPU7x always uses."
    )
    existing: ResourceName | None = Field(
        default=None, description="A TPU that is there already. It is never deleted."
    )
    zones: list[Zone] = Field(
        default=[],
        description="One zone or a list. Default: gcloud's, else one that offers the type and capacity.",
    )
    race: bool = Field(default=False, description="Queue in all zones at once, and not in order.")
    capacity: Annotated[list[Capacity], BeforeValidator(as_list), Field(min_length=1)] = Field(
        default=["on-demand"], description="One kind, or a list to try in order."
    )
    reservation: Text | None = Field(
        default=None, description="The reservation to use. Default: any that matches."
    )
    reservation_mode: Literal["calendar"] | None = Field(
        default=None,
        exclude_if=lambda mode: mode is None,
        description="Set it for a reservation that was booked in calendar mode.",
    )
    on_preempt: Literal["fail", "recreate"] = Field(
        default="fail", description="Whether a preempted TPU is replaced."
    )
    project: Project | None = Field(default=None, description="The Google Cloud project. Default: gcloud's.")
    runtime_version: Text | None = Field(default=None, description="The VM's image. Default: by generation.")
    service_account: ServiceAccount | None = Field(
        default=None, description="The VM's account. Default: the project's default one."
    )
    network: Text = Field(
        default="default",
        description="The VPC network. With Shared VPC: `projects/HOST/global/networks/NAME`.",
    )
    subnetwork: Text | dict[str, Text] | None = Field(
        default=None, description="A subnet's name or path, or a mapping that has one for each region."
    )
    public_ip: bool = Field(
        default=True, description="Without one, the VM needs Cloud NAT to download anything."
    )
    disks: Annotated[list[Disk], BeforeValidator(as_list)] = Field(
        default=[], description="Data disks that exist: `NAME`, `NAME:/mount[:ro]` or `{name, mount, mode}`."
    )
    boot_disk: Annotated[int, BeforeValidator(parse_gigabytes)] | None = Field(
        default=None,
        exclude_if=lambda size: size is None,
        description="Its size, such as `500GB`, with `api: compute`. Default: to suit the weights.",
    )
    labels: Labels = Field(default={}, description="Added to tpuctl's own.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_is_implied(cls, typed: Any) -> Any:
        if not isinstance(typed, dict):
            return typed
        if not is_null(typed.get("reservation")) and is_null(typed.get("capacity")):
            typed = {**typed, "capacity": "reserved"}
        if not is_null(typed.get("existing")) and is_null(typed.get("type")):
            return {**typed, "type": ""}  # the cloud will say
        only_in_compute = re.match(r"(tpu-)?(tpu|v)7x", str(typed.get("type")).strip().lower())
        return {**typed, "api": "compute"} if only_in_compute and is_null(typed.get("api")) else typed

    @field_validator("zones", "capacity")
    @classmethod
    def _each_once(cls, choices: list[str]) -> list[str]:
        return list(dict.fromkeys(choices))

    @model_validator(mode="after")
    def _uses_its_reservation(self) -> Self:
        if self.reservation and "reserved" not in self.capacity:
            raise ValueError("`reservation` would go unused; add reserved to `capacity`")
        if self.reservation_mode and not self.reservation:
            raise ValueError("a calendar-mode reservation must be named; set `reservation`")
        return self

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.existing:
            if stated := self.model_dump(exclude_defaults=True, exclude=set(_FIELDS_OF_AN_EXISTING_TPU)):
                raise ValueError(
                    f"`{next(iter(stated))}` is for a new TPU, and `existing` is taken as it is; remove it"
                )
            return self
        if not self.type:
            raise ValueError("`type` is required")
        self._require_a_shape_of_its_api()
        if self.disks and len(self.zones) > 1:
            raise ValueError("a disk is in one zone; with `disks`, name only that zone")
        if len({disk.mount for disk in self.disks}) < len(self.disks):
            raise ValueError("two disks have the same `mount`")
        if accelerators.hosts_of(self.type) > 1 and any(disk.mode == "read-write" for disk in self.disks):
            raise ValueError("several hosts can share a disk only with `mode: read-only`")
        for zone in self.zones:
            self.subnetwork_in(zone)
        return self

    def _require_a_shape_of_its_api(self) -> None:
        if self.api == "tpu" and self.type.startswith("tpu7x"):
            raise ValueError("TPU7x exists only in Compute Engine; remove `api`")
        if self.api == "compute" and self.type not in accelerators.MACHINE_TYPES:
            way = "" if self.type.startswith("tpu7x") else "; use `api: tpu`"
            raise ValueError(
                f"in Compute Engine, tpuctl makes {', '.join(accelerators.MACHINE_TYPES)}, "
                f"and no {self.type}{way}"
            )
        if self.boot_disk and self.api != "compute":
            raise ValueError(
                "the TPU API's boot disk is always 100 GB; use `api: compute`, or add one of `disks`"
            )
        if self.api == "compute" and "reserved" in self.capacity and not self.reservation:
            raise ValueError("Compute Engine needs the reservation's name; set `reservation`")

    def subnetwork_in(self, zone: str) -> str | None:
        """Return the subnet to use in a zone, as a full path with Shared VPC. Raises ValueError."""
        region = accelerators.region_of(zone)
        if isinstance(self.subnetwork, dict) and region not in self.subnetwork:
            raise ValueError(f"`subnetwork` has no entry for {region}")
        named = self.subnetwork[region] if isinstance(self.subnetwork, dict) else self.subnetwork
        host = re.search(r"projects/[^/]+", self.network)
        if named and "/" in named and f"regions/{region}/subnetworks/" not in named:
            raise ValueError(f"{named} is not in {region}; give `subnetwork` an entry for each region")
        if named and "projects/" in named and not host:
            raise ValueError("beside a subnet's path, give the network's: projects/HOST/global/networks/NAME")
        if named and host and "/" not in named:
            return f"{host[0]}/regions/{region}/subnetworks/{named}"
        return named
