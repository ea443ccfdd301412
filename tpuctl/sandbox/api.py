"""The Cloud TPU API's routes, apart from any HTTP server."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tpuctl.recipe import accelerators
from tpuctl.sandbox import accounts_api, documents
from tpuctl.sandbox.calls import LostReply, Refusal, refuse_a_public_address, refuse_if_faulty
from tpuctl.sandbox.cloud import Cloud, Json, Queued
from tpuctl.sandbox.compute_api import COMPUTE_PREFIX, ComputeApi

_ROUTE = re.compile(r"/(v2|v2alpha1)/projects/([^/]+)/locations/([^/]+)/(\w+)(?:/([^/:]+))?(?::(\w+))?")
_QUOTA_ROUTE = re.compile(r"/v1/projects/[^/]+/locations/global/services/[^/]+/quotaInfos/\w+")
VM_PREFIX = "/vm/"
_PAGE_SIZE = 50
_SLICE_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Call:
    version: str
    project: str
    zone: str
    name: str
    query: Mapping[str, str]
    body: Json

    @property
    def numeric_enums(self) -> bool:
        return "enum-encoding=int" in self.query.get("$alt", "")


class Api:
    def __init__(self, cloud: Cloud) -> None:
        self.cloud = cloud
        self._compute = ComputeApi(cloud)
        self._projects: dict[str, str] = {}  # by number
        self._operations: dict[str, Callable[[], Json | None]] = {}  # the outcome, once there is one

    def handle(self, method: str, path: str, query: Mapping[str, str], body: Json) -> Json:
        if path.startswith(VM_PREFIX):
            return self._handle_call_from_vm(method, path, query, body)
        if path.startswith(COMPUTE_PREFIX):
            return self._compute.handle(method, path.removeprefix(COMPUTE_PREFIX), query, body)
        if (reply := accounts_api.handle(self.cloud, method, path, body)) is not None:
            return reply
        if method == "GET" and _QUOTA_ROUTE.fullmatch(path):
            return documents.quota_info(path)
        match = _ROUTE.fullmatch(path)
        routes: dict[tuple[str, str, bool, str | None], Callable[[Call], Json]] = {
            ("POST", "queuedResources", False, None): self._create,
            ("GET", "queuedResources", False, None): self._list,
            ("GET", "queuedResources", True, None): self._get,
            ("DELETE", "queuedResources", True, None): self._delete,
            ("GET", "nodes", False, None): self._list_nodes,
            ("GET", "nodes", True, None): self._get_node,
            ("PATCH", "nodes", True, None): self._update_node,
            ("DELETE", "nodes", True, None): self._delete_node,
            ("POST", "nodes", True, "getGuestAttributes"): self._guest_attributes,
            ("GET", "acceleratorTypes", False, None): self._accelerator_types,
            ("GET", "operations", False, None): self._list_operations,
            ("GET", "operations", True, None): self._get_operation,
        }
        if not match or not (route := routes.get((method, match[4], bool(match[5]), match[6]))):
            raise Refusal(400, f"The sandbox does not have {method} {path}.")
        project = self._projects.get(match[2], match[2])
        self._projects[documents.project_number(project)] = project
        call = Call(match[1], project, match[3], match[5], query, body)
        self.cloud.advance()
        refuse_if_faulty(self.cloud.faults, call.zone, "Cloud TPU API", "api-disabled")
        reply = route(call)
        if route in (self._create, self._delete) and self.cloud.faults.strikes("lost-reply", call.zone):
            raise LostReply
        return reply

    def _handle_call_from_vm(self, method: str, path: str, query: Mapping[str, str], body: Json) -> Json:
        secret, _, asked = path.removeprefix(VM_PREFIX).partition("/")
        matching = (
            q for q in self.cloud.resources if secrets.compare_digest(q.secret.encode(), secret.encode())
        )
        queued = next(matching, None)
        if not queued:
            raise Refusal(401, "Request had invalid authentication credentials.")
        if asked.startswith("computeMetadata/"):
            answers: dict[str, Json] = {
                "attributes": queued.metadata,
                "default": {"email": queued.account},
                "token": {"access_token": secret},
            }
            if (answer := answers.get(asked.rstrip("/").rpartition("/")[2])) is None:
                raise Refusal(404, "Not found.")
            return answer
        allowed = (method in ("GET", "DELETE") or queued.is_plain_vm) and accounts_api.may_delete(
            self.cloud, queued
        )
        if not allowed or (not queued.is_plain_vm and self.cloud.faults.strikes("vm-forbidden", queued.zone)):
            if queued.instance:
                raise Refusal(403, f"Required 'compute.instances.delete' permission for '{asked}'")
            raise Refusal(403, "Permission 'tpu.nodes.delete' denied on the resource.")
        return self.handle(method, f"/{asked}", query, body)

    def _create(self, call: Call) -> Json:
        name = call.query.get("queuedResourceId", "")
        request_id = call.query.get("requestId")
        queued = self.cloud.find(call.project, call.zone, name)
        if queued and not (request_id and queued.request_id == request_id):
            raise Refusal(409, f"Resource '{name}' already exists.")
        if not queued:
            _check_request(call, name)
            if call.body["tpu"]["nodeSpec"][0]["node"].get("networkConfig", {}).get("enableExternalIps"):
                refuse_a_public_address(self.cloud.faults, call.zone, 400)
            if self.cloud.faults.strikes("quota", call.zone):
                raise Refusal(
                    429,
                    "Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. "
                    f"Limit: 16 in zone {call.zone}.",
                )
            if self.cloud.faults.strikes("create-error", call.zone):
                return self._failed_operation(call, 8, "Insufficient capacity.")
        made = queued or self.cloud.add(call.project, call.zone, name, call.body, request_id)
        kind = {"@type": f"type.googleapis.com/google.cloud.tpu.{call.version}.QueuedResource"}

        def outcome() -> Json | None:
            return None if made.state == "CREATING" else {"response": kind | documents.queued_resource(made)}

        return self._operation(call, outcome)

    def _list(self, call: Call) -> Json:
        found = [q for q in self.cloud.resources if q.project == call.project and call.zone in ("-", q.zone)]
        found = [queued for queued in found if not queued.instance]
        unreachable = sorted({q.zone for q in found if self.cloud.faults.strikes("unreachable", q.zone)})
        found = [queued for queued in found if queued.zone not in unreachable]
        listed = [documents.queued_resource(queued, call.numeric_enums) for queued in found]
        page = _page(call, "queuedResources", listed)
        if unreachable:
            page["unreachable"] = [documents.location(call.project, zone) for zone in unreachable]
        return page

    def _accelerator_types(self, call: Call) -> Json:
        place = documents.location(call.project, call.zone)
        types = [
            f"{generation}-{size}"
            for generation, family in accelerators.FAMILIES.items()
            if call.zone in family.zones and family.runtime
            for size in (*family.single_host, *_SLICE_SIZES)
        ]
        listed = [{"name": f"{place}/acceleratorTypes/{name}", "type": name} for name in types]
        return _page(call, "acceleratorTypes", listed)

    def _get(self, call: Call) -> Json:
        return documents.queued_resource(self._queued(call), call.numeric_enums)

    def _delete(self, call: Call) -> Json:
        queued = self._queued(call)
        if not self.cloud.delete(queued, force=call.query.get("force", "").lower() == "true"):
            refusal = f"DeleteQueuedResource is not supported when state is {queued.state}"
            return self._failed_operation(call, 9, refusal)
        return self._operation(call, lambda: None if queued in self.cloud.resources else _EMPTY)

    def _list_nodes(self, call: Call) -> Json:
        here = [q for q in self.cloud.resources if (q.project, q.zone) == (call.project, call.zone)]
        nodes = [documents.node(q, call.numeric_enums) for q in here if q.ssh_ports and not q.instance]
        return _page(call, "nodes", nodes)

    def _get_node(self, call: Call) -> Json:
        return documents.node(self._with_node(call), call.numeric_enums)

    def _update_node(self, call: Call) -> Json:
        if call.query.get("updateMask") != "metadata":
            raise Refusal(400, "The sandbox updates only metadata.")
        self._with_node(call).metadata = documents.without_ssh_ports(call.body.get("metadata", {}))
        return self._operation(call, lambda: _EMPTY)

    def _delete_node(self, call: Call) -> Json:
        queued = self._with_node(call)
        self.cloud.suspend(queued, "USER")
        return self._operation(call, lambda: None if queued.ssh_ports else _EMPTY)

    def _guest_attributes(self, call: Call) -> Json:
        queued = self._with_node(call)
        if self.cloud.faults.strikes("no-guest-attributes", call.zone):
            raise Refusal(400, "Constraint constraints/compute.disableGuestAttributesAccess violated.")
        return documents.guest_attributes(queued, call.body.get("workerIds", []))

    def _list_operations(self, call: Call) -> Json:
        listed = []
        for name, time in reversed(self.cloud.deletions_in(call.project, call.zone)):
            head = _operation_head(call, f"operation-{name}")
            target = f"{documents.location(call.project, call.zone)}/queuedResources/{name}"
            head["metadata"] |= {"verb": "delete", "target": target, "createTime": time}
            listed.append({**head, "done": True})
        return _page(call, "operations", listed)

    def _get_operation(self, call: Call) -> Json:
        if call.name not in self._operations:
            raise Refusal(404, f"Resource 'operations/{call.name}' was not found")
        outcome = self._operations[call.name]()
        return {**_operation_head(call, call.name), "done": outcome is not None, **(outcome or {})}

    def _operation(self, call: Call, outcome: Callable[[], Json | None]) -> Json:
        name = f"operation-{secrets.token_hex(8)}"
        self._operations[name] = outcome
        return {**_operation_head(call, name), "done": False}

    def _failed_operation(self, call: Call, code: int, message: str) -> Json:
        return self._operation(call, lambda: {"error": {"code": code, "message": message}})

    def _queued(self, call: Call) -> Queued:
        if (queued := self.cloud.find(call.project, call.zone, call.name)) and not queued.instance:
            return queued
        raise Refusal(404, f"Resource 'queuedResources/{call.name}' was not found")

    def _with_node(self, call: Call) -> Queued:
        for queued in self.cloud.resources:
            place = (queued.project, queued.zone, queued.spec["nodeId"])
            if queued.ssh_ports and not queued.instance and place == (call.project, call.zone, call.name):
                return queued
        raise Refusal(404, f"Resource 'nodes/{call.name}' was not found")


_EMPTY = {"response": {"@type": "type.googleapis.com/google.protobuf.Empty"}}


def _page(call: Call, key: str, found: list[Json]) -> Json:
    start = int(call.query.get("pageToken") or 0)
    end = start + min(int(call.query.get("pageSize") or _PAGE_SIZE), _PAGE_SIZE)
    page = {key: found[start:end], "nextPageToken": str(end) if end < len(found) else None}
    return {key: value for key, value in page.items() if value}


def _operation_head(call: Call, name: str) -> Json:
    location = documents.location(documents.project_number(call.project), call.zone)
    kind = "type.googleapis.com/google.cloud.common.OperationMetadata"
    return {"name": f"{location}/operations/{name}", "metadata": {"@type": kind, "apiVersion": call.version}}


def _check_request(call: Call, name: str) -> None:
    try:
        spec = call.body["tpu"]["nodeSpec"][0]
        accelerator = spec["node"]["acceleratorType"]
        _runtime = spec["node"]["runtimeVersion"]  # read only because it is required
        node_id = spec["nodeId"]
        shape = accelerators.lookup(accelerator)
    except (LookupError, TypeError, ValueError):
        raise Refusal(400, "The request needs one node spec with an id, a type and a runtime.") from None
    if not all(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", text) for text in (name, node_id)):
        raise Refusal(400, f"Invalid resource id '{name}'.")
    if call.version == "v2" and {"provisioningModel", "runDuration"} & set(call.body):
        raise Refusal(400, "Invalid JSON payload received. Unknown name.")
    if not (shape and shape.family.runtime) or call.zone not in shape.family.zones:
        raise Refusal(400, f'Accelerator type "{accelerator}" was not found in zone "{call.zone}".')
    is_flex_start = call.body.get("provisioningModel") == "FLEX_START"
    if is_flex_start and call.zone not in accelerators.zones_for(accelerator, "flex-start"):
        raise Refusal(
            400,
            "FLEX_START provisioning model is not supported for "
            f'accelerator type "{accelerator}" in location "{call.zone}"',
        )
