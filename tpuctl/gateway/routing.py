"""Passing a request to the server of the model that it names."""

import asyncio
import contextlib
import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from .replies import Refusal, reset, unknown_model

Json = dict[str, Any]
SetDeadline = Callable[[float], None]  # how long the client may take over what it has to do next
_HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "transfer-encoding",
        "te",
        "trailer",
        "upgrade",
        "expect",
        "host",
        "content-length",
    ]
)
_RESPONSES = "/v1/responses"
_STORED_RESPONSE = re.compile(rf"({_RESPONSES}/\w[-\w.]*)(/cancel)?", re.ASCII)
_MODEL_FIELD = re.compile(  # of a form: its header, any further ones, an empty line and its value
    rb'form-data; ?name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,1000})\r\n', re.IGNORECASE
)
_FAMILY_HEADING = re.compile(r"# (?:HELP|TYPE) +(\S+)")
_HEALTH = aiohttp.ClientTimeout(total=5)


class Router:
    def __init__(self) -> None:
        self.models: dict[str, Json] = {}
        self.running: Counter[str] = Counter()
        self._started = int(time.time())
        self._session = aiohttp.ClientSession(
            # uvicorn drops a connection that has been idle for five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding", "User-Agent", "Content-Type"],
        )

    async def own_answer(self, request: web.BaseRequest) -> web.Response | None:
        """Answer a route that is about all models. Return None for any other."""
        if request.method not in ("GET", "HEAD"):
            return None
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": [self._card(name) for name in self.models]})
        if request.path.startswith("/v1/models/"):
            return web.json_response(self._card(self.choose(request.path.removeprefix("/v1/models/"))))
        if request.path == "/health":
            servers = {model["port"]: model for model in self.models.values()}.values()
            return web.Response(status=200 if all(await asyncio.gather(*map(self._is_up, servers))) else 503)
        return None

    async def metrics(self) -> web.Response:
        """Join the servers' metrics. Prometheus wants each family's lines together, under one heading."""
        families: dict[str, dict[str, None]] = {}
        for port in {model["port"] for model in self.models.values()}:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
                async with self._session.get(f"http://127.0.0.1:{port}/metrics", timeout=_HEALTH) as reply:
                    page = await reply.text(errors="replace") if reply.status == 200 else ""
                    family = ""
                    for line in page.splitlines():
                        if heading := _FAMILY_HEADING.match(line):
                            family = heading[1]
                        if not family.startswith(("python_", "process_", "http_")):  # no label tells whose
                            families.setdefault(family, {})[line] = None
        return web.Response(text="".join(f"{line}\n" for lines in families.values() for line in lines))

    def choose(self, name: object) -> str:
        if name is None and len({model["port"] for model in self.models.values()}) == 1:
            return next(iter(self.models))
        if name is None:
            raise Refusal(400, f"Say which `model`: {', '.join(self.models)}.", "missing_model", "model")
        if not isinstance(name, str) or name not in self.models:
            raise unknown_model(name)
        return name

    async def holder_of(self, request: web.BaseRequest, headers: Mapping[str, str]) -> str | None:
        """Return the model to ask, if the request reads or cancels a stored response. Those name no model."""
        match = _STORED_RESPONSE.fullmatch(request.path)
        if not match or request.method != ("POST" if match[2] else "GET"):
            return None
        names = {model["port"]: name for name, model in self.models.items() if _RESPONSES in model["routes"]}
        if len(names) < 2:
            return next(iter(names.values()), None)
        key = {"Authorization": headers["Authorization"]} if "Authorization" in headers else {}
        statuses = await asyncio.gather(*(self._status(port, match[1], key) for port in names))
        by_status = dict(zip(statuses, names.values(), strict=True))
        # If none has it, one that is down may. Failing that, any will say in its own words that it has not.
        return self.choose(by_status.get(200) or by_status.get(None) or by_status[statuses[0]])

    async def forward(
        self,
        request: web.BaseRequest,
        name: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes,
        set_deadline: SetDeadline,
        read_seconds: float,
    ) -> web.StreamResponse:
        """Pass a request on and stream the answer. A hang-up cancels this, and so the server's request."""
        model = self.models[name]
        if time.time() < model.get("closed_until", 0):
            raise Refusal(503, f"The server of `{name}` is about to restart.", "model_unavailable")
        url = URL(f"http://127.0.0.1:{model['port']}{target}", encoded=True)
        response = None
        self.running[model["of"]] += 1
        try:
            async with self._session.request(
                request.method, url, headers=_end_to_end(headers), data=body or None, allow_redirects=False
            ) as reply:
                response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
                response.content_length = reply.content_length
                upstream = reply.connection.protocol if reply.connection else None
                await response.prepare(request)
                while data := await reply.content.readany():
                    set_deadline(read_seconds)
                    await response.write(data)
                    set_deadline(math.inf)
                # aiohttp takes a reset for the end of an answer that states no length.
                ends_by_closing = reply.content_length is None and "Transfer-Encoding" not in reply.headers
                if ends_by_closing and upstream is not None and isinstance(upstream.exception(), OSError):
                    reset(request.transport)
                return response
        except (aiohttp.ClientError, ConnectionError):
            if response is None:
                raise Refusal(503, f"The server of `{name}` is not answering.", "model_unavailable") from None
            reset(request.transport)
            return response
        finally:
            self.running[model["of"]] -= 1

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "tpuctl"}
        return {**card, **self.models[name]["card"]}

    async def _status(self, port: int, path: str, headers: Mapping[str, str]) -> int | None:
        with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
            url = f"http://127.0.0.1:{port}{path}"
            async with self._session.get(url, headers=headers, timeout=_HEALTH) as reply:
                return reply.status
        return None

    async def _is_up(self, model: Json) -> bool:
        url = f"http://127.0.0.1:{model['port']}{model['health']}"
        try:
            async with self._session.get(url, timeout=_HEALTH) as reply:
                return reply.status == 200
        except asyncio.TimeoutError:
            return bool(model["may_be_busy"])
        except aiohttp.ClientError:
            return False


async def read_body(request: web.BaseRequest, most: int) -> bytes:
    too_large = (request.content_length or 0) > most
    if not too_large and request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while not too_large and (data := await request.content.readany()):
        body += data
        too_large = len(body) > most
    if too_large:
        raise Refusal(413, f"The request is over {most >> 20} MiB.", "request_too_large")
    return bytes(body)


def model_in(request: web.BaseRequest, body: bytes) -> object:
    """Return the `model` of a JSON body or of a form, or None if it names none."""
    if request.content_type.startswith("multipart/"):
        field = _MODEL_FIELD.search(body)
        return field[1].decode(errors="replace") if field else None
    try:
        return json.loads(body).get("model")
    except (ValueError, AttributeError, RecursionError):
        raise Refusal(400, "The request's body is not a JSON object.", "invalid_json") from None


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
