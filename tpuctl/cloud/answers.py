"""Telling Google's answers from those of whatever is in between, such as a proxy or a captive portal."""

import re
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tpuctl.clock import Clock
from tpuctl.cloud.provider import ForeignAnswerError

if TYPE_CHECKING:  # `validate` needs this module, and should not wait for that one
    import requests

Json = dict[str, Any]

_RESOURCE_PATH = re.compile(
    r"/projects/[^/]+/(?:(?:locations|zones|regions)/[^/]+|global|aggregated)"
    r"/(queuedResources|nodes|instances|firewalls|addresses|operations)(?:/([^/:]+))?(?:/setMetadata)?$"
)
_PAGE_KEYS = {"items", "kind", "nextPageToken", "unreachable", "unreachables"}
_MOST_PAGES = 2000


def foreign(what: str) -> ForeignAnswerError:
    return ForeignAnswerError(
        f"Google's address answered {what}, and not as the API does.",
        "A proxy or a captive portal may be in the way.",
    )


def is_googles_error(status: int, body: object) -> bool:
    """Whether an error reply has Google's form, which repeats the status as a number or a name."""
    error = body.get("error") if isinstance(body, dict) else None
    if not isinstance(error, dict):
        return False
    return error.get("code") == status or bool(re.fullmatch("[A-Z_]{6,}", str(error.get("status"))))


def mentions(message: str, resource_id: str) -> bool:
    """Whether an error is about this resource. Google's 404 names what it did not find, and not a URL."""
    if re.search(r"/v\d\w*/projects/", message):
        return False
    return bool(re.search(rf"(?<![-\w]){re.escape(resource_id)}(?![-\w/])", message))


def vet(session: "requests.Session", clock: Clock) -> None:
    """Make a session refuse foreign answers about resources, and set the clock by Google's."""

    def on_response(response: "requests.Response", **_: object) -> None:
        if not (asked := _RESOURCE_PATH.search(urlsplit(response.url).path)):
            return
        try:
            body = response.json()
        except ValueError:
            body = None
        if response.status_code >= 400:
            is_googles = is_googles_error(response.status_code, body)
        elif response.status_code == 200 and _fits(body, str(response.request.method), asked[1], asked[2]):
            is_googles = bool(body)
        else:
            raise foreign(f"HTTP {response.status_code}")
        if is_googles:
            _set_clock(clock, response)

    session.hooks["response"].append(on_response)


def pages(fetch: Callable[[str | None], Json], require_google: Callable[[], None]) -> Iterator[Json]:
    """Yield each page of a listing. `fetch` gets the page's token.

    An empty page is `{}`, which anything might send, so it counts only once `require_google` has returned.
    """
    tokens: list[str | None] = [None]
    while len(tokens) <= _MOST_PAGES:
        if not (page := fetch(tokens[-1])):
            require_google()
        yield page
        if not (token := page.get("nextPageToken")):
            return
        if token in tokens:
            break
        tokens.append(token)
    raise foreign("with a listing that never ends")


def _fits(body: object, method: str, collection: str, name: str | None) -> bool:
    """Whether the body is what this call returns: an operation, that very resource, or a page."""
    if not isinstance(body, dict):
        return False
    if method != "GET":
        return "operation" in f"{body.get('name')} {body.get('kind')} {body.get('selfLink')}"
    if name:
        return str(body.get("name")).rpartition("/")[2] == name
    listed = body.get(collection, [])
    is_well_formed = isinstance(listed, list) and all(
        isinstance(one, dict) and "name" in one for one in listed
    )
    return is_well_formed and (not body or bool(body.keys() & {collection, *_PAGE_KEYS}))


def _set_clock(clock: Clock, response: "requests.Response") -> None:
    try:
        stated = parsedate_to_datetime(response.headers["Date"])
    except (KeyError, ValueError):
        return
    if stated.tzinfo:
        clock.set_by(stated)
