"""What a client on another machine may take. docs/models.md states these."""

import asyncio
import math
import time

from aiohttp import web

HEADER_BYTES, HEADERS, BODY_BYTES, CONNECTIONS = 8190, 64, 16 << 20, 4096
HEAD_SECONDS, BODY_SECONDS, READ_SECONDS, IDLE_SECONDS = 10, 30, 60, 75


class Deadlines:
    """One timer for all connections: a timer for each token would cost more than passing it on."""

    def __init__(self) -> None:
        self._due: dict[web.RequestHandler, float] = {}

    def admit(self, connection: web.RequestHandler) -> web.RequestHandler:
        if len(self._due) >= CONNECTIONS:  # strangers must not be able to shut out those who have a key
            waiting = min(self._due, key=self._due.__getitem__)
            if self._due[waiting] < math.inf:
                self._cut(waiting)
        self._due[connection] = time.monotonic() + HEAD_SECONDS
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
        if connection.transport:
            connection.transport.abort()
