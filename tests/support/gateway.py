"""The gateway inside the test's process, in front of servers that say what they got."""

import asyncio
import json
import socket
import ssl
import threading
from datetime import UTC, datetime

import requests
from aiohttp import web

from tests.support.tools import eventually, free_port, is_listening
from tpuctl.deployment.serving import certificates
from tpuctl.deployment.serving.expose import hashed
from tpuctl.engines.registry import ENGINES
from tpuctl.gateway.private import Gateway

KEY = "made-up-key"


class GatewayUnderTest:
    def __init__(self, folder):
        self.folder, self.private_port, self.public_port = folder, free_port(), free_port()
        self.seen, self.cancelled, self.may_end = [], threading.Event(), threading.Event()
        self.ports = {"a": free_port(), "org/b": free_port()}
        certificate, key = certificates.generate("test", ["127.0.0.1"], datetime.now(UTC))
        (folder / "tls.pem").write_text(certificate + key)
        (folder / "trusted.pem").write_text(certificate)
        self.configure()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._running = asyncio.run_coroutine_threadsafe(self._run(), self._loop)
        eventually(lambda: is_listening(self.private_port))

    def configure(self, keys=(KEY,), server_key=None, rates=None):
        shared = {"health": "/health", "may_be_busy": False, "routes": ENGINES["vllm"].routes, "card": {}}
        public = {
            "bind": "127.0.0.1",
            "port": self.public_port,
            "tls": str(self.folder / "tls.pem"),
            "key_hashes": [hashed(key) for key in keys],
            "keys": [{"hash": hashed(key), "rate": rate} for key, rate in (rates or {}).items()],
        }
        models = {name: {"of": name, "port": port, **shared} for name, port in self.ports.items()}
        (self.folder / "config.json").write_text(
            json.dumps({"models": models, "public": public, "server_key": server_key})
        )
        return is_listening(self.private_port) and self.private("POST", "/tpuctl/reload").json()

    def private(self, method, path, **how):
        return requests.request(method, f"http://127.0.0.1:{self.private_port}{path}", timeout=60, **how)

    def public(self, method, path, key=KEY, headers=None, **how):
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        url = f"https://127.0.0.1:{self.public_port}{path}"
        return requests.request(
            method, url, headers=headers, verify=self.folder / "trusted.pem", timeout=60, **how
        )

    def connect(self):
        tls = ssl.create_default_context(cafile=self.folder / "trusted.pem")
        tls.verify_flags |= ssl.VERIFY_X509_STRICT  # as Python 3.13 has it
        return tls.wrap_socket(
            socket.create_connection(("127.0.0.1", self.public_port), 60), server_hostname="127.0.0.1"
        )

    def close(self):
        async def end():
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await self._gateway._router._session.close()
            await self._gateway._public.configure(None, None)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _run(self):
        for port in self.ports.values():
            await self._loop.create_server(
                web.Server(self._answer, handler_cancellation=True), "127.0.0.1", port
            )
        self._gateway = Gateway(self.folder / "config.json")
        await self._gateway.run(self.private_port)

    async def _answer(self, request):
        port, content = request.transport.get_extra_info("sockname")[1], await request.read()
        body = json.loads(content) if content.startswith(b"{") else {}
        self.seen.append((request.path_qs, dict(request.headers)))
        if request.path == "/metrics":
            return web.Response(
                text=f'# TYPE vllm:x gauge\nvllm:x{{m="{port}"}} 1\n# TYPE process_y gauge\nprocess_y 1\n'
            )
        if request.path.startswith("/v1/responses/") and request.path.split("/")[3] != f"resp_{port}":
            return web.json_response({"error": {"param": "response_id"}}, status=404)
        if not body.get("stream"):
            return web.json_response({"port": port})
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            await response.write(b"first\n")
            while not self.may_end.is_set():
                await response.write(bytes(body.get("flood", 0)))
                await asyncio.sleep(0.01)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled.set()
            raise
        if body.get("crash"):
            request.transport.abort()
        else:
            await response.write(b"last\n")
        return response
