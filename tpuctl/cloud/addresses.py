"""Reserved IP addresses, in Compute Engine."""

from collections.abc import Mapping

from tpuctl.cloud import compute_wire, unlabelled
from tpuctl.cloud.provider import Address, Ref, Sending
from tpuctl.cloud.rest import Json, Rest
from tpuctl.recipe.accelerators import region_of


class GoogleAddresses:
    def __init__(self, rest: Rest) -> None:
        self._rest = rest
        self._project = rest.project

    def get(self, region: str, name: str) -> Address | None:
        found = unlabelled.get(self._rest, collection(self._project, region), name)
        return None if found is None else _read(found)

    def reserve(self, instance: Ref, name: str, labels: Mapping[str, str], before_sending: Sending) -> None:
        found = self._rest.call("compute", "GET", compute_wire.instance_path(self._project, instance))
        body = create_body(name, labels, found["networkInterfaces"][0])
        unlabelled.create(
            self._rest, collection(self._project, region_of(instance.zone)), body, before_sending
        )

    def delete(self, region: str, name: str) -> None:
        unlabelled.delete(self._rest, collection(self._project, region), name)

    def list_all(self) -> list[Address]:
        pages = self._rest.pages("compute", f"projects/{self._project}/aggregated/addresses", unlabelled.OURS)
        regions = [region for page in pages for region in page.get("items", {}).values()]
        return [_read(found) for region in regions for found in region.get("addresses", [])]


def collection(project: str, region: str) -> str:
    return f"projects/{project}/regions/{region}/addresses"


def create_body(name: str, labels: Mapping[str, str], interface: Json) -> Json:
    """Return the request that turns the address of an instance's interface into a reserved one."""
    body = {"name": name, "description": unlabelled.description_of(labels)}
    for public in interface.get("accessConfigs", []):
        return {**body, "address": public["natIP"], "networkTier": public.get("networkTier", "PREMIUM")}
    inside = {"address": interface["networkIP"], "subnetwork": interface["subnetwork"]}
    return {**body, **inside, "addressType": "INTERNAL"}


def _read(found: Json) -> Address:
    region = found["region"].rpartition("/")[2]
    return Address(region, found["name"], found.get("address", ""), unlabelled.labels_in(found))
