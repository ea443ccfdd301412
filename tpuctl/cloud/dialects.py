"""What can be said about each of the two APIs without calling it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpuctl.cloud import compute_wire, tpu_wire
from tpuctl.cloud.provider import Ref, TpuRequest
from tpuctl.recipe.tpu import Tpu


@dataclass(frozen=True)
class Dialect:
    title: str
    create_call: Callable[[str, str, TpuRequest], dict[str, Any]]
    resource_name: Callable[[str, Ref], str]  # what its VM deletes to end itself
    delete_command: str
    delete_permission: str
    delete_role: str  # the one to grant
    deleting_roles: tuple[str, ...]  # all of Google's own that are known to have the permission
    shortest_runs: Mapping[str, int]  # in seconds, for each kind of capacity whose lifetime Google enforces
    sizes_the_boot_disk: bool


_BASIC_ROLES = ("roles/owner", "roles/editor")
DIALECTS = {
    "tpu": Dialect(
        "TPU API",
        tpu_wire.create_call,
        lambda project, ref: f"{tpu_wire.parent(project, ref.zone)}/queuedResources/{ref.id}",
        "gcloud compute tpus queued-resources delete {id} --project {project} --zone {zone} --force",
        "tpu.nodes.delete",
        "roles/tpu.admin",
        ("roles/tpu.admin", *_BASIC_ROLES),
        {"flex-start": 1},
        sizes_the_boot_disk=False,
    ),
    "compute": Dialect(
        "Compute Engine API",
        compute_wire.create_call,
        compute_wire.instance_path,
        "gcloud compute instances delete {id} --project {project} --zone {zone}",
        "compute.instances.delete",
        "roles/compute.instanceAdmin.v1",
        (
            "roles/compute.instanceAdmin.v1",
            "roles/compute.instanceAdmin",
            "roles/compute.admin",
            *_BASIC_ROLES,
        ),
        {"on-demand": 30, "spot": 30, "reserved": 30, "flex-start": 600},
        sizes_the_boot_disk=True,
    ),
}


def places_of(tpu: Tpu) -> list[str]:
    """Return the API and the zones of a recipe's TPUs, as a listing names those that it could not read."""
    return [DIALECTS[tpu.api].title, *tpu.zones]
