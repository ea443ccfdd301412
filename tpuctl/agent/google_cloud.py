"""What the VM can ask of Google by itself: its metadata, and its own API as its service account."""

import json
import os
from typing import Any

from . import web

_TIMEOUT = 20


class Unreadable(Exception):
    """No answer, or none that can be believed."""


class NoAccount(Unreadable):
    """The VM has no service account."""


def attributes() -> dict[str, str]:
    status, values = _metadata("instance/attributes/?recursive=true")
    if status != 200:
        raise Unreadable(f"the metadata server answered {status}")
    return dict(values)


def token() -> str:
    status, grant = _metadata("instance/service-accounts/default/token")
    if status != 200:
        raise (NoAccount if status == 404 else Unreadable)(f"the metadata server gave no token ({status})")
    return str(grant["access_token"])


def authorization() -> dict[str, str]:
    return {"Authorization": f"Bearer {token()}"}


def needs_proxy(url: str) -> bool:
    """Whether a Google address goes through the VM's proxy. Plain HTTP is the metadata server: it cannot."""
    return not url.startswith("http:")


def api(method: str, name: str) -> tuple[int, Any]:
    """Return the status and the JSON of a call about a resource of the TPU API or of Compute Engine."""
    if _is_compute_engines(name):
        root = os.environ.get(
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", "https://compute.googleapis.com/compute/v1"
        )
    else:
        root = (
            os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "https://tpu.googleapis.com").rstrip("/")
            + "/v2"
        )
    return _call(method, f"{root.rstrip('/')}/{name}", authorization())


def delete(resource: str) -> tuple[int, Any]:
    return api("DELETE", resource if _is_compute_engines(resource) else f"{resource}?force=true")


def live_metadata(resource: str) -> tuple[int, dict[str, str]]:
    """Return the API's status and the metadata that it reports. The VM's own copy may lag."""
    status, found = api("GET", resource.replace("/queuedResources/", "/nodes/"))
    metadata = found.get("metadata", {})
    if _is_compute_engines(resource):
        metadata = {item["key"]: item.get("value", "") for item in metadata.get("items", [])}
    return status, metadata


def _is_compute_engines(name: str) -> bool:
    return "/locations/" not in name


def account() -> str | None:
    status, details = _metadata("instance/service-accounts/default/?recursive=true")
    return details.get("email") if status == 200 else None


def _metadata(path: str) -> tuple[int, Any]:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    return _call("GET", f"http://{host}/computeMetadata/v1/{path}", {"Metadata-Flavor": "Google"})


def _call(method: str, url: str, headers: dict[str, str]) -> tuple[int, Any]:
    try:
        with web.request(url, headers, _TIMEOUT, method=method, use_proxy=needs_proxy(url)) as reply:
            return reply.status, json.load(reply)
    except web.Refusal as refusal:
        try:
            return refusal.status, json.loads(refusal.body)
        except ValueError:
            return refusal.status, {}
    except (web.Failure, ValueError) as error:
        raise Unreadable(str(error)) from None
