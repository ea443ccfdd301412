"""What a batch asks one server over HTTP: rows, whether it is up, and how many requests wait there."""

import contextlib
import json
import secrets
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Protocol

import aiohttp

from tpuctl import masking
from tpuctl.agent.activity import totals
from tpuctl.client import answers
from tpuctl.client.endpoint import Http
from tpuctl.errors import AccessError, ServerError

_LOOK_TIMEOUT = aiohttp.ClientTimeout(total=20)
_KEEP_ALIVE_SECONDS = 2  # uvicorn closes an idle connection after 5, and a request could cross that
_LONGEST_QUOTATION = 2000
_WAITING = "vllm:num_requests_waiting"
_RUNNING = "vllm:num_requests_running"
_TOKENS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")


@dataclass(slots=True)
class Reply:
    status: int | None = None  # None if there was no usable answer, and then `problem` says why
    body: Any = None
    request_id: str = ""
    retry_after: float | None = None
    problem: str = ""

    @property
    def is_answer(self) -> bool:
        return self.status == 200

    @property
    def in_words(self) -> str:
        return f"{self.status} {answers.error_text(self.body)}" if self.status else self.problem


@dataclass(frozen=True)
class Load:
    waiting: int  # requests that the engine has no room for yet
    known: int | None  # those and the running ones
    tokens: float  # that it has handled so far


class Link(Protocol):
    async def post(self, route: str, body: bytes) -> Reply: ...

    async def is_up(self) -> bool:
        """Whether the server takes requests. Raises if it refuses the key, or has lost the batch's model."""

    async def load(self) -> Load | None:
        """Return vLLM's own figures, or None if they are not to be had."""

    async def close(self) -> None: ...


class HttpLink:
    def __init__(self, http: Http, models: set[str]) -> None:
        self._http = http
        self._models = models  # those that the rows name, and that the server has listed
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=60),
            headers={**http.headers, "Content-Type": "application/json"},
            trust_env=http.may_use_a_proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, route: str, body: bytes) -> Reply:
        try:
            async with self._session.post(
                self._http.address(route), data=body, allow_redirects=False
            ) as sent:
                data = await sent.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Reply(problem=f"The server did not answer ({type(error).__name__}).")
        if 300 <= sent.status < 400:
            return Reply(problem=f"The server redirects to {sent.headers.get('Location')}.")
        document = None
        with contextlib.suppress(ValueError, RecursionError):
            document = json.loads(data, parse_constant=lambda _: None)  # JSON has no -Infinity
        if not isinstance(document, dict) or (sent.status == 200 and not answers.is_result(document)):
            text = masking.masked(data.decode(errors="replace"))[:_LONGEST_QUOTATION]
            if sent.status == 200:
                return Reply(problem=f"The server's answer is not a result: {text}")
            document = {"error": {"message": text, "type": None, "param": None, "code": None}}
        request_id = sent.headers.get("X-Request-Id") or document.get("id") or secrets.token_hex(16)
        return Reply(sent.status, document, str(request_id), _seconds(sent.headers.get("Retry-After", "")))

    async def is_up(self) -> bool:
        # When vLLM's engine has died, only /health says so. Other servers may lack either route.
        if (await self._get("/health"))[0] in (None, 500, 502, 503, 504):
            return False
        status, text = await self._get("/v1/models")
        if status == 401 or (status == 403 and self._models):
            raise key_refused(self._http)
        listed = answers.listed_models(text) if status == 200 else None
        if listed and (lost := sorted(self._models - set(listed))):
            raise ServerError(
                f"The server no longer has {lost[0]}, so the model has changed while the batch ran.",
                "Serve it again, and run this again.",
            )
        if self._models:
            return bool(listed) or status == 429
        return status is not None and status not in (502, 503, 504)

    async def load(self) -> Load | None:
        found = totals((await self._get("/metrics"))[1], [_WAITING, _RUNNING, *_TOKENS])
        if _WAITING not in found:
            return None
        known = int(found[_WAITING] + found[_RUNNING]) if _RUNNING in found else None
        return Load(int(found[_WAITING]), known, sum(found.get(name, 0) for name in _TOKENS))

    async def _get(self, route: str) -> tuple[int | None, str]:
        address = self._http.address(route)
        try:
            async with self._session.get(address, timeout=_LOOK_TIMEOUT, allow_redirects=False) as response:
                return response.status, (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError):
            return None, ""


def _seconds(retry_after: str) -> float | None:
    """Read a Retry-After header, which has seconds or a date."""
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    return int(retry_after) if retry_after.isdecimal() else None


def key_refused(http: Http) -> AccessError:
    return AccessError(
        f"The server at {http.url} refuses the key.", "Export it: VLLM_API_KEY, or OPENAI_API_KEY for --url."
    )
