"""The side on the VM's loopback, which the tunnel and the agent reach. Every route passes."""

import asyncio
import hmac
import json
import math
import os
from pathlib import Path

from aiohttp import web

from .public import PublicSide
from .replies import Refusal, no_key
from .routing import Router, model_in, read_body

_BODY_BYTES = 1 << 30


class Gateway:
    def __init__(self, config: Path) -> None:
        self._config = config
        self._router = Router()
        self._public = PublicSide(self._router)
        self._server_key: str | None = None

    async def run(self, port: int) -> None:
        if problem := await self._reload():
            print(problem)
        http = web.Server(self._answer, handler_cancellation=True, access_log=None, auto_decompress=False)
        listener = await asyncio.get_running_loop().create_server(http, "127.0.0.1", port, backlog=4096)
        print(f"The gateway listens on 127.0.0.1:{port}.")
        await listener.serve_forever()

    async def _reload(self) -> str | None:
        config = json.loads(self._config.read_bytes())
        self._router.models = config["models"]
        self._server_key = config["server_key"]
        try:
            await self._public.configure(config["public"], self._server_key)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            return f"The gateway cannot listen on port {config['public']['port']} of the VM: {reason}."
        return None

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._serve(request)
        except Refusal as refusal:
            return refusal.response

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        router = self._router
        if (request.method, request.path) == ("POST", "/tpuctl/reload"):
            counts = {"running": router.running, "requests": self._public.keys.requests}
            return web.json_response({"problem": await self._reload(), **counts})
        given = request.headers.get("Authorization", "").encode(errors="replace")
        guarded = self._server_key and request.path.startswith("/v1")  # as vLLM has it
        if guarded and not hmac.compare_digest(given, f"Bearer {self._server_key}".encode()):
            raise no_key()
        if (answer := await router.own_answer(request)) is not None:
            return answer
        name: object = request.query.get("model")
        if request.path == "/metrics" and name is None:
            return await router.metrics()
        body = await read_body(request, _BODY_BYTES)
        if name is None:
            name = await router.holder_of(request, request.headers)
        if name is None and body:
            name = model_in(request, body)
        target = request.rel_url.raw_path_qs
        return await router.forward(
            request, router.choose(name), target, request.headers, body, _no_deadline, math.inf
        )


def _no_deadline(seconds: float) -> None:
    """Set no deadline, since only the deployment's owner reaches this side."""
