"""Ending the connections of clients that are too slow."""

import asyncio
import math
import time

from aiohttp import web

from . import limits
from .replies import reset


class Deadlines:
    """Closes connections that are too slow. One timer serves all, since one for each token costs too much."""

    def __init__(self) -> None:
        self._due: dict[web.RequestHandler, float] = {}

    def admit(self, connection: web.RequestHandler) -> web.RequestHandler:
        if len(self._due) >= limits.CONNECTIONS:  # so that clients with no key cannot use up the connections
            waiting = min(self._due, key=self._due.__getitem__)
            if self._due[waiting] < math.inf:
                self._cut(waiting)
        self._due[connection] = time.monotonic() + limits.HEAD_SECONDS
        return connection

    def allow(self, connection: web.RequestHandler, seconds: float) -> None:
        self._due[connection] = time.monotonic() + seconds

    def cut_all(self) -> None:
        for connection in list(self._due):
            self._cut(connection)

    async def enforce(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            now = time.monotonic()
            for connection, due in list(self._due.items()):
                if due < now:
                    self._cut(connection)

    def _cut(self, connection: web.RequestHandler) -> None:
        del self._due[connection]
        reset(connection.transport)
