"""Compute Engine's resources that take no labels when they are created, so their description has them."""

import uuid
from collections.abc import Mapping

from tpuctl.cloud import answers, calls, operations
from tpuctl.cloud.failures import NotFoundError, WrongStateError
from tpuctl.cloud.provider import DeleteRefusedError, Sending, UncertainCreateError
from tpuctl.cloud.rest import Json, Rest
from tpuctl.errors import CloudUnavailableError

OURS = {"filter": "name eq tpuctl-.*"}
_GLANCE_SECONDS = 5


def description_of(labels: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def labels_in(found: Json) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in found.get("description", "").split())


def get(rest: Rest, collection: str, name: str, quickly: bool = False) -> Json | None:
    """Return the resource, or None if Google says that there is none. With `quickly`, make one short try."""
    path = f"{collection}/{name}"
    try:
        return (
            rest.once("compute", "GET", path, _GLANCE_SECONDS)
            if quickly
            else rest.call("compute", "GET", path)
        )
    except NotFoundError as error:
        if not answers.mentions(error.message, name):
            raise answers.foreign("HTTP 404") from error
        return None


def create(rest: Rest, collection: str, body: Json, before_sending: Sending) -> None:
    query = {"requestId": str(uuid.uuid4())}
    operation = calls.creating(
        lambda: rest.once("compute", "POST", collection, params=query, json=body),
        lambda: bool(get(rest, collection, body["name"])),
        before_sending,
        rest.clock,
    )
    try:
        if operation:
            operations.await_done(rest, operation)
    except CloudUnavailableError as error:
        raise UncertainCreateError(error.message, error.hint) from error


def delete(rest: Rest, collection: str, name: str) -> None:
    try:
        operations.await_done(rest, rest.call("compute", "DELETE", f"{collection}/{name}"))
    except NotFoundError:
        pass
    except WrongStateError as refusal:
        raise DeleteRefusedError(refusal.message) from refusal
