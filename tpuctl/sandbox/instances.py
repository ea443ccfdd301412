"""Converting between Compute Engine's instances and the sandbox's queued resources."""

import hashlib
import json
import re

from tpuctl.cloud.compute_wire import as_items, metadata_in
from tpuctl.cloud.tpu_wire import SSH_PORTS_KEY
from tpuctl.recipe import accelerators
from tpuctl.sandbox.calls import Refusal
from tpuctl.sandbox.cloud import Json, Queued
from tpuctl.sandbox.documents import timestamp

LINK = "https://www.googleapis.com/compute/v1"
_STATUSES = {"CREATING": "PROVISIONING", "PROVISIONING": "STAGING", "ACTIVE": "RUNNING"}


def offered_in(zone: str) -> dict[str, str]:
    """Return the zone's TPU types, by their machine types."""
    shapes = {machine: accelerators.lookup(name) for name, machine in accelerators.MACHINE_TYPES.items()}
    return {machine: shape.name for machine, shape in shapes.items() if shape and zone in shape.family.zones}


def as_request(instance: Json, zone: str) -> Json:
    machine = instance.get("machineType", "").rpartition("/")[2]
    scheduling = instance.get("scheduling", {})
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", instance.get("name", "")):
        raise Refusal(400, "Invalid value for field 'resource.name'.")
    is_plain = bool(re.match(r"(e2|n1|n2d?|t2d|c2d?)-", machine))
    if not is_plain and machine not in offered_in(zone):
        raise Refusal(400, f"Machine type with name '{machine}' does not exist in zone '{zone}'.")
    if machine.startswith("e2-") and scheduling.get("onHostMaintenance") == "TERMINATE":
        raise Refusal(
            400, "e2 instances do not support onHostMaintenance=TERMINATE unless they are preemptible."
        )
    if not is_plain and scheduling.get("onHostMaintenance") != "TERMINATE":
        raise Refusal(400, "Instances with accelerators do not support live migration.")
    threads = instance.get("advancedMachineFeatures", {}).get("threadsPerCore")
    if machine == "ct6e-standard-8t" and threads != 1:
        raise Refusal(400, f"Machine type '{machine}' must have one thread per core.")
    email = (instance.get("serviceAccounts") or [{}])[0].get("email")
    node = {
        "serviceAccount": {} if email == "default" else {"email": email},
        "networkConfig": {"enableExternalIps": bool(instance["networkInterfaces"][0].get("accessConfigs"))},
        "acceleratorType": machine if is_plain else offered_in(zone)[machine],
        "labels": instance.get("labels", {}),
        "tags": instance.get("tags", {}).get("items", []),
        "metadata": metadata_in(instance.get("metadata", {})),
    }
    request: Json = {"tpu": {"nodeSpec": [{"nodeId": instance["name"], "node": node}]}}
    if run := scheduling.get("maxRunDuration"):
        request["runDuration"] = {"maxRunDuration": f"{run['seconds']}s"}
    if wait := instance.get("params", {}).get("requestValidForDuration"):
        request["queueingPolicy"] = {"validUntilDuration": f"{wait['seconds']}s"}
    return request


def path_of(queued: Queued) -> str:
    return f"projects/{queued.project}/zones/{queued.zone}/instances/{queued.id}"


def fingerprint(queued: Queued) -> str:
    return hashlib.sha256(json.dumps(queued.metadata).encode()).hexdigest()[:12]


def document(queued: Queued) -> Json:
    assert queued.instance
    status = _STATUSES.get(queued.state, "STOPPING")
    if queued.state == "WAITING_FOR_RESOURCES":
        status = "PENDING" if "queueingPolicy" in queued.body else "PROVISIONING"
    asked = queued.instance["networkInterfaces"][0]
    addresses = [{**config, "natIP": "127.0.0.1"} for config in asked.get("accessConfigs", [])]
    subnet = (
        f"{LINK}/projects/{queued.project}/regions/{accelerators.region_of(queued.zone)}/subnetworks/default"
    )
    ports = {SSH_PORTS_KEY: str(queued.ssh_ports[0])} if queued.ssh_ports else {}
    return {
        **{key: value for key, value in queued.instance.items() if key != "params"},
        "kind": "compute#instance",
        "id": queued.uid,
        "selfLink": f"{LINK}/{path_of(queued)}",
        "zone": f"{LINK}/projects/{queued.project}/zones/{queued.zone}",
        "status": status,
        "creationTimestamp": timestamp(queued.created),
        **({"lastStartTimestamp": timestamp(queued.granted)} if queued.granted else {}),
        "networkInterfaces": [
            {"subnetwork": subnet, **asked, "networkIP": "127.0.0.1", "accessConfigs": addresses}
        ],
        "metadata": {"fingerprint": fingerprint(queued), "items": as_items({**queued.metadata, **ports})},
    }


def create_outcome(queued: Queued) -> Json | None:
    """Return the outcome of the instance's insert operation, or None while that runs."""
    if not queued.error:
        return None if queued.state in ("CREATING", "WAITING_FOR_RESOURCES", "PROVISIONING") else {}
    if queued.state != "FAILED":
        return None
    if queued.error["code"] == 13:
        return _failure(503, "INTERNAL_ERROR", "Internal error. Please try again.")
    if "IN_USE_ADDRESSES" in queued.error["message"]:
        return _failure(403, "QUOTA_EXCEEDED", "Quota 'IN_USE_ADDRESSES' exceeded. Limit: 8.0.")
    return _failure(503, "ZONE_RESOURCE_POOL_EXHAUSTED", "No resources are available.")


def _failure(status: int, code: str, message: str) -> Json:
    return {"httpErrorStatusCode": status, "error": {"errors": [{"code": code, "message": message}]}}
