"""Compute Engine's routes."""

import itertools
import re
import secrets
from collections.abc import Callable, Mapping

from tpuctl.sandbox.calls import LostReply, Refusal, refuse_if_faulty
from tpuctl.sandbox.cloud import Cloud, Json

COMPUTE_PREFIX = "/compute/v1/"
LINK = "https://www.googleapis.com/compute/v1"
_ROUTE = re.compile(
    r"projects/([^/]+)/(global|aggregated|(?:zones|regions)/[^/]+)/(\w+)(?:/([^/]+))?(?:/(\w+))?"
)


class ComputeApi:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._operations: dict[str, Callable[[], Json]] = {}

    def handle(self, method: str, path: str, query: Mapping[str, str], body: Json) -> Json:
        if not (match := _ROUTE.fullmatch(path)):
            raise Refusal(400, f"The sandbox does not have {method} {path}.")
        project, scope, collection, name, _verb = match.groups()
        self._cloud.advance()
        refuse_if_faulty(
            self._cloud.faults, scope.rpartition("/")[2], "Compute Engine API", "compute-disabled"
        )
        if collection == "operations" and name in self._operations:
            return self._operations[name]()
        if collection != "firewalls":
            raise Refusal(404, f"The resource '{path}' was not found")
        reply = self._firewalls(method, project, name, body)
        if method != "GET" and self._cloud.faults.strikes("lost-reply", ""):
            raise LostReply
        return reply

    def _firewalls(self, method: str, project: str, name: str | None, body: Json) -> Json:
        rules, path = self._cloud.firewalls, f"projects/{project}/global/firewalls/"
        if self._cloud.faults.strikes("firewall-forbidden", ""):
            raise Refusal(403, f"Required 'compute.firewalls.get' permission for '{path}{name}'")
        if method == "GET" and not name:
            return {"items": [rule for key, rule in rules.items() if key.startswith(path)]}
        path += name or body.get("name", "")
        if (path in rules) == (method == "POST"):
            raise (
                Refusal(409, f"The resource '{path}' already exists")
                if path in rules
                else Refusal(404, f"The resource '{path}' was not found")
            )
        if method == "GET":
            return rules[path]
        if method == "DELETE":
            del rules[path]
        else:
            rules[path] = {
                **rules.get(path, {}),
                **body,
                "network": f"{LINK}/projects/{body['network'].partition('projects/')[2]}",
                "selfLink": f"{LINK}/{path}",
            }
        looks = itertools.count()
        return self._operation(f"projects/{project}/global", path, lambda: {} if next(looks) else None)

    def _operation(self, scope: str, target: str, outcome: Callable[[], Json | None]) -> Json:
        name = f"operation-{secrets.token_hex(8)}"
        head = {
            "name": name,
            "selfLink": f"{LINK}/{scope}/operations/{name}",
            "targetLink": f"{LINK}/{target}",
        }
        self._operations[name] = lambda: {
            **head,
            "status": "RUNNING" if (end := outcome()) is None else "DONE",
            **(end or {}),
        }
        return {**head, "status": "RUNNING"}
