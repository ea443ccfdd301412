"""Firewall rules, in Compute Engine."""

from tpuctl.cloud import operations, unlabelled
from tpuctl.cloud.provider import Rule, Sending
from tpuctl.cloud.rest import Json, Rest

_SSH_PORT = "22"


class GoogleFirewall:
    def __init__(self, rest: Rest) -> None:
        self._rest = rest

    def get(self, project: str, name: str, quickly: bool = False) -> Rule | None:
        found = unlabelled.get(self._rest, collection(project), name, quickly)
        return None if found is None else _read(project, found)

    def put(self, rule: Rule, before_sending: Sending) -> None:
        rest = self._rest
        path = collection(rule.project)
        body = create_body(rule)
        if (found := self.get(rule.project, rule.name)) == rule:
            return
        if found:
            operations.await_done(rest, rest.call("compute", "PATCH", f"{path}/{rule.name}", json=body))
        else:
            unlabelled.create(rest, path, body, before_sending)

    def delete(self, project: str, name: str) -> None:
        unlabelled.delete(self._rest, collection(project), name)

    def list_all(self, project: str) -> list[Rule]:
        pages = self._rest.pages("compute", collection(project), unlabelled.OURS)
        return [_read(project, item) for page in pages for item in page.get("items", [])]


def collection(project: str) -> str:
    return f"projects/{project}/global/firewalls"


def create_body(rule: Rule) -> Json:
    sources = {"sourceTags": [rule.source_tag]} if rule.source_tag else {"sourceRanges": list(rule.ranges)}
    return {
        "name": rule.name,
        "description": unlabelled.description_of(rule.labels),
        "network": f"projects/{rule.project}/global/networks/{rule.network}",
        "direction": "INGRESS",
        **sources,
        "targetTags": [rule.tag],
        "allowed": [
            {"IPProtocol": "tcp", "ports": [str(rule.port), *([_SSH_PORT] if rule.source_tag else [])]}
        ],
    }


def _read(project: str, found: Json) -> Rule:
    ports = [port for entry in found.get("allowed", []) for port in entry.get("ports", [])]
    source_tag = " ".join(found.get("sourceTags", [])) or None
    if source_tag:
        ports = [port for port in ports if port != _SSH_PORT] if _SSH_PORT in ports else []
    return Rule(
        project=project,
        name=found["name"],
        network=found.get("network", "").rpartition("/")[2],
        ranges=found.get("sourceRanges", []),
        port=int(ports[0]) if len(ports) == 1 and ports[0].isdecimal() else 0,
        tag=" ".join(found.get("targetTags", [])),
        labels=unlabelled.labels_in(found),
        source_tag=source_tag,
    )
