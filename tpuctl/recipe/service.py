"""The `service` section."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tpuctl.errors import UsageError
from tpuctl.recipe.ranges import read_ranges
from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.tpu import ServiceAccount, Tpu
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import Duration, LocalPath, Text, Zone, as_list, matching

MOST_REPLICAS = 32
MOST_SURGE = 8
CONTROLLER_DISK_GIB = 20
_LONGEST_HOLD = 3600
_SHORTEST_LEASE = 10


class Replicas(RecipeSection):
    min: int = Field(ge=0, description="The fewest. At 0 an idle service has no TPU. Default: 1.")
    max: int = Field(ge=0, description=f"The most, up to {MOST_REPLICAS}. Default: `min`, and at least 1.")

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, typed: Any) -> Any:
        if isinstance(typed, dict):
            fewest = typed.get("min")
            most = typed.get("max")
            if is_null(most):
                most = 1 if is_null(fewest) or str(fewest) == "0" else fewest
            if is_null(fewest):
                fewest = 0 if str(most) == "0" else 1
            return {**typed, "min": fewest, "max": most}
        if isinstance(typed, cls):
            return typed
        if not (found := re.fullmatch(r"\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", str(typed), re.ASCII)):
            raise ValueError("write a number such as 2, or a range such as 0-4 or {min: 0, max: 4}")
        return {"min": found[1], "max": found[2] or found[1]}

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.max > MOST_REPLICAS:
            raise ValueError(f"a service has at most {MOST_REPLICAS} replicas")
        return self

    def __str__(self) -> str:
        return str(self.max) if self.min == self.max else f"{self.min} to {self.max}"


class Expose(RecipeSection):
    allow: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)] = Field(
        description="Who may reach it: IPv4 addresses or ranges."
    )
    allow_world: bool = Field(default=False, description="Accept a range such as 0.0.0.0/0.")
    port: int | None = Field(default=None, ge=1024, le=65535, description="Default: 8443.")
    cert: LocalPath | None = Field(
        default=None, description="Your own certificate chain, as PEM. Default: a generated one."
    )
    key: LocalPath | None = Field(default=None, description="The file of its private key.")

    @property
    def ranges(self) -> list[str]:
        return read_ranges(self.allow, self.allow_world, "allow", "`allow_world: true`")

    @model_validator(mode="after")
    def _can_be_opened(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("`cert` and `key` go together; with neither, a certificate is generated")
        try:
            _ = self.ranges
        except UsageError as error:
            raise ValueError(f"{error.message} {error.hint}") from None
        return self


class Controller(RecipeSection):
    machine: Annotated[
        str, matching(r"(e2|n1|n2|n2d|t2d|c2|c2d)-[-a-z0-9]+", "an E2, N1, N2, T2D or C2 machine type")
    ] = Field(default="e2-medium", description="Its machine type.")
    zone: Zone | None = Field(default=None, description="Default: the first of `tpu.zones` that has room.")
    service_account: ServiceAccount | None = Field(
        default=None, description="The account that requests the replicas. Default: that of the replicas."
    )


class Service(RecipeSection):
    replicas: Replicas = Field(
        default_factory=lambda: Replicas(min=1, max=1),
        description="A number, or `{min, max}` to follow the load. Default: 1.",
    )
    concurrency: int = Field(
        default=32, ge=1, description="The requests under way for each replica that scaling aims at."
    )
    on_demand: int = Field(default=0, ge=0, le=MOST_REPLICAS, description="How many replicas are never spot.")
    surge: int = Field(
        default=1,
        ge=1,
        le=MOST_SURGE,
        description="How many TPUs may bill beyond `max` while replicas are being replaced.",
    )
    scale_down_after: Duration = Field(
        default=600, description="How long the load must stay lower before a replica goes."
    )
    hold: Duration = Field(
        default=300, description="How long a request waits while no replica serves. At most `1h`."
    )
    lease: Duration = Field(
        default=1800, description="A replica deletes itself at most this long after the controller has died."
    )
    expose: Expose | None = Field(
        default=None, description="Serve other machines, as the `expose` command does."
    )
    controller: Controller = Field(default_factory=Controller, description="The VM in front of the replicas.")

    @model_validator(mode="after")
    def _has_usable_times(self) -> Self:
        if self.hold > _LONGEST_HOLD:
            raise ValueError("`hold` is at most 1h")
        if self.lease < _SHORTEST_LEASE:
            raise ValueError(f"`lease` is at least {_SHORTEST_LEASE}s, or it could not be renewed in time")
        return self

    def require_it_suits(self, tpu: Tpu) -> None:
        """Raise ValueError if replicas cannot be made of this TPU."""
        if tpu.existing:
            raise ValueError("a service makes its own TPUs; remove `tpu.existing`")
        if tpu.race:
            raise ValueError("a race could bill more TPUs than `max`; remove `tpu.race`")
        if any(disk.mode == "read-write" for disk in tpu.disks):
            raise ValueError("replicas can share a disk only with `mode: read-only`")
        if self.controller.zone:
            tpu.subnetwork_in(self.controller.zone)
