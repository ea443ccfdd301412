"""Google's errors as ours, whether they came in a reply, an operation or a failed request."""

import re
from collections.abc import Mapping
from typing import Any

from tpuctl.cloud import answers, hints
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
INVALID_ARGUMENT = 3
DEADLINE_EXCEEDED = 4
NOT_FOUND = 5
ALREADY_EXISTS = 6
PERMISSION_DENIED = 7
RESOURCE_EXHAUSTED = 8
FAILED_PRECONDITION = 9
ABORTED = 10
INTERNAL = 13
UNAVAILABLE = 14
UNAUTHENTICATED = 16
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
_QUOTA = (
    r"quota (limit|exceeded|')|exceeded quota|reached \w+ limit|IN_USE_ADDRESSES|QueuedResourcePerProject"
)
# Google's "internal error" has stood for a stock-out and for a quota, so no cause is named.
_ANOTHER_PLACE = "Try again, or with another --zone, tpu.capacity or tpu.type."


class NotFoundError(CloudError):
    pass


class AlreadyExistsError(CloudError):
    pass


class WrongStateError(CloudError):
    pass


def from_reply(status: int, body: object, project: str, creating: bool = True) -> TpuctlError:
    if not (isinstance(body, dict) and answers.is_googles_error(status, body)):
        if status >= 500 or status in (408, 429):  # Google's own front end sends these as a page
            return CloudUnavailableError(f"Google's address answered HTTP {status}, and not as the API does.")
        return answers.foreign(f"HTTP {status}")
    error = body["error"]
    if status == 429 and not creating:  # only a create can run out of TPUs, whatever the words are
        return RateLimitError(f"Google says: {error.get('message')}", "Try again in a minute.")
    # It is busy with another change.
    if re.search(
        "is not ready|fingerprint does not match|address resource .* is already being used",
        str(error.get("message")),
    ):
        return WrongStateError(f"Google says: {error['message']}")
    code = _BY_NAME.get(error.get("status", "")) or _BY_HTTP.get(status, UNAVAILABLE if status >= 500 else 0)
    return from_status({**error, "code": code}, project)


def from_status(status: Mapping[str, Any], project: str) -> TpuctlError:
    code = status.get("code", 0)
    text = str(status.get("message") or "no reason given")
    message = f"Google says: {text}"

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, text, re.IGNORECASE))

    # One code covers rate limits, quota and stock-outs, so the text decides.
    if says(r"per minute|rate limit|RATE_LIMIT"):
        return RateLimitError(message, "This limit passes by itself. Try again in a minute.")
    if says(r"no more capacity|insufficient (reserved )?capacity|stockout|enough resources"):
        return CapacityError(message, hints.for_capacity(text))
    if says(_QUOTA) or (code == RESOURCE_EXHAUSTED and says("quota")):
        return QuotaError(message, hints.for_quota(text, project))
    if code == RESOURCE_EXHAUSTED:
        return CapacityError(message, "Try another --zone, or later.")
    if code == UNAUTHENTICATED:
        return CredentialsError(message)  # the caller knows where the credentials came from
    if code == PERMISSION_DENIED or says(r"constraints/|does not have access to service account"):
        return _denial(message, project)
    if says(r"Delete\w* is not supported when state"):
        return DeleteRefusedError(message)
    if code == FAILED_PRECONDITION:
        return WrongStateError(message, hints.for_bad_request(text))
    if code == NOT_FOUND:
        return NotFoundError(message)
    if code == ALREADY_EXISTS:
        return AlreadyExistsError(message)
    if code == INVALID_ARGUMENT:
        return RecipeError(message, hints.for_bad_request(text))
    if code in (DEADLINE_EXCEEDED, ABORTED, INTERNAL, UNAVAILABLE):
        return CloudUnavailableError(message, "Try again.")
    return CloudError(message)


def of_compute_operation(operation: Mapping[str, Any], project: str) -> TpuctlError | None:
    """Return the error of a Compute Engine operation, if it has one."""
    if not (errors := operation.get("error", {}).get("errors")):
        return None
    text = " ".join(map(_in_words, errors))
    if re.search(r"RESOURCE_POOL_EXHAUSTED|STOCKOUT", text):
        return CapacityError(f"Google says: {text}", hints.for_capacity(text))
    if "WAIT_FOR_RESOURCES" in text:
        return CapacityError(f"Google says: {text}", _ANOTHER_PLACE)
    status = operation.get("httpErrorStatusCode", 400)
    return from_reply(status, {"error": {"code": status, "message": text}}, project)


def of_failed_request(status: Mapping[str, Any], project: str) -> TpuctlError:
    """Return the error in the `failedData` of a queued resource."""
    text = str(status.get("message") or "no reason given")
    if re.search(r"valid.?until|request (has )?expired", text, re.IGNORECASE):
        return QueueTimeoutError(f"Google says: {text}", "Raise limits.queue, or try another --zone.")
    if status.get("code") == DEADLINE_EXCEEDED:
        return QueueTimeoutError(f"Google says: {text}", _ANOTHER_PLACE)
    error = from_status(status, project)
    if type(error) is CloudUnavailableError:
        error.hint = _ANOTHER_PLACE
    return error


def _in_words(error: Mapping[str, Any]) -> str:
    """Return one error of an operation with its details, which can name a zone that has room."""
    details = [one.get("localizedMessage", {}).get("message") for one in error.get("errorDetails", [])]
    sentences = dict.fromkeys(filter(None, [error.get("message"), *details]))
    return " ".join([*sentences, f"({error.get('code')})"])


def _denial(message: str, project: str) -> AccessError:
    if "has not been used in project" in message:
        return ApiDisabledError(message, hints.enable_api(message, "tpu", project))
    if "Permission denied on 'locations/" in message:
        return ZoneBarredError(
            message, "The zone does not exist, or this project may not use it. Try another --zone."
        )
    return AccessError(message, hints.for_denial(message, project))
