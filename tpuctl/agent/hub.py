"""The little of the Hugging Face Hub's HTTP API that a download needs.

The agent has no packages, and so can fetch weights while the install is still running.
"""

import http.client
import json
import random
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit

from .protocol import AgentError, Json

T = TypeVar("T")
_TRIES = 8
_TIMEOUT = 60


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    sha256: str | None


@dataclass(frozen=True)
class Listing:
    files: list[RemoteFile]
    unlisted_folders: list[str]


class _NotFound(AgentError):
    pass


class _KeepTokenHome(urllib.request.HTTPRedirectHandler):
    """Large files redirect to a CDN, which must not get the token."""

    def redirect_request(
        self, req: urllib.request.Request, fp: IO[bytes], code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        onward = super().redirect_request(req, fp, code, msg, headers, newurl)
        if onward and urlsplit(newurl)[:2] != urlsplit(req.full_url)[:2]:
            onward.remove_header("Authorization")
        return onward


class Hub:
    def __init__(self, endpoint: str, repo: str, token: str | None) -> None:
        self._endpoint = endpoint.rstrip("/")
        self._repo = repo
        self._token = token
        self._opener = urllib.request.build_opener(_KeepTokenHome)

    def commit(self, revision: str) -> str:
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        info, _ = self._json(f"{self._endpoint}/api/models/{self._repo}/revision/{quote(revision, safe='')}")
        return str(info["sha"])

    def listing(self, commit: str) -> Listing:
        tree = f"{self._endpoint}/api/models/{self._repo}/tree/{commit}"
        unlisted: list[str] = []
        try:
            entries = self._pages(f"{tree}?recursive=true")
        except _NotFound:  # a mirror may list only one folder at a time, and not every folder
            entries, unlisted = self._walk(tree)
        files = [_remote_file(entry) for entry in entries if entry["type"] == "file"]
        return Listing(files, sorted(unlisted))

    def read_json(self, commit: str, path: str) -> Any:
        return self._json(self._file_url(commit, path))[0]

    def read_range(
        self, commit: str, path: str, start: int, end: int, write: Callable[[int, bytes], None]
    ) -> None:
        """Pass bytes `start` up to `end` of a file to `write`, going on where a broken attempt stopped."""
        position = start

        def attempt() -> None:
            nonlocal position
            with self._open(self._file_url(commit, path), f"bytes={position}-{end - 1}") as response:
                unwanted = 0 if response.status == 206 else position  # a mirror may ignore the range
                while position < end:
                    data = response.read(min(1 << 20, unwanted or end - position))
                    if not data:
                        raise http.client.IncompleteRead(b"", end - position)
                    if unwanted:
                        unwanted -= len(data)
                    else:
                        write(position, data)
                        position += len(data)

        self._retry(attempt)

    def _file_url(self, commit: str, path: str) -> str:
        return f"{self._endpoint}/{self._repo}/resolve/{commit}/{quote(path)}"

    def _walk(self, tree: str) -> tuple[list[Json], list[str]]:
        """Every entry, and the folders that could not be listed."""
        entries, unlisted = self._pages(tree), []
        folders = _folders(entries)
        while folders:
            folder = folders.pop()
            try:
                inside = self._pages(f"{tree}/{quote(folder)}")
            except _NotFound:
                unlisted.append(folder)
                continue
            entries += inside
            folders += [path for path in _folders(inside) if path.startswith(f"{folder}/")]
        return entries, unlisted

    def _pages(self, first: str) -> list[Json]:
        entries = []
        url: str | None = first
        while url:
            page, url = self._json(url)
            entries += page
        return entries

    def _json(self, url: str) -> tuple[Any, str | None]:
        def attempt() -> tuple[Any, str | None]:
            with self._open(url) as response:
                link = re.search(r'<([^>]+)>;\s*rel="next"', response.headers.get("Link", ""))
                return json.load(response), urljoin(url, f"?{urlsplit(link[1]).query}") if link else None

        return self._retry(attempt)

    def _open(self, url: str, byte_range: str | None = None) -> http.client.HTTPResponse:
        request = urllib.request.Request(url, headers={"User-Agent": "tpuctl"})
        if byte_range:
            request.add_header("Range", byte_range)
        if token := self._token:
            request.add_header("Authorization", f"Bearer {token}")
        try:
            response: http.client.HTTPResponse = self._opener.open(request, timeout=_TIMEOUT)
        except urllib.error.HTTPError as error:
            if error.code != 401 or not token:
                raise
            self._token = None  # a stale token must not block a public model
            return self._open(url, byte_range)
        return response

    def _retry(self, attempt: Callable[[], T]) -> T:
        for number in range(_TRIES):
            time.sleep(random.uniform(0.5, 1) * min(2**number - 1, 60))
            try:
                return attempt()
            except urllib.error.HTTPError as error:
                if error.code < 500 and error.code not in (408, 429):
                    raise self._refusal(error) from None
                problem: Exception = error
            except (OSError, http.client.HTTPException) as error:
                problem = error
        message = f"The VM cannot download from {self._endpoint}: {problem}."
        if isinstance(problem, urllib.error.HTTPError):
            hint = (
                "The Hub is busy. Run `tpuctl up` again later. "
                "HF_TOKEN under `secrets` raises its rate limit."
            )
            raise AgentError(message, hint, cause="hub_busy")
        hint = (
            "Check the VM's route out: its firewall, Cloud NAT or env.HTTPS_PROXY. `tpuctl up` then resumes."
        )
        raise AgentError(message, hint, cause="no_route")

    def _refusal(self, error: urllib.error.HTTPError) -> AgentError:
        reason = error.headers.get("X-Error-Code") or error.reason
        return (_NotFound if error.code == 404 else AgentError)(
            f"The Hub refused {self._repo}: {error.code} {reason}.",
            "Check serve.model and serve.revision. A gated or private model needs an HF_TOKEN with access.",
            kind="model_access",
            cause="hub_refusal",
        )


def _folders(entries: list[Json]) -> list[str]:
    return [entry["path"] for entry in entries if entry["type"] == "directory"]


def _remote_file(entry: Json) -> RemoteFile:
    # The Hub shows stars for the checksums of a gated model.
    sha256 = re.fullmatch("[0-9a-f]{64}", (entry.get("lfs") or {}).get("oid", ""))
    return RemoteFile(entry["path"], entry["size"], sha256[0] if sha256 else None)
