"""A batch on any OpenAI-compatible endpoint."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from tpuctl.app.app import App
from tpuctl.app.batch_source import Taximeter, Where, where_it_runs
from tpuctl.batching.link import key_refused
from tpuctl.batching.server import Server
from tpuctl.batching.state import Identity
from tpuctl.client import answers
from tpuctl.client.endpoint import Http
from tpuctl.client.request_form import SANDBOX_OWNER
from tpuctl.clock import Clock
from tpuctl.errors import ServerError, UsageError

_BUSY = (429, 502, 503, 504)
_BUSY_SECONDS = 60


class AnyUrl:
    def __init__(self, app: App, where: Where) -> None:
        app.nothing_bills_yet = True
        self.clock = Clock()
        self._app = app
        self._http = Http.at(str(where.url), os.environ.get("OPENAI_API_KEY"))
        self._price = where.price
        self._meter = Taximeter(self.clock)

    def models(self, is_needed: bool) -> dict[str, Identity]:
        for _ in self.clock.polls(_BUSY_SECONDS if is_needed else 0, slowest=5):
            status, text = self._http.ask("/v1/models", None)
            if status not in _BUSY:
                break
        if status == 401:
            raise key_refused(self._http)
        if status in _BUSY:
            raise ServerError(f"{self._http.url} answers {status}.", "Check that the server is up.")
        served = {}
        for name, entry in (answers.listed_models(text) or {}).items():
            self._app.sandbox = entry.get("owned_by") == SANDBOX_OWNER
            # vLLM's `root` is a repository or a folder, whose parents may differ between machines.
            root = str(entry.get("root") or "").rstrip("/").rpartition("/")[2]
            served[name] = where_it_runs(self._app.sandbox) | ({"root": root} if root else {})
        return served

    def default_among(self, served: dict[str, Identity]) -> str:
        if len(served) != 1:
            raise UsageError(
                f"Some rows name no model, and the server lists {len(served)}.",
                f"Check --url, or name one with --model. {', '.join(served)[:300]}".strip(),
            )
        return next(iter(served))

    @contextlib.contextmanager
    def servers(self, rows: int) -> Iterator[Sequence[Server]]:
        if rows:
            self._meter.start(self._price)
        yield [Server(self._http.url, is_kept=False, http=self._http)]

    def dollars(self) -> dict[str, float | None]:
        return self._meter.dollars()
