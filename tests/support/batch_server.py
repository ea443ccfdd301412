"""A server that batches like vLLM: a fixed number of requests at a time, a step for each token.

As a script it takes SLOTS and STEP_SECONDS, and then the arguments of `vllm serve`.
"""

import argparse
import asyncio
import json
import threading
import time
from collections import deque

from aiohttp import web


def answer_to(route, body):
    """Return an answer in OpenAI's form that quotes the request."""
    text = json.dumps(body.get("messages") or body.get("prompt") or body.get("input"))
    common = {"id": "cmpl-1", "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    if route.endswith("embeddings"):
        vector = {"object": "embedding", "index": 0, "embedding": [0.5]}
        return {
            **common,
            "object": "list",
            "data": [vector],
            "usage": {"prompt_tokens": 3, "total_tokens": 3},
        }
    choice = {"index": 0, "finish_reason": "stop"}
    if "chat" in route:
        choice["message"] = {"role": "assistant", "content": text}
        return {**common, "object": "chat.completion", "choices": [choice], "usage": usage}
    return {**common, "object": "text_completion", "choices": [{**choice, "text": text}], "usage": usage}


class BatchServer:
    def __init__(self, slots=256, step=0.0, keeps_posts=True):
        self.slots, self.step = slots, step
        self.posts = [] if keeps_posts else None  # (route, body)
        self.models = {"m": {}}
        self.intercept = lambda request, body: None  # may give a response
        self.first_at = self.last_at = None
        self.answered = 0
        self._waiting, self._running = deque(), {}
        self._engine = None

    def application(self):
        application = web.Application(client_max_size=1 << 27)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/health", self._models)
        application.router.add_get("/metrics", self._metrics)
        application.router.add_get("/times", self._times)
        application.router.add_post("/v1/{route:.*}", self._post)
        return application

    def start(self):
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(self.application(), access_log=None, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _models(self, _):
        return web.json_response({"data": [{"id": name, **more} for name, more in self.models.items()]})

    async def _metrics(self, _):
        counts = {"waiting": len(self._waiting), "running": len(self._running)}
        return web.Response(text="".join(f"vllm:num_requests_{name} {counts[name]}.0\n" for name in counts))

    async def _times(self, _):
        """Report the rows answered and the seconds from the first request to the last answer, and reset."""
        report = [self.answered, self.last_at - self.first_at if self.answered else 0]
        self.answered, self.first_at = 0, None
        return web.json_response(report)

    async def _post(self, request):
        self.first_at = self.first_at or time.monotonic()
        body = json.loads(await request.read())
        if self.posts is not None:
            self.posts.append((request.path, body))
        if (response := self.intercept(request, body)) is not None:
            return response
        stream = web.StreamResponse() if body.get("stream") else None
        if stream is not None:
            await stream.prepare(request)
            await stream.write(b"data: {}\n\n")
        if self.step:
            done = asyncio.get_running_loop().create_future()
            self._waiting.append((done, body.get("max_tokens", 1)))
            self._engine = self._engine or asyncio.create_task(self._generate())
            await done
        self.answered += 1
        self.last_at = time.monotonic()
        if stream is not None:
            await stream.write(b"data: [DONE]\n\n")
            return stream
        return web.json_response(answer_to(request.path, body))

    async def _generate(self):
        due = time.monotonic()
        while self._waiting or self._running:
            while self._waiting and len(self._running) < self.slots:
                done, tokens = self._waiting.popleft()
                self._running[done] = tokens
            due += self.step
            await asyncio.sleep(max(due - time.monotonic(), 0))
            for done in list(self._running):
                self._running[done] -= 1
                if not self._running[done]:
                    del self._running[done]
                    if not done.done():
                        done.set_result(None)
        self._engine = None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("slots", type=int)
    parser.add_argument("step", type=float)
    parser.add_argument("weights", nargs="?")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name", default="m")
    options = parser.parse_known_args()[0]
    server = BatchServer(options.slots, options.step, keeps_posts=False)
    server.models = {options.served_model_name: {"root": options.weights}}
    web.run_app(
        server.application(), host="127.0.0.1", port=options.port, access_log=None, backlog=4096, print=None
    )
