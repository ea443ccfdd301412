"""Compute Engine's routes."""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tpuctl.cloud.compute_wire import as_items, metadata_in
from tpuctl.recipe import accelerators
from tpuctl.sandbox import documents, instances
from tpuctl.sandbox.calls import LostReply, Refusal, refuse_a_public_address, refuse_if_faulty
from tpuctl.sandbox.cloud import DEFAULT_ACCOUNT, Cloud, Json
from tpuctl.sandbox.instances import LINK, create_outcome

COMPUTE_PREFIX = "/compute/v1/"
_ROUTE = re.compile(
    r"projects/([^/]+)(?:/(global|aggregated|(?:zones|regions)/[^/]+)(?:/(\w+)(?:/([^/]+))?(?:/([-\w]+))?)?)?"
)
_KINDS = {"POST": "insert", "PATCH": "patch", "DELETE": "delete"}
_PAGE_SIZE = 50


class ComputeApi:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._operations: dict[str, Callable[[], Json]] = {}

    def handle(self, method: str, path: str, query: Mapping[str, str], body: Json) -> Json:
        project, scope, collection, name, verb = (
            match.groups() if (match := _ROUTE.fullmatch(path)) else [""] * 5
        )
        faults = self._cloud.faults
        zone = (scope or "").rpartition("/")[2]
        self._cloud.advance()
        refuse_if_faulty(faults, zone, "Compute Engine API", "compute-disabled")
        if collection == "firewalls":
            reply = self._firewalls(method, project, name, body)
        elif collection == "addresses":
            reply = self._addresses(method, project, scope, name, body)
        elif collection == "instances" and name:
            reply = self._instance(method, project, zone, name, verb, body)
        elif collection == "instances" and method == "POST":
            reply = self._create(project, zone, query, body)
        elif collection == "instances":
            reply = self._list(project, query)
        elif collection == "operations" and name in self._operations:
            return self._operations[name]()
        else:
            return self._describe(project, zone, collection, name, path)
        if method != "GET" and faults.strikes("lost-reply", zone):
            raise LostReply
        return reply

    def _describe(self, project: str, zone: str, collection: str | None, name: str | None, path: str) -> Json:
        """Answer for the resources that can only be read."""
        if collection == "operations" and not name:
            return {"items": list(self._history(project, zone))}
        if collection == "machineTypes" and not name:
            return {"items": [{"name": machine} for machine in instances.offered_in(zone)]}
        if collection == "routers":
            nat = {"network": f"{LINK}/projects/{project}/global/networks/default", "nats": [{"name": "nat"}]}
            return {} if self._cloud.faults.is_on("no-nat") else {"items": [nat]}
        if project and not zone and self._cloud.faults.is_on("no-project-access"):
            raise Refusal(403, f"Required 'compute.projects.get' permission for '{path}'")
        if project and not zone:
            settings = {"enable-oslogin": "TRUE"} if self._cloud.faults.is_on("os-login") else {}
            return {
                "name": project,
                "selfLink": f"{LINK}/{path}",
                "defaultServiceAccount": DEFAULT_ACCOUNT,
                "commonInstanceMetadata": {"items": as_items(settings)},
            }
        if collection == "subnetworks" and name:
            return {"name": name, "privateIpGoogleAccess": not self._cloud.faults.is_on("no-private-access")}
        if collection in ("disks", "images", "imageFamilyViews", "machineTypes") or (zone and not collection):
            found = {"name": name or zone, "selfLink": f"{LINK}/{path}"}
            return {"image": found} if collection == "imageFamilyViews" else found
        raise Refusal(404, f"The resource '{path}' was not found")

    def _create(self, project: str, zone: str, query: Mapping[str, str], body: Json) -> Json:
        cloud = self._cloud
        request_id = query.get("requestId")
        queued = cloud.find(project, zone, body.get("name", ""))
        if queued and not (request_id and queued.request_id == request_id):
            raise Refusal(409, f"The resource '{instances.path_of(queued)}' already exists")
        if not queued:
            request = instances.as_request(body, zone)
            if body["networkInterfaces"][0].get("accessConfigs"):
                refuse_a_public_address(cloud.faults, zone, 412)
            is_tpu = accelerators.lookup(request["tpu"]["nodeSpec"][0]["node"]["acceleratorType"])
            if is_tpu and cloud.faults.strikes("quota", zone):
                raise Refusal(403, "Quota 'TPUS_PER_TPU_FAMILY' exceeded. Limit: 0.0 in region.")
            queued = cloud.add(project, zone, body["name"], request, request_id)
            queued.instance = body
        place = f"projects/{project}/zones/{zone}"
        return self._operation(place, instances.path_of(queued), partial(create_outcome, queued), "insert")

    def _list(self, project: str, query: Mapping[str, str]) -> Json:
        found = [queued for queued in self._cloud.resources if queued.instance and queued.project == project]
        unreachable = sorted({q.zone for q in found if self._cloud.faults.strikes("unreachable", q.zone)})
        start = int(query.get("pageToken", 0))
        found = [queued for queued in found if queued.zone not in unreachable]
        items: Json = {"zones/us-west1-a": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
        for queued in found[start : start + _PAGE_SIZE]:
            items.setdefault(f"zones/{queued.zone}", {}).setdefault("instances", []).append(
                instances.document(queued)
            )
        more = {"nextPageToken": str(start + _PAGE_SIZE)} if found[start + _PAGE_SIZE :] else {}
        return {"items": items, "unreachables": [f"zones/{zone}" for zone in unreachable], **more}

    def _instance(
        self, method: str, project: str, zone: str, name: str, verb: str | None, body: Json
    ) -> Json:
        cloud = self._cloud
        place = f"projects/{project}/zones/{zone}"
        queued = cloud.find(project, zone, name)
        path = f"{place}/instances/{name}"
        if not (queued and queued.instance):
            raise Refusal(404, f"The resource '{path}' was not found")
        if verb == "getGuestAttributes":
            if queued.metadata.get("enable-guest-attributes") != "TRUE" or cloud.faults.strikes(
                "no-guest-attributes", zone
            ):
                raise Refusal(404, "The resource 'hostkeys/' of type 'Guest Attribute' was not found.")
            return dict(documents.guest_attributes(queued, [])["guestAttributes"][0])
        if verb == "setMetadata":
            if body.get("fingerprint") != instances.fingerprint(queued):
                raise Refusal(412, "Supplied fingerprint does not match current metadata fingerprint.")
            queued.metadata = documents.without_ssh_ports(metadata_in(body))
            return self._operation(place, path, dict, verb)
        if method == "GET":
            return instances.document(queued)
        if not cloud.delete(queued, force=True):
            raise Refusal(400, f"The resource '{path}' is not ready")
        return self._operation(place, path, lambda: None if queued in cloud.resources else {}, "delete")

    def _history(self, project: str, zone: str) -> Iterator[Json]:
        for queued in [*self._cloud.resources, *self._cloud.vanished]:
            if queued.instance and (queued.project, queued.zone) == (project, zone):
                target = {"targetLink": f"{LINK}/{instances.path_of(queued)}"}
                yield {**target, "operationType": "insert", **_progress(create_outcome(queued))}
                if queued.initiator == "SERVICE" and not queued.error:
                    yield {**target, "operationType": "compute.instances.preempted", "status": "DONE"}
        for name, time in self._cloud.deletions_in(project, zone):
            target = {"targetLink": f"{LINK}/projects/{project}/zones/{zone}/instances/{name}"}
            status = "RUNNING" if self._cloud.find(project, zone, name) else "DONE"
            yield {**target, "operationType": "delete", "status": status, "insertTime": time}

    def _firewalls(self, method: str, project: str, name: str | None, body: Json) -> Json:
        rules = self._cloud.firewalls
        path = f"projects/{project}/global/firewalls/"
        if self._cloud.faults.strikes("firewall-forbidden", ""):
            raise Refusal(403, f"Required 'compute.firewalls.get' permission for '{path}{name}'")
        if method == "GET" and not name:
            return {"items": [rule for key, rule in rules.items() if key.startswith(path)]}
        path += name or body.get("name", "")
        if method == "POST" and path in rules:
            raise Refusal(409, f"The resource '{path}' already exists")
        if method != "POST" and path not in rules:
            raise Refusal(404, f"The resource '{path}' was not found")
        if method == "GET":
            return rules[path]
        if method == "DELETE":
            del rules[path]
        else:
            network = f"{LINK}/projects/{body['network'].partition('projects/')[2]}"
            rules[path] = {**rules.get(path, {}), **body, "network": network, "selfLink": f"{LINK}/{path}"}
        polls = itertools.count()
        return self._operation(
            f"projects/{project}/global", path, lambda: {} if next(polls) else None, _KINDS[method]
        )

    def _addresses(self, method: str, project: str, scope: str, name: str | None, body: Json) -> Json:
        held = self._cloud.addresses
        if scope == "aggregated":
            items: Json = {"global": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
            for key in (key for key in held if key.startswith(f"projects/{project}/")):
                items.setdefault("/".join(key.split("/")[2:4]), {}).setdefault("addresses", []).append(
                    held[key]
                )
            return {"items": items}
        place = f"projects/{project}/{scope}"
        path = f"{place}/addresses/{name or body.get('name')}"
        if method == "POST" and self._cloud.faults.strikes("address-forbidden", ""):
            raise Refusal(403, f"Required 'compute.addresses.create' permission for '{path}'")
        if method == "POST" and path in held:
            raise Refusal(409, f"The resource '{path}' already exists")
        if method != "POST" and path not in held:
            raise Refusal(404, f"The resource '{path}' was not found")
        if method == "GET":
            return held[path]
        if method == "DELETE":
            del held[path]
        else:
            held[path] = {**body, "region": f"{LINK}/{place}", "selfLink": f"{LINK}/{path}"}
        polls = itertools.count()
        return self._operation(place, path, lambda: {} if next(polls) else None, _KINDS[method])

    def _operation(self, scope: str, target: str, outcome: Callable[[], Json | None], kind: str) -> Json:
        name = f"operation-{secrets.token_hex(8)}"
        head = {
            "name": name,
            "kind": "compute#operation",
            "operationType": kind,
            **({"zone": f"{LINK}/{scope}"} if "/zones/" in scope else {}),
            "selfLink": f"{LINK}/{scope}/operations/{name}",
            "targetLink": f"{LINK}/{target}",
        }
        self._operations[name] = lambda: {**head, **_progress(outcome())}
        return {**head, "status": "RUNNING"}


def _progress(outcome: Json | None) -> Json:
    return {"status": "RUNNING"} if outcome is None else {"status": "DONE", **outcome}
