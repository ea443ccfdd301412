"""The clients of `tests.support.replica_server`: one that times a first token, and a thousand streams."""

import asyncio
import contextlib
import http.client
import itertools
import json
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from tests.support.haproxy import KEY
from tests.support.replica_server import chunk

PATH = "/v1/completions"
_STREAMS = 1000
_TOKENS = 128
_PAUSE = 0.037


def headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}


def body(number: int, **fields: object) -> bytes:
    return json.dumps({"model": "m", "prompt": f"{number:<5000}", **fields}).encode()


def first_token(link: http.client.HTTPConnection, key: str = KEY) -> float:
    start = time.perf_counter()
    link.request("POST", PATH, body(0, max_tokens=1), headers(key))
    reply = link.getresponse()
    assert reply.read(5) == b"data:"
    seconds = time.perf_counter() - start
    reply.read()
    return seconds


def failed_streams(url: str, tls: ssl.SSLContext, key: str = KEY) -> int:
    """Run all streams at once, and return how many failed or lost a byte."""
    expected = b"".join(map(chunk, range(_TOKENS)))

    async def fails(session: aiohttp.ClientSession, number: int) -> bool:
        request = body(number, max_tokens=_TOKENS, pause=_PAUSE, stream=True)
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post(url + PATH, data=request, headers=headers(key), ssl=tls) as reply:
                return await reply.read() != expected
        return True

    async def run() -> int:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*(fails(session, number) for number in range(_STREAMS))))

    return asyncio.run(run())


class SteadyLoad:
    """Clients that each ask again as soon as they have an answer, and count how their requests end."""

    def __init__(self, url: str, tls: ssl.SSLContext, key: str, ending: bytes, **fields: object) -> None:
        self.outcomes: Counter[str] = Counter()  # whole, cut after its first byte, or failed before that
        self._url = url + PATH
        self._tls = tls
        self._key = key
        self._ending = ending
        self._fields = fields
        self._numbers = itertools.count()
        self._is_over = False

    @contextlib.contextmanager
    def running(self, clients: int) -> Iterator[None]:
        async def run() -> None:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                await asyncio.gather(*(self._ask(session, number / clients) for number in range(clients)))

        with ThreadPoolExecutor() as pool:
            asking = pool.submit(asyncio.run, run())
            try:
                yield
            finally:
                self._is_over = True
                asking.result()

    async def _ask(self, session: aiohttp.ClientSession, first_pause: float) -> None:
        await asyncio.sleep(first_pause)
        while not self._is_over:
            request = body(next(self._numbers), stream=True, **self._fields)
            outcome = "failed"
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.post(
                    self._url, data=request, headers=headers(self._key), ssl=self._tls
                ) as reply:
                    if reply.ok:
                        outcome = "cut"
                        if (await reply.read()).endswith(self._ending):
                            outcome = "whole"
            self.outcomes[outcome] += 1

    def __str__(self) -> str:
        return ", ".join(f"{self.outcomes[outcome]} {outcome}" for outcome in ("whole", "cut", "failed"))
