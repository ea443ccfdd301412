"""What a project offers, for the checks before a request. One try each: a check must be quick."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tpuctl.cloud import answers, calls, tpu_wire
from tpuctl.cloud.failures import NotFoundError
from tpuctl.cloud.provider import DataDisk, Grant
from tpuctl.cloud.rest import Rest
from tpuctl.errors import AccessError, CloudError
from tpuctl.recipe.accelerators import MACHINE_TYPES, hosts_of

_SECONDS = 5
_NO_SUCH_OBJECT = r'No such object|bucket does not exist|"code": ?404'
# By generation; `{}` takes "Preemptible".
_QUOTAS = {"v6e": "TPUV6E{}", "v5p": "TPUV5P{}", "v5litepod": "TPUV5s{}Litepod"}


class GoogleSurvey:
    def __init__(self, rest: Rest, api: str) -> None:
        self._rest = rest
        self._project = rest.project
        self._api = api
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
        pages = list(
            answers.pages(
                lambda token: self._get("tpu", path, {"pageSize": "500", "pageToken": token}), lambda: None
            )
        )
        if any(page.get("unreachable") for page in pages):
            raise CloudError(f"Google could not read {zone}.")
        return frozenset(
            entry.get("type", "") for page in pages for entry in page.get("acceleratorTypes", [])
        )

    def quota(self, tpu_type: str, capacity: str, zones: Sequence[str]) -> dict[str, list[int | None]]:
        if self._api == "compute":
            raise CloudError(
                "Compute Engine has quotas of its own. It refuses at no cost what is over them, "
                "but a flex-start request may just wait."
            )
        if not (stems := _quotas_of(tpu_type)):
            raise CloudError(f"The name of the quota for {tpu_type} is not known.")
        project = tpu_wire.parent(self._project, "global")
        service = f"v1/{project}/services/tpu.googleapis.com"
        names = [stem.format("" if capacity == "on-demand" else "Preemptible") for stem in stems]
        quotas = [f"{service}/quotaInfos/{name}PerProjectPerZoneForTPUAPI" for name in names]
        pools = [self._get("cloudquotas", quota) for quota in quotas]
        return {zone: [_limit(pool, zone) for pool in pools] for zone in zones}

    def bucket_regions(self, bucket: str) -> list[str]:
        found = self._get("storage", f"b/{bucket}")
        places = found.get("customPlacementConfig", {}).get("dataLocations") or [found.get("location", "?")]
        return [place.lower() for place in places]

    def has_objects(self, url: str) -> bool:
        bucket, _, name = url.removeprefix("gs://").partition("/")

        def first_name(prefix: str) -> str | None:
            def page(token: str | None) -> dict[str, Any]:
                query = {"prefix": prefix, "maxResults": "1", "pageToken": token}
                return self._get("storage", f"b/{bucket}/o", query)

            items = (item for one in answers.pages(page, lambda: None) for item in one.get("items", []))
            return next((item["name"] for item in items), None)

        return bool(first_name(name and f"{name}/")) or first_name(name) == name

    def has_nat(self, network: str, region: str) -> bool:
        routers = self._get("compute", f"{self._region_path(network, region)}/routers").get("items", [])
        name = network.rpartition("/")[2]
        return any(one.get("nats") and one["network"].endswith(f"/{name}") for one in routers)

    def has_private_access(self, subnetwork: str, region: str) -> bool:
        name = subnetwork.rpartition("/")[2]
        path = f"{self._region_path(subnetwork, region)}/subnetworks/{name}"
        return bool(self._get("compute", path).get("privateIpGoogleAccess"))

    def _region_path(self, named: str, region: str) -> str:
        """Return the region's path in the project that a network's path names, or else in the TPU's."""
        host = re.search(r"projects/([^/]+)", named)
        return f"projects/{host[1] if host else self._project}/regions/{region}"

    def disk(self, zone: str, name: str) -> DataDisk | None:
        try:
            disk = self._get("compute", f"projects/{self._project}/zones/{zone}/disks/{name}")
        except NotFoundError:
            return None
        users = [user.rpartition("/")[2] for user in disk.get("users", [])]
        return DataDisk(disk.get("type", "").rpartition("/")[2], users)

    def granted(self, permissions: Sequence[str]) -> set[str]:
        reply = self._ask_project("testIamPermissions", {"permissions": list(permissions)})
        return set(reply.get("permissions", []))

    def default_account(self) -> str:
        with contextlib.suppress(AccessError):  # an account for the TPU API alone may not read Compute Engine
            if email := self._get("compute", f"projects/{self._project}").get("defaultServiceAccount"):
                return str(email)
        number = self._get("cloudresourcemanager", f"v1/projects/{self._project}")["projectNumber"]
        return f"{number}-compute@developer.gserviceaccount.com"

    def grants_to(self, account: str) -> list[Grant]:
        # Only version 3 shows conditions.
        policy = self._ask_project("getIamPolicy", {"options": {"requestedPolicyVersion": 3}})
        return [
            Grant(binding["role"], "condition" in binding)
            for binding in policy.get("bindings", [])
            if f"serviceaccount:{account}".lower() in map(str.lower, binding.get("members", []))
        ]

    def permissions_of(self, role: str) -> set[str]:
        found = self._get("iam", f"v1/{role}")
        is_off = found.get("deleted") or found.get("stage") == "DISABLED"
        return set() if is_off else set(found.get("includedPermissions", []))

    def enforces(self, constraint: str) -> bool:
        policy = self._ask_project("getEffectiveOrgPolicy", {"constraint": f"constraints/{constraint}"})
        return bool(policy.get("booleanPolicy", {}).get("enforced"))

    def read_object(self, url: str) -> bytes | None:
        bucket, _, name = url.removeprefix("gs://").partition("/")
        address = self._rest.url("storage", f"b/{bucket}/o/{quote(name, safe='')}")

        def call() -> bytes | None:
            reply = self._rest.session.get(address, params={"alt": "media"}, timeout=60)
            if reply.status_code == 404 and re.search(_NO_SUCH_OBJECT, reply.text):
                return None
            reply.raise_for_status()
            return bytes(reply.content)

        return calls.once(call, self._rest.login, self._project)

    def _ask_project(self, verb: str, question: dict[str, Any]) -> dict[str, Any]:
        path = f"v1/projects/{self._project}:{verb}"
        return self._rest.once("cloudresourcemanager", "POST", path, _SECONDS, json=question)

    def _get(self, api: str, path: str, query: Mapping[str, str | None] | None = None) -> dict[str, Any]:
        return self._rest.once(api, "GET", path, _SECONDS, params=query)


def _quotas_of(tpu_type: str) -> list[str]:
    """Return the names of the quotas that a type may draw on."""
    generation = tpu_type.partition("-")[0]
    if not (name := _QUOTAS.get(generation)):
        return []
    # A v5e of one host has been refused by the serving quota, and Google does not say that it always is.
    return [f"{name}Serving", name] if generation == "v5litepod" and hosts_of(tpu_type) == 1 else [name]


def _limit(pool: dict[str, Any], zone: str) -> int | None:
    """Return a quota's limit in a zone, or None if it is left out, which may mean zero or unset.

    The entries go from the most specific to the least.
    """
    for entry in pool.get("dimensionsInfos", []):
        if entry.get("dimensions", {}).get("zone") == zone or zone in entry.get("applicableLocations", []):
            value = entry.get("details", {}).get("value")
            return None if value is None else int(value)
    return None
