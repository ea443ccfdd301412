"""The API keys of the public side, each with its rate limit and its count of requests."""

import hashlib
import hmac
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from aiohttp import web

from .replies import Refusal
from .routing import Json

_WINDOW_SECONDS = 60


class Keys:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._hashes: list[str] = []
        self._rates: dict[str, int] = {}
        self._recent: defaultdict[str, deque[float]] = defaultdict(deque)
        self.requests: Counter[str] = Counter()  # by the key's hash

    def configure(self, public: Json | None) -> None:
        self._hashes = public["key_hashes"] if public else []
        self._rates = {key["hash"]: key["rate"] for key in (public or {}).get("keys", []) if key["rate"]}

    def of(self, request: web.BaseRequest) -> str | None:
        """Return the hash of the request's key, if that is a valid one."""
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else request.headers.get("X-Api-Key", "")
        given = hashlib.sha256(key.encode(errors="replace")).hexdigest()
        return given if any(hmac.compare_digest(given, known) for known in self._hashes) else None

    def admit(self, key: str) -> None:
        """Count a request, or raise Refusal if the key has had its share of the last minute."""
        if rate := self._rates.get(key):
            now = self._now()
            recent = self._recent[key]
            while recent and recent[0] <= now - _WINDOW_SECONDS:
                recent.popleft()
            if len(recent) >= rate:
                refusal = Refusal(429, "This key has reached its rate limit.", "rate_limit_exceeded")
                refusal.response.headers["Retry-After"] = str(int(recent[0] + _WINDOW_SECONDS - now) + 1)
                raise refusal
            recent.append(now)
        self.requests[key] += 1
