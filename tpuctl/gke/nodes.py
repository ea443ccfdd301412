"""What GKE calls a TPU type, and the labels by which a pod finds its nodes."""

from typing import NamedTuple

from tpuctl.errors import RecipeError
from tpuctl.recipe import accelerators
from tpuctl.recipe.tpu import Tpu

# By the number of chips. From docs.cloud.google.com/kubernetes-engine/docs/concepts/plan-tpus.
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_GENERATIONS = {
    "v4": ("tpu-v4-podslice", "ct4p-hightpu", _CUBIC),
    "v5litepod": ("tpu-v5-lite-podslice", "ct5lp-hightpu", _FLAT),
    "v5p": ("tpu-v5p-slice", "ct5p-hightpu", _CUBIC),
    "v6e": ("tpu-v6e-slice", "ct6e-standard", _FLAT),
    "tpu7x": ("tpu7x", "tpu7x-standard", {1: "1x1x1", **_CUBIC}),
}


class Nodes(NamedTuple):
    accelerator: str
    topology: str
    machine_type: str
    hosts: int
    chips: int  # of each host


def nodes_for(tpu_type: str) -> Nodes:
    shape = accelerators.lookup(tpu_type)
    accelerator, family, topologies = _GENERATIONS.get(shape.generation if shape else "", ("", "", {}))
    if not (shape and shape.chips in topologies):
        raise RecipeError(
            f"tpuctl knows no GKE topology for {tpu_type or 'a TPU of unknown type'}.",
            "Choose one of `tpuctl types` with --set tpu.type=",
        )
    chips = shape.chips // shape.hosts
    return Nodes(accelerator, topologies[shape.chips], f"{family}-{chips}t", shape.hosts, chips)


def capacity_labels(tpu: Tpu, capacity: str) -> dict[str, str]:
    """Return the labels that only nodes of this kind of capacity have."""
    if capacity in ("spot", "flex-start"):
        return {f"cloud.google.com/gke-{capacity}": "true"}
    if capacity == "reserved" and tpu.reservation:
        return {"cloud.google.com/reservation-name": tpu.reservation.rpartition("/")[2]}
    return {}
