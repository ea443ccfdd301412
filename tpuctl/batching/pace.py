"""How many rows to keep under way on one server. Pure: the time is passed in."""

import math

MOST = 2048
_FIRST = 32
_FEWEST = 16
_UNMEASURED = 512  # for a server that does not say how many wait: twice vLLM's usual batch
_CAREFUL_SECONDS = 5  # after a refusal
_LONGEST_PAUSE = 5
_LONGEST_ASKED_PAUSE = 600


class Pace:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._wanted = fixed or _FIRST
        self._accepted = math.inf  # the most that the server is known to take
        self._refused_at = self._paused_until = -math.inf
        self._pause = 0.0

    def has_room(self, under_way: int, now: float) -> bool:
        return under_way + 1 <= min(self._wanted, self._accepted) and now >= self._paused_until

    def measured(self, under_way: int, waiting: int | None) -> bool:
        """Aim for as many waiting as running, and return whether that is more than before."""
        before = self._wanted
        most = _UNMEASURED if waiting is None else MOST
        self._wanted = self._fixed or min(max(2 * (under_way - (waiting or 0)), _FEWEST), most)
        return self._wanted > before

    def answered(self, now: float) -> None:
        self._pause = 0
        self._accepted += 0.05 if now < self._refused_at + _CAREFUL_SECONDS else 1

    def refused(self, others: int, retry_after: float | None, now: float) -> None:
        """Take in a 429 or a 503, while `others` were still under way."""
        self._accepted = max(min(self._accepted, others), 1)
        self._refused_at = now
        pause = min(retry_after or 0, _LONGEST_ASKED_PAUSE)
        if not others:
            self._pause = min(self._pause * 1.5 or 0.2, _LONGEST_PAUSE)
            pause = max(pause, self._pause)
        self._paused_until = max(self._paused_until, now + pause)
