"""The side that other machines reach: TLS, a key on every route, and inference alone."""

import asyncio
import functools
import math
import ssl
from pathlib import Path
from urllib.parse import urlencode

from aiohttp import web

from . import limits
from .deadlines import Deadlines
from .keys import Keys
from .replies import Refusal, no_key
from .routing import Json, Router, model_in, read_body

_PASSED_ON = ("Content-Type", "Accept", "X-Request-Id", "anthropic-version")
_STREAM_QUERY = ("stream", "starting_after")  # the query of a stored response


class PublicSide:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._deadlines = Deadlines()
        self._enforcing = asyncio.ensure_future(self._deadlines.enforce())
        self._http = web.Server(
            self._answer,
            handler_cancellation=True,
            access_log=None,
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            max_headers=limits.HEADERS,
            auto_decompress=False,
            lingering_time=2,
        )
        self._listener: asyncio.Server | None = None
        self._listening: object = None
        self.keys = Keys()
        self._shows_metrics = False  # to a service's controller
        self._server_key: str | None = None

    async def configure(self, public: Json | None, server_key: str | None) -> None:
        """Open, move or close the listener. Only closing it ends requests under way. Raises OSError."""
        self.keys.configure(public)
        self._shows_metrics = bool(public and public.get("shows_metrics"))
        self._server_key = server_key
        wanted = public and (public["bind"], public["port"], Path(public["tls"]).read_bytes())
        if wanted == self._listening:
            return
        if self._listener:
            self._listener.close()
        self._listener = self._listening = None
        if not public:
            self._deadlines.cut_all()
            return
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.minimum_version = ssl.TLSVersion.TLSv1_2
        tls.load_cert_chain(public["tls"])
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: self._deadlines.admit(self._http()),
            public["bind"],
            public["port"],
            ssl=tls,
            ssl_handshake_timeout=limits.HEAD_SECONDS,
            backlog=limits.CONNECTIONS,
        )
        self._listening = wanted

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if not (key := self.keys.of(request)):
            response = no_key().response
            response.force_close()
            return response
        try:
            return await self._serve(request, key)
        except Refusal as refusal:
            return refusal.response
        finally:
            self._deadlines.allow(request.protocol, limits.IDLE_SECONDS)

    async def _serve(self, request: web.BaseRequest, key: str) -> web.StreamResponse:
        router = self._router
        set_deadline = functools.partial(self._deadlines.allow, request.protocol)
        set_deadline(limits.BODY_SECONDS)
        if (answer := await router.own_answer(request)) is not None:
            return answer
        if self._shows_metrics and (request.method, request.path) == ("GET", "/metrics"):
            return await router.metrics()
        headers = {header: request.headers[header] for header in _PASSED_ON if header in request.headers}
        if self._server_key:
            headers["Authorization"] = f"Bearer {self._server_key}"
        if name := await router.holder_of(request, headers):
            query = urlencode({part: request.query[part] for part in _STREAM_QUERY if part in request.query})
            target = f"{request.path}?{query}" if query else request.path
            body = b""
        else:
            target = request.path
            name, body = await self._read_inference(request)
        self.keys.admit(key)
        set_deadline(math.inf)
        return await router.forward(request, name, target, headers, body, set_deadline, limits.READ_SECONDS)

    async def _read_inference(self, request: web.BaseRequest) -> tuple[str, bytes]:
        """Return the model and the body of a request to one of that model's routes. Raises Refusal."""
        models = self._router.models
        closed = Refusal(404, "Only inference routes are served here.", "unknown_url")
        if request.method != "POST" or not any(request.path in model["routes"] for model in models.values()):
            raise closed
        body = await read_body(request, limits.BODY_BYTES)
        name = self._router.choose(model_in(request, body))
        if request.path not in self._router.models[name]["routes"]:
            raise closed
        return name, body
