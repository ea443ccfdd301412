"""What is exported: one vLLM server with all that was resolved for it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tpuctl.gke.nodes import Nodes
from tpuctl.recipe.accelerators import region_of, zones_for
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args

RAY_TOKEN = "RAY_AUTH_TOKEN"
MODEL_FOLDER = "/tpuctl/model"
CACHE_FOLDER = "/tpuctl/cache"


class Bucket(NamedTuple):
    url: str  # without gs://
    folder: str  # in the container
    is_read_only: bool

    @property
    def name(self) -> str:
        return self.url.partition("/")[0]


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    nodes: Nodes
    image: str
    args: Args  # that tpuctl adds
    env: dict[str, str]  # the same
    commit: str | None
    weights_format: str
    weights_bytes: int
    secrets: dict[str, bool]  # whether each is required, by its variable

    @property
    def name(self) -> str:
        """The name of its objects. A Service's must start with a letter."""
        return re.sub(r"^(?=\d)", "m-", self.recipe.name)

    @property
    def secret_name(self) -> str:
        return f"{self.name}-secrets"

    @property
    def server(self) -> Server:
        return self.recipe.serve[0]

    @property
    def is_a_slice(self) -> bool:
        return self.nodes.hosts > 1

    @property
    def replicas(self) -> tuple[int, int]:
        """The fewest and the most. An autoscaler cannot go to zero."""
        bounds = self.recipe.service.replicas if self.recipe.service else None
        return (min(max(bounds.min, 1), bounds.max), bounds.max) if bounds else (1, 1)

    @property
    def surge(self) -> int:
        return self.recipe.service.surge if self.recipe.service else 1

    @property
    def zones(self) -> list[str]:
        """The recipe's zones in its first region, since a cluster is in one."""
        tpu = self.recipe.tpu
        zones = tpu.zones or list(zones_for(tpu.type, tpu.capacity[0]) or zones_for(tpu.type))[:1]
        return [zone for zone in zones if region_of(zone) == region_of(zones[0])]

    @property
    def buckets(self) -> list[Bucket]:
        found = [Bucket(*mount) for mount in self.recipe.install.bucket_mounts]
        if self.server.in_a_bucket:
            found.append(Bucket(self.server.model.removeprefix("gs://").rstrip("/"), MODEL_FOLDER, True))
        if cache := self.recipe.cache.bucket:
            found.append(
                Bucket(f"{cache.removeprefix('gs://')}/xla-gke/{self.recipe.tpu.type}", CACHE_FOLDER, False)
            )
        return found
