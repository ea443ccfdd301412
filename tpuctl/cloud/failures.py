"""Google's errors as ours, whether they came in a reply, an operation or a failed request."""

import re
from collections.abc import Mapping
from typing import Any

from tpuctl.cloud.provider import ApiDisabledError, DeleteRefusedError, ZoneBarredError
from tpuctl.errors import (
    AccessError,
    CapacityError,
    CloudError,
    CloudUnavailableError,
    CredentialsError,
    QueueTimeoutError,
    QuotaError,
    RateLimitError,
    RecipeError,
    TpuctlError,
)

# google.rpc.Code
INVALID_ARGUMENT, DEADLINE_EXCEEDED, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED = 3, 4, 5, 6, 7
RESOURCE_EXHAUSTED, FAILED_PRECONDITION, ABORTED, INTERNAL, UNAVAILABLE, UNAUTHENTICATED = (
    8,
    9,
    10,
    13,
    14,
    16,
)
_BY_NAME = {"FAILED_PRECONDITION": FAILED_PRECONDITION, "ABORTED": ABORTED}
_BY_HTTP = {
    400: INVALID_ARGUMENT,
    401: UNAUTHENTICATED,
    403: PERMISSION_DENIED,
    404: NOT_FOUND,
    408: UNAVAILABLE,
    409: ALREADY_EXISTS,
    429: RESOURCE_EXHAUSTED,
}
_POLICIES = {
    "vmExternalIpAccess": "Set tpu.public_ip: false, with Cloud NAT, and choose an ssh.via.",
    "resourceLocations": "Choose a zone that it allows.",
    "restrictSharedVpcSubnetworks": "Set a tpu.subnetwork that it allows.",
    "trustedImageProjects": "Set tpu.runtime_version to an image that it trusts.",
}


class NotFoundError(CloudError):
    pass


class AlreadyExistsError(CloudError):
    pass


class WrongStateError(CloudError):
    pass


def from_reply(status: int, body: object, project: str, creating: bool = True) -> TpuctlError:
    error = body.get("error") if isinstance(body, dict) else None
    if not isinstance(error, dict):
        # A proxy's 404 says nothing about a TPU.
        passing = status >= 500 or status in (408, 429)
        kind = CloudUnavailableError if passing else CloudError
        return kind(f"The TPU API's address answered HTTP {status}, and not as the API does.")
    if status == 429 and not creating:  # only a create can run out of TPUs, whatever the words are
        return RateLimitError(f"Google says: {error.get('message')}", "Try again in a minute.")
    if re.search(
        "is not ready|fingerprint does not match", str(error.get("message"))
    ):  # busy with another change
        return WrongStateError(f"Google says: {error['message']}")
    code = _BY_NAME.get(error.get("status", "")) or _BY_HTTP.get(status, UNAVAILABLE if status >= 500 else 0)
    return from_status({**error, "code": code}, project)


def from_status(status: Mapping[str, Any], project: str) -> TpuctlError:
    code, text = status.get("code", 0), str(status.get("message") or "no reason given")
    message = f"Google says: {text}"

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, text, re.IGNORECASE))

    # One code covers rate limits, quota and stock-outs, so the text decides.
    if says(r"per minute|rate limit|RATE_LIMIT"):
        return RateLimitError(message, "This limit passes by itself. Try again in a minute.")
    if says(r"no more capacity|insufficient (reserved )?capacity|stockout|enough resources"):
        return CapacityError(message, "The zone has no free TPU of this type. Try another --zone, or later.")
    if says(r"quota (limit|exceeded|')|exceeded quota|IN_USE_ADDRESSES|QueuedResourcePerProject") or (
        code == RESOURCE_EXHAUSTED and says("quota")
    ):
        return QuotaError(
            message,
            "Failed and suspended requests hold quota too. Delete them, or ask for more at "
            f"https://console.cloud.google.com/iam-admin/quotas?project={project}",
        )
    if code == RESOURCE_EXHAUSTED:
        return CapacityError(message, "Try another --zone, or later.")
    if code == UNAUTHENTICATED:
        return CredentialsError(message, "Run `gcloud auth login`.")
    if code == PERMISSION_DENIED or says(r"constraints/"):
        return _denial(message, project)
    if says(r"Delete\w* is not supported when state"):
        return DeleteRefusedError(message)
    if code == FAILED_PRECONDITION:
        return WrongStateError(message)
    if code == NOT_FOUND:
        return NotFoundError(message)
    if code == ALREADY_EXISTS:
        return AlreadyExistsError(message)
    if code == INVALID_ARGUMENT and says(r"field \W*(sub)?network|no subnet"):
        return RecipeError(message, "Set tpu.network, and a tpu.subnetwork that is in the TPU's region.")
    if code == INVALID_ARGUMENT:
        return RecipeError(message, "Check the recipe's `tpu` section and the zone.")
    if code in (DEADLINE_EXCEEDED, ABORTED, INTERNAL, UNAVAILABLE):
        return CloudUnavailableError(message, "The fault is on Google's side. Try again.")
    return CloudError(message)


def of_compute_operation(operation: Mapping[str, Any], project: str) -> TpuctlError | None:
    if not (errors := operation.get("error", {}).get("errors")):
        return None
    text = " ".join(f"{error.get('message', '')} ({error.get('code')})" for error in errors)
    if re.search(r"RESOURCE_POOL_EXHAUSTED|WAIT_FOR_RESOURCES|STOCKOUT", text):
        return CapacityError(
            f"Google says: {text}", "The zone has no free TPU of this type. Try another --zone, or later."
        )
    return from_reply(operation.get("httpErrorStatusCode", 400), {"error": {"message": text}}, project)


def of_failed_request(status: Mapping[str, Any], project: str) -> TpuctlError:
    text = str(status.get("message", ""))
    if status.get("code") == DEADLINE_EXCEEDED or re.search(r"valid.?until|expired", text, re.IGNORECASE):
        return QueueTimeoutError(f"Google says: {text}", "Raise limits.queue, or try another --zone.")
    return from_status(status, project)


def _denial(message: str, project: str) -> AccessError:
    if "has not been used in project" in message or "it is disabled" in message:
        return ApiDisabledError(
            message, f"Run `gcloud services enable tpu.googleapis.com --project {project}`."
        )
    if "Permission denied on 'locations/" in message:
        return ZoneBarredError(
            message, "The zone does not exist, or your organisation bars it. Try another --zone."
        )
    if "constraints/" in message:
        way = next((hint for name, hint in _POLICIES.items() if name in message), "Ask its administrator.")
        return AccessError(message, f"A policy of your organisation forbids this. {way}")
    if "submit requests" in message:
        hint = "This project may not queue for this TPU type in this zone. Ask Google Cloud support."
        return AccessError(message, hint)
    if "oslogin" in message.lower().replace(" ", ""):
        return AccessError(message, "The account needs roles/compute.osAdminLogin.")
    if needed := re.search(r"'((compute|secretmanager)\.[\w.]+)'", message):
        return AccessError(
            message, f"The account needs {needed[1]}. `tpuctl doctor` names the roles that have it."
        )
    hint = f"The account needs roles/tpu.admin and roles/iam.serviceAccountUser in project {project}."
    return AccessError(message, hint)
