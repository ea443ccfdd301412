"""What a project offers, for the checks before a request. One try each: a check must be quick."""

import functools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from tpuctl.cloud import calls, tpu_wire
from tpuctl.cloud.failures import NotFoundError
from tpuctl.cloud.provider import ApiDisabledError
from tpuctl.cloud.rest import Rest
from tpuctl.errors import AccessError, CloudError
from tpuctl.recipe.accelerators import MACHINE_TYPES

_SECONDS = 5
# By generation; `{}` takes "Preemptible". Which of its two pools a small v5e draws on is not documented.
_QUOTAS = {
    "v6e": ["TPUV6E{}"],
    "v5p": ["TPUV5P{}"],
    "v5litepod": ["TPUV5s{}LitepodServing", "TPUV5s{}Litepod"],
}


class GoogleSurvey:
    def __init__(self, rest: Rest, api: str) -> None:
        self._rest, self._project, self._api = rest, rest.project, api
        self._types = functools.cache(self._read_types)

    def types_in(self, zone: str) -> frozenset[str]:
        return self._types(zone)

    def _read_types(self, zone: str) -> frozenset[str]:
        if self._api == "compute":
            query = {"filter": "name eq (ct|tpu).*"}
            listed = self._get("compute", f"projects/{self._project}/zones/{zone}/machineTypes", query)
            names = {entry["name"] for entry in listed.get("items", [])}
            return frozenset(name for name, machine in MACHINE_TYPES.items() if machine in names)
        path = f"v2/{tpu_wire.parent(self._project, zone)}/acceleratorTypes"
        types: set[str] = set()
        query = {"pageSize": "500"}
        while True:
            page = self._get("tpu", path, query)
            if page.get("unreachable"):
                raise CloudError(f"Google could not read {zone}.")
            types |= {entry.get("type", "") for entry in page.get("acceleratorTypes", [])}
            if not page.get("nextPageToken"):
                return frozenset(types)
            query["pageToken"] = page["nextPageToken"]

    def quota(self, tpu_type: str, capacity: str, zones: Sequence[str]) -> dict[str, int | None]:
        if self._api == "compute":
            raise CloudError(
                "Compute Engine has quotas of its own, and refuses at no cost what is over them."
            )
        if not (stems := _QUOTAS.get(tpu_type.partition("-")[0])):
            raise CloudError(f"The name of the quota for {tpu_type} is not known.")
        project = tpu_wire.parent(self._project, "global")
        service = f"v1/{project}/services/tpu.googleapis.com"
        names = [stem.format("" if capacity == "on-demand" else "Preemptible") for stem in stems]
        try:
            pools = [
                self._get("cloudquotas", f"{service}/quotaInfos/{name}PerProjectPerZoneForTPUAPI")
                for name in names
            ]
        except ApiDisabledError:
            enable = f"gcloud services enable cloudquotas.googleapis.com --project {self._project}"
            raise CloudError("The Cloud Quotas API is off.", f"To have it checked: {enable}") from None
        except AccessError:
            raise CloudError(
                "This account may not read quotas.", "That takes roles/cloudquotas.viewer."
            ) from None
        stated = {zone: [n for pool in pools if (n := _limit(pool, zone)) is not None] for zone in zones}
        return {zone: -1 if -1 in limits else max(limits, default=None) for zone, limits in stated.items()}

    def bucket_regions(self, bucket: str) -> list[str]:
        try:
            found = self._get("storage", f"b/{bucket}")
        except (AccessError, NotFoundError):
            raise CloudError("It does not exist, or this account may not see where it is.") from None
        places = found.get("customPlacementConfig", {}).get("dataLocations") or [found.get("location", "?")]
        return [place.lower() for place in places]

    def folder_bytes(self, url: str) -> int:
        bucket, _, folder = url.removeprefix("gs://").partition("/")
        listed = self._get("storage", f"b/{bucket}/o", {"prefix": folder and f"{folder}/", "delimiter": "/"})
        sizes = {item["name"]: int(item["size"]) for item in listed.get("items", [])}
        return sum(
            size
            for name, size in sizes.items()
            if name.endswith(".safetensors") and "consolidated" not in name
        ) or sum(sizes.values())

    def has_nat(self, network: str, region: str) -> bool:
        host = re.search(r"projects/([^/]+)", network)
        routers = self._get(
            "compute", f"projects/{host[1] if host else self._project}/regions/{region}/routers"
        )
        name = network.rpartition("/")[2]
        return any(
            one.get("nats") and one["network"].endswith(f"/{name}") for one in routers.get("items", [])
        )

    def disk_users(self, zone: str, name: str) -> list[str] | None:
        try:
            disk = self._get("compute", f"projects/{self._project}/zones/{zone}/disks/{name}")
        except NotFoundError:
            return None
        return [user.rpartition("/")[2] for user in disk.get("users", [])]

    def granted(self, permissions: Sequence[str]) -> set[str]:
        path, asked = f"v1/projects/{self._project}:testIamPermissions", {"permissions": list(permissions)}
        return set(
            self._rest.once("cloudresourcemanager", "POST", path, _SECONDS, json=asked).get("permissions", [])
        )

    def read_object(self, url: str) -> bytes | None:
        bucket, _, name = url.removeprefix("gs://").partition("/")
        address = self._rest.url("storage", f"b/{bucket}/o/{quote(name, safe='')}")

        def call() -> bytes | None:
            reply = self._rest.session.get(address, params={"alt": "media"}, timeout=60)
            if reply.status_code == 404:
                return None
            reply.raise_for_status()
            return bytes(reply.content)

        try:
            return calls.once(call, self._project)
        except AccessError:
            raise AccessError(
                f"This account may not read {url}.", "It needs roles/storage.objectViewer."
            ) from None

    def _get(self, api: str, path: str, query: dict[str, str] | None = None) -> dict[str, Any]:
        return self._rest.once(api, "GET", path, _SECONDS, params=query)


def _limit(pool: dict[str, Any], zone: str) -> int | None:
    """Entries go from the most specific to the least. A value that is left out may be zero, or unset."""
    for entry in pool.get("dimensionsInfos", []):
        if entry.get("dimensions", {}).get("zone") == zone or zone in entry.get("applicableLocations", []):
            value = entry.get("details", {}).get("value")
            return None if value is None else int(value)
    return None
