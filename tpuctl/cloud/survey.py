"""What a project offers, for the checks before a request. One try each: a check must be quick."""

import functools
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import requests

from tpuctl.cloud import calls, gcloud_config, tpu_wire
from tpuctl.cloud.failures import NotFoundError
from tpuctl.cloud.provider import ApiDisabledError
from tpuctl.errors import AccessError, CloudError

_SECONDS = 5
_GOOGLE = {
    "cloudquotas": "https://cloudquotas.googleapis.com",
    "storage": "https://storage.googleapis.com/storage/v1",
}
# By generation; `{}` takes "Preemptible". Which of its two pools a small v5e draws on is not documented.
_QUOTAS = {
    "v6e": ["TPUV6E{}"],
    "v5p": ["TPUV5P{}"],
    "v5litepod": ["TPUV5s{}LitepodServing", "TPUV5s{}Litepod"],
}


class GoogleSurvey:
    def __init__(self, project: str, tpu_endpoint: str, session: requests.Session, serves_all: bool) -> None:
        """`serves_all`: the TPU endpoint answers for the other APIs too."""
        self._project = project
        self._tpu_endpoint = tpu_endpoint
        self._session = session
        self._serves_all = serves_all
        self._types = functools.cache(self._read_types)

    def types_in(self, zone: str) -> frozenset[str]:
        return self._types(zone)

    def _read_types(self, zone: str) -> frozenset[str]:
        url = f"{self._tpu_endpoint}/v2/{tpu_wire.parent(self._project, zone)}/acceleratorTypes"
        types: set[str] = set()
        query: dict[str, str] = {"pageSize": "500"}
        while True:
            page = self._get(url, query)
            if page.get("unreachable"):
                raise CloudError(f"Google could not read {zone}.")
            types |= {entry.get("type", "") for entry in page.get("acceleratorTypes", [])}
            if not page.get("nextPageToken"):
                return frozenset(types)
            query["pageToken"] = page["nextPageToken"]

    def quota(self, tpu_type: str, capacity: str, zones: Sequence[str]) -> dict[str, int | None]:
        if not (stems := _QUOTAS.get(tpu_type.partition("-")[0])):
            raise CloudError(f"The name of the quota for {tpu_type} is not known.")
        project = tpu_wire.parent(self._project, "global")
        service = f"{self._endpoint('cloudquotas')}/v1/{project}/services/tpu.googleapis.com"
        names = [stem.format("" if capacity == "on-demand" else "Preemptible") for stem in stems]
        try:
            pools = [self._get(f"{service}/quotaInfos/{name}PerProjectPerZoneForTPUAPI") for name in names]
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
            found = self._get(f"{self._endpoint('storage')}/b/{bucket}")
        except (AccessError, NotFoundError):
            raise CloudError("It does not exist, or this account may not see where it is.") from None
        places = found.get("customPlacementConfig", {}).get("dataLocations") or [found.get("location", "?")]
        return [place.lower() for place in places]

    def read_object(self, url: str) -> bytes | None:
        bucket, _, name = url.removeprefix("gs://").partition("/")
        address = f"{self._endpoint('storage')}/b/{bucket}/o/{quote(name, safe='')}"

        def call() -> bytes | None:
            # Not through the session's hook, which takes every reply for JSON.
            reply = self._session.get(
                address, params={"alt": "media"}, timeout=60, hooks={"response": lambda *_, **__: None}
            )
            if reply.status_code == 404:
                return None
            reply.raise_for_status()
            return reply.content

        try:
            return calls.once(call, self._project)
        except AccessError:
            raise AccessError(
                f"This account may not read {url}.", "It needs roles/storage.objectViewer."
            ) from None

    def _endpoint(self, api: str) -> str:
        if self._serves_all:
            return self._tpu_endpoint
        if override := gcloud_config.setting("api_endpoint_overrides", api):
            return override.rstrip("/")
        if self._tpu_endpoint != gcloud_config.GOOGLE_TPU_ENDPOINT:  # its credentials may not be Google's
            raise CloudError(f"The TPU API has another endpoint, and the {api} API has none set.")
        return _GOOGLE[api]

    def _get(self, url: str, query: dict[str, str] | None = None) -> dict[str, Any]:
        def call() -> dict[str, Any]:
            reply = self._session.get(url, params=query, timeout=_SECONDS)
            reply.raise_for_status()
            return dict(reply.json())

        return calls.once(call, self._project)


def _limit(pool: dict[str, Any], zone: str) -> int | None:
    """Entries go from the most specific to the least. A value that is left out may be zero, or unset."""
    for entry in pool.get("dimensionsInfos", []):
        if entry.get("dimensions", {}).get("zone") == zone or zone in entry.get("applicableLocations", []):
            value = entry.get("details", {}).get("value")
            return None if value is None else int(value)
    return None
