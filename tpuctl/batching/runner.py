"""The batch's loop: it spreads the rows over the servers that are ready, until each row is written."""

import asyncio
import threading
from collections.abc import Sequence

from tpuctl.batching.backlog import Backlog
from tpuctl.batching.lane import Lane, Settings
from tpuctl.batching.results import Results
from tpuctl.batching.server import Server

_TICK_SECONDS = 0.05
_FULL_DISK_SECONDS = 20  # for which answers wait in memory


class Runner:
    def __init__(
        self, backlog: Backlog, results: Results, servers: Sequence[Server], settings: Settings
    ) -> None:
        self.stopping = threading.Event()  # any thread may set it
        self._backlog = backlog
        self._results = results
        self._servers = list(servers)  # that are not released
        self._settings = settings
        self._lanes: list[Lane] = []  # with those that are closed, until their rows are back
        self._open: dict[Server, Lane] = {}
        self._disk_full_since: float | None = None

    async def run(self) -> None:
        """Return when every row is written, or when told to stop. Raise if no server is left."""
        try:
            async with asyncio.TaskGroup() as group:
                while self._goes_on(group):
                    await asyncio.sleep(_TICK_SECONDS)
                raise _Finished
        except* _Finished:
            pass
        except* Exception as failures:
            raise failures.exceptions[0] from None

    def _goes_on(self, group: asyncio.TaskGroup) -> bool:
        now = asyncio.get_running_loop().time()
        self._await_disk_space(now)
        self._results.require_in_place()
        self._backlog.wake(now)
        self._lanes = [lane for lane in self._lanes if lane in self._open.values() or not lane.is_idle]
        if self._backlog.is_empty and all(lane.is_idle for lane in self._lanes):
            return bool(self._results.refusal) and not self.stopping.is_set()
        for server in list(self._servers):
            self._follow(server, group)
        for lane in self._open.values():
            lane.fill()
        return not self.stopping.is_set()

    def _await_disk_space(self, now: float) -> None:
        self._results.flush()
        if not (refusal := self._results.refusal):
            self._disk_full_since = None
        elif self._disk_full_since is None:
            self._disk_full_since = now
            self._settings.warn(f"{refusal.message} Waiting {_FULL_DISK_SECONDS} s for that to pass.")
        elif now - self._disk_full_since > _FULL_DISK_SECONDS:
            raise refusal

    def _follow(self, server: Server, group: asyncio.TaskGroup) -> None:
        """Open, move or close a server's lane, and release a server that has failed or has no work left."""
        http = server.http
        lane = self._open.get(server)
        is_over = server.failure or not self._has_work_for(server)
        if lane and (is_over or lane.http is not http):
            self._open.pop(server).close()
        if is_over:
            self._release(server)
        elif http and server not in self._open:
            self._open[server] = Lane(server, http, self._backlog, self._results, self._settings, group)
            self._lanes.append(self._open[server])

    def _has_work_for(self, server: Server) -> bool:
        """Whether rows wait, or it has some, or those that are left may be about to come back."""
        busy = [lane.server for lane in self._lanes if not lane.is_idle]
        are_in_good_hands = all(one in self._open and not (one.is_down or one.failure) for one in busy)
        return not self._backlog.is_empty or server in busy or not are_in_good_hands

    def _release(self, server: Server) -> None:
        self._servers.remove(server)
        server.released.set()
        if server.failure and not self._servers:
            raise server.failure
        if server.failure:
            self._settings.warn(f"Going on without {server.name}. {server.failure.message}")


class _Finished(Exception):
    """Ends the lanes' tasks."""
