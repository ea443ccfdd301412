"""What HAProxy sees of a replica: `python replica_server.py PORT PEM KEY`. With `-`, it has no TLS or key.

A request's `max_tokens` chunks come `pause` seconds apart, after `delay` seconds without a byte.
"""

import asyncio
import json
import ssl
import sys
import time

from aiohttp import web

from tpuctl.agent.machine import allow_many_files


def chunk(number):
    return f"data: {number:>200}\n\n".encode()


async def _serve(port, pem, key):
    cancelled = []

    async def answer(request):
        if key != "-" and request.headers.get("Authorization") != f"Bearer {key}":
            return web.Response(status=401)
        if request.method == "GET":
            return web.json_response({"port": port, "cancelled": len(cancelled)})
        content = await request.content.read()
        body = json.loads(content)
        headers = {"X-Port": str(port), "X-Bytes": str(len(content)), "X-Saw": " ".join(request.headers)}
        response = web.StreamResponse(headers=headers)
        try:
            await asyncio.sleep(body.get("delay", 0))
            await response.prepare(request)
            for number in range(body.get("max_tokens", 1)):
                await response.write(chunk(number))
                if pause := body.get("pause"):
                    await asyncio.sleep(pause - time.monotonic() % pause)  # all in step, as in a batch
        except (asyncio.CancelledError, ConnectionError):
            cancelled.append(request.path)
            raise
        return response

    tls = None
    if pem != "-":
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
    http = web.Server(answer, access_log=None, handler_cancellation=True)
    server = await asyncio.get_running_loop().create_server(http, "127.0.0.1", port, ssl=tls, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    allow_many_files()
    asyncio.run(_serve(int(sys.argv[1]), *sys.argv[2:]))
