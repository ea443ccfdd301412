"""The sandbox's `vllm serve`: vLLM's routes and log phrases over a small model on the CPU."""

import argparse
import asyncio
import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter

from tpuctl.engines.base import CHAT, COMPLETIONS, Engine
from tpuctl.preflight.lora import RUNTIME_SWITCH
from tpuctl.sandbox import embeddings
from tpuctl.sandbox.completions import Completion, Json, Request, Unsupported, require_plain_text
from tpuctl.sandbox.embedder import Embedder
from tpuctl.sandbox.model import PARALLEL_REQUESTS, Model

_BODY = TypeAdapter(Json)
_METRICS = (
    "num_requests_running", "num_requests_waiting",
    "prompt_tokens_total", "generation_tokens_total", "request_success_total",
)  # fmt: skip


class ModelServer:
    def __init__(
        self, model: Model | Embedder, path: str, name: str, context: int, adapters: dict[str, str]
    ) -> None:
        self._adapters = adapters  # their paths, by name. They change no answer
        self._path = path
        self._model = model
        self._name = name
        self._context = context
        self._slots = asyncio.Semaphore(PARALLEL_REQUESTS)
        self._metrics: Counter[str] = Counter()
        self._started = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_require_key])
        application.router.add_get("/health", self._health)
        application.router.add_get("/metrics", self._show_metrics)
        application.router.add_get("/v1/models", self._models)
        own = {COMPLETIONS: self._complete, CHAT: self._complete, "/v1/embeddings": self._embed}
        for route in Engine.routes:
            application.router.add_post(route, own.get(route, _refuse))
        if os.environ.get(RUNTIME_SWITCH):
            application.router.add_post("/v1/{verb:load|unload}_lora_adapter", self._change_adapters)
        return application

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _show_metrics(self, _: web.Request) -> web.Response:
        label = f"{{model_name={json.dumps(self._name)}}}"
        return web.Response(
            text="".join(f"vllm:{name}{label} {self._metrics[name]:.1f}\n" for name in _METRICS)
        )

    async def _models(self, _: web.Request) -> web.Response:
        entry = {"id": self._name, "object": "model", "created": self._started, "owned_by": "tpuctl-sandbox"}
        entry |= {"root": self._path, "max_model_len": self._context}
        adapters = [
            {**entry, "id": name, "root": path, "parent": self._name} for name, path in self._adapters.items()
        ]
        return web.json_response({"object": "list", "data": [entry, *adapters]})

    async def _change_adapters(self, http: web.Request) -> web.Response:
        request = await http.json()
        if http.match_info["verb"] == "load":
            self._adapters[request["lora_name"]] = request["lora_path"]
        elif not self._adapters.pop(request["lora_name"], None):
            return _unknown(request["lora_name"])
        return web.Response(text="Success")

    async def _embed(self, http: web.Request) -> web.Response:
        if not isinstance(self._model, Embedder):
            return _error(
                404,
                "NotFoundError",
                f"`{self._name}` generates text. For embeddings, serve an embedding model.",
            )
        try:
            request = embeddings.Request.model_validate_json(await http.read())
            if request.model not in (None, self._name, *self._adapters):
                return _unknown(request.model)
            async with self._slot():
                answer = await asyncio.to_thread(
                    embeddings.answer, self._model, request.model or self._name, self._context, request
                )
        except ValueError as error:
            return _error(400, "BadRequestError", str(error))
        self._metrics.update(prompt_tokens_total=answer["usage"]["prompt_tokens"], request_success_total=1)
        return web.json_response(answer)

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        if isinstance(self._model, Embedder):
            return _error(404, "NotFoundError", f"`{self._name}` generates no text. Use /v1/embeddings.")
        try:
            body = _BODY.validate_json(await http.read())
            require_plain_text(body)
            request = Request.model_validate(body)
            if request.model not in (None, self._name, *self._adapters):
                return _unknown(request.model)
            completion = Completion(
                self._model, request.model or self._name, self._context, request, http.path == CHAT
            )
        except ValueError as error:
            return _error(400, "BadRequestError", str(error))
        print(f"POST {http.path}: {len(completion.prompt)} prompt tokens", flush=True)
        if not request.stream:
            answer = "".join([text async for text in self._run(completion)])
            return web.json_response(completion.whole(answer))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        with contextlib.suppress(ConnectionError):
            async for text in self._run(completion):
                await _event(response, completion.chunk(text))
            await _event(response, completion.chunk("", last=True))
            if (request.stream_options or {}).get("include_usage"):
                await _event(response, {**completion.chunk(""), "choices": [], "usage": completion.usage()})
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _run(self, completion: Completion) -> AsyncIterator[str]:
        async with self._slot():
            self._metrics["prompt_tokens_total"] += len(completion.prompt)
            pieces = completion.pieces()
            while (text := await asyncio.to_thread(next, pieces, None)) is not None:
                self._metrics["generation_tokens_total"] += 1
                yield text
            self._metrics["request_success_total"] += 1

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._metrics["num_requests_waiting"] += 1
        try:
            await self._slots.acquire()
        finally:
            self._metrics["num_requests_waiting"] -= 1
        self._metrics["num_requests_running"] += 1
        try:
            yield
        finally:
            self._metrics["num_requests_running"] -= 1
            self._slots.release()


@web.middleware
async def _require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    key = os.environ.get("VLLM_API_KEY")
    if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    return await handler(request)


async def _refuse(http: web.Request) -> web.Response:
    return _error(400, "BadRequestError", str(Unsupported(f"serve {http.path}")))


def _unknown(model: str | None) -> web.Response:
    return _error(404, "NotFoundError", f"The model `{model}` does not exist.")


def _error(status: int, kind: str, message: str) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}, status=status
    )


async def _event(response: web.StreamResponse, chunk: Json) -> None:
    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())


def _length(text: str) -> int:
    """Parse a length as vLLM does: 8k is 8000, 8K is 8192, and auto is as long as possible."""
    if text in ("auto", "-1"):
        return 1 << 30
    return int(float(text[:-1]) * {"k": 1000, "K": 1024}[text[-1]]) if text[-1:] in ("k", "K") else int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="vllm", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--served-model-name")
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-model-len", type=_length, default="auto")
    parser.add_argument("--lora-modules", nargs="+", default=[])
    options, others = parser.parse_known_args()
    print(f"This is the sandbox's stand-in for vLLM. It ignores these non-default args: {others}", flush=True)
    print(f"Loading weights from {options.model}", flush=True)
    is_an_embedder = (options.model / "modules.json").exists()
    model = Embedder(options.model) if is_an_embedder else Model(options.model)
    adapters = {name: path for name, _, path in (one.partition("=") for one in options.lora_modules)}
    path = str(options.model)
    context = min(options.max_model_len, model.positions)
    server = ModelServer(model, path, options.served_model_name or path, context, adapters)
    web.run_app(
        server.application(),
        host=options.host,
        port=options.port,
        handler_cancellation=True,
        shutdown_timeout=0.5,
        print=lambda _: print("Application startup complete.", flush=True),
    )


if __name__ == "__main__":
    main()
