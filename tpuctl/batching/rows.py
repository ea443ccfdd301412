"""One line of a batch's input: an OpenAI Batch request, or a plain request body."""

import json
from dataclasses import dataclass
from typing import Any

from tpuctl.client.answers import Json

MAX_LINE = 32_000_000  # characters. It holds an image of OpenAI's 20 MB as base64
_PLAIN_ROUTES = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}
_FIELD_OF_ROUTE = {route: field for field, route in _PLAIN_ROUTES.items()} | {"/v1/responses": "input"}
_ENCODE = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True, slots=True)
class Row:
    custom_id: str
    route: str
    body: Json

    @property
    def model(self) -> str | None:
        return self.body.get("model") or None

    def encoded(self, model: str | None = None) -> bytes:
        """Return the body as JSON, with `model` in place of its own if one is given."""
        return _ENCODE({**self.body, "model": model} if model else self.body).encode()


@dataclass(frozen=True)
class ModelChoice:
    """Which model a row is sent to."""

    forced: str | None = None  # for every row
    default: str | None = None  # for a row that names none

    def name_for(self, own: str | None) -> str | None:
        return self.forced or own or self.default


def parse(text: str, line: int) -> Row:
    """Read a line that is not blank. Raises ValueError, whose text says what is wrong with it."""
    try:
        document = json.loads(text.lstrip("\ufeff"))  # files that were joined have a mark each
    except json.JSONDecodeError as error:
        raise ValueError(_not_json(text, error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("it must be one JSON object, in { }")
    custom_id = document.pop("custom_id", None)
    route, body = _request(document) if "body" in document else (_plain_route(document), document)
    if body.get("stream"):
        raise ValueError("`stream` must be off, since the output has whole answers")
    if not isinstance(body.get("model"), str | None):
        raise ValueError("`model` must be a string")
    return Row(str(line) if custom_id is None else _as_id(custom_id), route, body)


def plainest_like(route: str, body: bytes) -> bytes:
    """Return the cheapest request for the route and the model of this one."""
    field = _FIELD_OF_ROUTE[route]
    text = [{"role": "user", "content": "Hello"}] if field == "messages" else "Hello"
    limit = {"/v1/embeddings": {}, "/v1/responses": {"max_output_tokens": 16}}.get(route, {"max_tokens": 1})
    return _ENCODE({"model": json.loads(body)["model"], field: text, **limit}).encode()


def _not_json(text: str, error: json.JSONDecodeError) -> str:
    if text.strip() in ("[", "{") or text.rstrip().endswith("},"):
        return "each request must be whole on a line of its own, with no [ ] around them and no comma after"
    return f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def _request(document: Json) -> tuple[str, Json]:
    body = document["body"]
    if not isinstance(body, dict):
        raise ValueError("`body` must be a JSON object")
    if str(document.get("method", "POST")).upper() != "POST":
        raise ValueError("`method` must be POST")
    if "url" not in document:
        return _plain_route(body), body
    route = "/v1/" + str(document["url"]).strip("/").removeprefix("v1/")  # Azure's files have no /v1
    if route not in _FIELD_OF_ROUTE:
        raise ValueError(f"`url` must be one of {', '.join(_FIELD_OF_ROUTE)}")
    field = _FIELD_OF_ROUTE[route]
    # vLLM also embeds a conversation, and completes from embeddings.
    is_vllms_own = "prompt_embeds" in body or (route == "/v1/embeddings" and "messages" in body)
    if body.get(field) is None and not is_vllms_own:
        raise ValueError(f"the body of a request to {route} needs `{field}`")
    return route, body


def _plain_route(body: Json) -> str:
    fields = [field for field in _PLAIN_ROUTES if body.get(field) is not None]
    if not fields:
        raise ValueError("it has none of `messages`, `prompt`, `input` and `body`")
    if len(fields) > 1:
        raise ValueError(f"it has both `{fields[0]}` and `{fields[1]}`; keep one, or give `url` and `body`")
    return _PLAIN_ROUTES[fields[0]]


def _as_id(value: Any) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError("`custom_id` must be a string that is not empty")
    return str(value)
