"""The TPU types that Google Cloud offers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    runtime: str
    hbm_gib: float  # usable by one JAX device
    nominal_hbm_gib: int  # more than that is never usable
    units_per_chip: int  # the number in a type's name counts cores on some families, chips on others
    devices_per_chip: int
    single_host: Mapping[int, int]  # each size that is one VM, with the GB of its memory
    zones: tuple[str, ...]  # as documented; the live API offers more


_BASE = "tpu-ubuntu2204-base"
FAMILIES = {
    "v2": Family(
        _BASE, 7.5, 8, 2, 2, {8: 334},
        ("us-central1-b", "us-central1-a", "us-central1-c", "europe-west4-a", "asia-east1-c"),
    ),
    "v3": Family(_BASE, 15.5, 16, 2, 2, {8: 334}, ("us-central1-a", "us-central1-b", "europe-west4-a")),
    "v4": Family(_BASE, 30.75, 32, 2, 1, {8: 400}, ("us-central2-b",)),
    "v5litepod": Family(
        "v2-alpha-tpuv5-lite", 15.75, 16, 1, 1, {1: 48, 4: 192, 8: 384},
        ("us-central1-a", "us-south1-a", "us-west1-c", "us-west4-a", "europe-west4-b"),
    ),
    "v5p": Family(
        "v2-alpha-tpuv5", 95.0, 96, 2, 1, {8: 448}, ("us-east5-a", "us-central1-a", "europe-west4-b")
    ),
    "v6e": Family(
        "v2-alpha-tpuv6e", 30.75, 32, 1, 1, {1: 176, 4: 720, 8: 1440},
        (
            "us-east5-a", "us-east5-b", "us-central1-b", "us-east1-d", "us-south1-ai1b",
            "europe-west4-a", "asia-northeast1-b", "southamerica-west1-a",
        ),
    ),
    "tpu7x": Family("", 94.75, 96, 2, 2, {2: 240, 8: 960}, ("us-central1-c", "us-central1-ai1a")),
}  # fmt: skip
_FLEX_START_ZONES = {
    "v5litepod": ("us-west4-a",),
    "v5p": ("us-east5-a",),
    # Google lists the first three, and has granted it in the others.
    "v6e": ("us-east5-a", "asia-northeast1-b", "us-south1-ai1b", "us-east5-b", "europe-west4-a"),
    "tpu7x": FAMILIES["tpu7x"].zones,
}
MACHINE_TYPES = {  # in Compute Engine
    "v5p-8": "ct5p-hightpu-4t",
    "v6e-1": "ct6e-standard-1t",
    "v6e-4": "ct6e-standard-4t",
    "v6e-8": "ct6e-standard-8t",
    "tpu7x-2": "tpu7x-standard-1t",
    "tpu7x-8": "tpu7x-standard-4t",
}
_IMAGES = "projects/ubuntu-os-accelerator-images/global/images/family"
_CHIPS_PER_SLICE_HOST = 4


@dataclass(frozen=True)
class Accelerator:
    generation: str
    size: int
    share: int | None = None  # the chips that one server has of it

    @property
    def name(self) -> str:
        whole = f"{self.generation}-{self.size}"
        return f"{self.share}-chip share of a {whole}" if self.share else whole

    @property
    def family(self) -> Family:
        return FAMILIES[self.generation]

    @property
    def chips(self) -> int:
        return self.share or self.size // self.family.units_per_chip

    @property
    def hosts(self) -> int:
        return 1 if self.size in self.family.single_host else self.chips // _CHIPS_PER_SLICE_HOST

    @property
    def host_ram_gb(self) -> int:
        sizes = self.family.single_host
        return sizes.get(self.size) or sizes[_CHIPS_PER_SLICE_HOST * self.family.units_per_chip]

    @property
    def devices(self) -> int:
        return self.chips * self.family.devices_per_chip

    @property
    def devices_per_host(self) -> int:
        return self.devices // self.hosts


def normalise_type(text: str) -> str:
    """Return the API's spelling of a TPU type. Raises ValueError for one that cannot exist."""
    name = text.strip().lower().removeprefix("tpu-")
    name = "v5litepod-4" if name == "v5litepod" else re.sub(r"^v5e-", "v5litepod-", name)
    name = re.sub(r"^v7x-", "tpu7x-", name)
    name = re.sub(r"^v5e(?=\d+$)", "v5litepod-", re.sub(r"^(v6e|v5p|tpu7x)(?=\d+$)", r"\1-", name))
    if flat := re.fullmatch(r"(v6e|v5litepod)-(\d{1,2})x(\d{1,2})", name):  # a topology, as GKE writes it
        name = f"{flat[1]}-{int(flat[2]) * int(flat[3])}"
    cube = re.fullmatch(r"(v4|v5p|tpu7x)-(\d{1,2})x(\d{1,2})x(\d{1,2})", name)  # of chips with two cores
    if cube and is_the_usual_shape(name.partition("-")[2]):
        name = f"{cube[1]}-{2 * math.prod(map(int, cube.groups()[1:]))}"
    name = next((known for known, machine in MACHINE_TYPES.items() if machine == name), name)
    match = re.fullmatch(r"([a-z][a-z0-9]*)-([1-9][0-9]{0,5})", name)
    if not match:
        raise ValueError(f"{text!r} is not a TPU type; write a generation and a size, such as v6e-4")
    family = FAMILIES.get(match[1])
    size = int(match[2])
    if family and size not in family.single_host and (size < 16 or size % 8):
        sizes = ", ".join(f"{match[1]}-{size}" for size in family.single_host)
        raise ValueError(f"there is no {name}; the single-host sizes are {sizes}")
    return name


def is_the_usual_shape(topology: str) -> bool:
    """Whether a topology is the one that Google gives its number of chips: as near a cube as can be."""
    sides = [int(side) if side in ("1", "2", "4", "8", "16") else 0 for side in topology.split("x")]
    return len(sides) in (2, 3) and 0 < max(sides) <= 2 * min(sides)


def lookup(tpu_type: str) -> Accelerator | None:
    """Return the shape of a normalised type, or None for a generation that this release does not know."""
    generation, _, size = tpu_type.partition("-")
    return Accelerator(generation, int(size)) if generation in FAMILIES else None


def for_serving() -> list[Accelerator]:
    """Return the types worth suggesting: those that vLLM recommends, and v5p for its memory per dollar."""
    single = [
        Accelerator(name, size)
        for name in ("v5litepod", "v6e", "v5p", "tpu7x")
        for size in FAMILIES[name].single_host
        if (name, size) != ("tpu7x", 2)  # Google is known to offer it only in GKE
    ]
    return [*single, Accelerator("v6e", 16), Accelerator("v6e", 32)]


def zones_for(tpu_type: str, capacity: str = "on-demand") -> tuple[str, ...]:
    """Return the zones known to offer a type with a kind of capacity, the usual one first.

    Google offers more than it lists, so a zone that is missing here justifies only a warning.
    """
    if not (shape := lookup(tpu_type)):
        return ()
    if capacity == "flex-start":
        return _FLEX_START_ZONES.get(shape.generation, ())
    return shape.family.zones


def needs_allowlist(tpu_type: str, capacity: str) -> bool:
    """Whether Google must admit a project before it can have this kind of capacity."""
    return tpu_type.startswith("tpu7x") and capacity in ("spot", "flex-start")


def takes_only_hyperdisk(tpu_type: str) -> bool:
    """Whether Persistent Disk cannot be attached to this type."""
    return tpu_type.partition("-")[0] in ("v6e", "tpu7x")


def runtime_of(shape: Accelerator, api: str) -> str:
    """Return the VM's image, as the given API names it."""
    if api == "tpu":
        return shape.family.runtime
    family = "2404-amd64-tpu-tpu7x" if shape.generation == "tpu7x" else "2204-amd64-tpu-v5e-v5p-v6e"
    return f"{_IMAGES}/ubuntu-accel-{family}"


def hosts_of(tpu_type: str) -> int:
    shape = lookup(tpu_type)
    return shape.hosts if shape else 1


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]
