"""Slow work that runs beside the loop, at most one piece of each kind for each replica."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tpuctl.clock import Clock
from tpuctl.errors import TpuctlError, as_error

T = TypeVar("T")
Key = tuple[str, str]  # the replica's id, and the kind of work


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Errands:
    def __init__(self, clock: Clock, run: Callable[[Callable[[], None]], None] = in_a_thread) -> None:
        self._clock = clock
        self._run = run
        self._open: dict[Key, Future[Callable[[], None]]] = {}
        self._not_before: dict[Key, float] = {}
        self._pauses: dict[Key, float] = {}

    def start(
        self,
        key: Key,
        work: Callable[[], T],
        then: Callable[[T], Any],
        otherwise: Callable[[TpuctlError], Any],
        pause: float,
    ) -> None:
        """Start the work, unless it is under way or ended less than `pause` seconds ago.

        `collect` later calls `then` or `otherwise`, so that only the loop's own thread changes its state.
        """
        if key in self._open or self._clock.monotonic() < self._not_before.get(key, 0):
            return
        ended: Future[Callable[[], None]] = Future()

        def run() -> None:
            try:
                result = work()
                ended.set_result(lambda: then(result))
            except Exception as cause:
                error = as_error(cause)
                ended.set_result(lambda: otherwise(error))

        self._open[key] = ended
        self._pauses[key] = pause
        self._run(run)

    def collect(self) -> None:
        for key in [key for key, ended in self._open.items() if ended.done()]:
            self._not_before[key] = self._clock.monotonic() + self._pauses.pop(key)
            self._open.pop(key).result()()

    def under_way(self, replica: str) -> set[str]:
        return {kind for owner, kind in self._open if owner == replica}

    def forget(self, replica: str) -> None:
        self._not_before = {key: at for key, at in self._not_before.items() if key[0] != replica}
