"""Compute Engine's JSON for instances, to and from our types. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from tpuctl.cloud import failures
from tpuctl.cloud.provider import Host, Node, Ref, Resource, ResourceState, TpuRequest
from tpuctl.cloud.tpu_wire import SSH_PORTS_KEY, ending, preempted
from tpuctl.errors import CloudError
from tpuctl.recipe.accelerators import MACHINE_TYPES, region_of, takes_only_hyperdisk

Json = Mapping[str, Any]
MODELS = {
    "on-demand": "STANDARD",
    "spot": "SPOT",
    "flex-start": "FLEX_START",
    "reserved": "RESERVATION_BOUND",
}
_SHORTEST_WAIT = 90
LONGEST_WAIT = 7200
# What Google requires of a machine type, under every kind of capacity.
_REQUIRED = {"v6e-8": {"advancedMachineFeatures": {"threadsPerCore": 1}}}
_STATES = {
    "PENDING": ResourceState.QUEUED,
    "RUNNING": ResourceState.ACTIVE,
    **dict.fromkeys(("PROVISIONING", "STAGING", "REPAIRING"), ResourceState.PROVISIONING),
    **dict.fromkeys(("PENDING_STOP", "STOPPING", "DEPROVISIONING"), ResourceState.DELETING),
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), ResourceState.FAILED),
}


def zone_path(project: str, zone: str) -> str:
    return f"projects/{project}/zones/{zone}"


def instance_path(project: str, ref: Ref) -> str:
    return f"{zone_path(project, ref.zone)}/instances/{ref.id}"


def create_call(endpoint: str, project: str, request: TpuRequest) -> dict[str, Any]:
    url = f"{endpoint}/{zone_path(project, request.ref.zone)}/instances?requestId={request.request_id}"
    return {"method": "POST", "url": url, "body": create_body(project, request)}


def create_body(project: str, request: TpuRequest) -> dict[str, Any]:
    place = zone_path(project, request.ref.zone)
    metadata = {**request.metadata, "enable-guest-attributes": "TRUE"}  # for its host keys
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    machine = request.accelerator if request.is_plain_vm else MACHINE_TYPES[request.accelerator]
    return {
        "name": request.ref.id,
        "machineType": f"{place}/machineTypes/{machine}",
        "disks": _disks(place, request),
        "networkInterfaces": [_interface(project, request)],
        "serviceAccounts": [{"email": request.service_account or "default", "scopes": scopes}],
        "labels": dict(request.labels),
        "tags": {"items": list(request.tags)},
        "metadata": {"items": as_items(metadata)},
        **_capacity(request),
        **_REQUIRED.get(request.accelerator, {}),
    }


def as_items(metadata: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in metadata.items()]


def metadata_in(section: Json) -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in section.get("items", [])}


def _disks(place: str, request: TpuRequest) -> list[dict[str, Any]]:
    kind = "hyperdisk-balanced" if takes_only_hyperdisk(request.accelerator) else "pd-balanced"
    image: dict[str, Any] = {
        "sourceImage": request.runtime_version,
        "diskSizeGb": str(request.boot_disk_gib),
        "diskType": f"{place}/diskTypes/{kind}",
    }
    if request.is_plain_vm:
        image["labels"] = dict(request.labels)
    data = [
        {
            "source": f"{place}/disks/{name}",
            "deviceName": f"persistent-disk-{number}",  # as the TPU API names them
            "mode": "READ_ONLY" if read_only else "READ_WRITE",
            "autoDelete": False,
        }
        for number, (name, read_only) in enumerate(request.disks, start=1)
    ]
    return [{"boot": True, "autoDelete": True, "initializeParams": image}, *data]


def _interface(project: str, request: TpuRequest) -> dict[str, Any]:
    def path(named: str, parent: str) -> str:
        return named if "/" in named else f"projects/{project}/{parent}/{named}"

    interface: dict[str, Any] = {"network": path(request.network, "global/networks")}
    if request.subnetwork:
        interface["subnetwork"] = path(
            request.subnetwork, f"regions/{region_of(request.ref.zone)}/subnetworks"
        )
    if request.public_ip:
        reserved = {"natIP": request.address} if request.address else {}
        interface["accessConfigs"] = [{"name": "external-nat", "type": "ONE_TO_ONE_NAT", **reserved}]
    elif request.address:
        interface["networkIP"] = request.address
    return interface


def _capacity(request: TpuRequest) -> dict[str, Any]:
    scheduling: dict[str, Any] = {
        "provisioningModel": MODELS[request.capacity],
        "onHostMaintenance": "MIGRATE" if request.is_plain_vm else "TERMINATE",
        "automaticRestart": request.capacity in ("on-demand", "reserved"),
    }
    if request.run_duration:
        scheduling["maxRunDuration"] = {"seconds": str(request.run_duration)}
    if request.run_duration or request.capacity != "on-demand":
        scheduling["instanceTerminationAction"] = "DELETE"  # a stopped one would go on billing for its disk
    found: dict[str, Any] = {"scheduling": scheduling}
    if request.capacity == "flex-start":
        wait = min(max(request.valid_for, _SHORTEST_WAIT), LONGEST_WAIT)
        found["params"] = {"requestValidForDuration": {"seconds": str(wait)}}
        found["reservationAffinity"] = {"consumeReservationType": "NO_RESERVATION"}
    if request.capacity == "reserved":
        found["reservationAffinity"] = {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [request.reservation],
        }
    return found


def read_instance(instance: Json) -> Resource:
    word = str(instance.get("status"))
    machine = instance.get("machineType", "").rpartition("/")[2]
    state = _STATES.get(word, ResourceState.UNKNOWN)
    model = instance.get("scheduling", {}).get("provisioningModel")
    stopped = CloudError(f"The instance is {word}, and its boot disk still bills.", billing=True)
    return Resource(
        ref=Ref(instance["zone"].rpartition("/")[2], instance["name"], "compute"),
        state=state,
        detail=word,
        accelerator=next((name for name, its in MACHINE_TYPES.items() if its == machine), machine),
        labels=instance.get("labels", {}),
        created_at=_time(instance.get("creationTimestamp")),
        failure=stopped if state is ResourceState.FAILED else None,
        node=_node(instance) if state is ResourceState.ACTIVE else None,
        capacity=next((name for name, its in MODELS.items() if its == model), "on-demand"),
    )


def read_vanished(ref: Ref, operations: Sequence[Json], project: str) -> Resource | None:
    """Return what its operations say of an instance, which vanishes when it fails or is preempted."""
    by_kind = {operation.get("operationType"): operation for operation in operations}
    if insert := by_kind.get("insert"):
        if insert.get("status") != "DONE":
            return Resource(ref, ResourceState.PROVISIONING, "being created", "", {})
        if failure := failures.of_compute_operation(insert, project):
            return Resource(ref, ResourceState.FAILED, "not created", "", {}, failure=failure, is_gone=True)
    if "compute.instances.preempted" in by_kind:
        return Resource(ref, ResourceState.PREEMPTED, "preempted", "", {}, failure=preempted(), is_gone=True)
    return None


def read_halted(instance: Json, operations: Sequence[Json], project: str) -> Resource:
    """Return an instance that is stopping or has stopped, with the reason that its operations give."""
    found = read_instance(instance)
    fate = read_vanished(found.ref, operations, project)
    if fate and fate.is_dead:
        return replace(found, state=fate.state, failure=fate.failure)
    if any(operation.get("operationType") == "delete" for operation in operations):
        return found
    # In a stock-out it is STOPPING before its insert has the error.
    is_being_created = bool(fate) or not (operations or instance.get("lastStartTimestamp"))
    # Its preemption may not be among its operations yet.
    may_be_preempted = operations and found.capacity == "spot" and found.state is ResourceState.DELETING
    if is_being_created or may_be_preempted:
        return replace(found, state=ResourceState.ENDING, failure=ending(found.detail))
    return found


def _node(instance: Json) -> Node:
    metadata = metadata_in(instance.get("metadata", {}))
    interface = instance["networkInterfaces"][0]
    public = next(
        (config["natIP"] for config in interface.get("accessConfigs", []) if "natIP" in config), None
    )
    port = int(metadata[SSH_PORTS_KEY]) if SSH_PORTS_KEY in metadata else None
    host = Host(public or interface["networkIP"], port, interface["networkIP"], bool(public))
    # Its run duration counts from this.
    started = instance.get("lastStartTimestamp") or instance.get("creationTimestamp")
    return Node(str(instance["id"]), [host], metadata, _time(started))


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
