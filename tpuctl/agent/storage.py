"""The little of Cloud Storage's JSON API that copying files needs, as the VM's service account."""

import base64
import hashlib
import http.client
import json
import os
import shutil
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

from . import google_cloud
from .protocol import AgentError, Json

T = TypeVar("T")
_TRIES = 4
_TIMEOUT = 120


class Folder:
    """A prefix in a bucket, given as gs://bucket/prefix."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("gs://").partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""
        api = os.environ.get(
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "https://storage.googleapis.com/storage/v1"
        )
        self._root = api.rstrip("/").removesuffix("/storage/v1")

    def list(self) -> dict[str, Json]:
        found: dict[str, Json] = {}
        query = {"prefix": self._prefix}
        while True:
            page = self._call(f"storage/v1/b/{self._bucket}/o?{urlencode(query)}", json.load)
            found |= {item["name"].removeprefix(self._prefix): item for item in page.get("items", [])}
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def download(self, item: Json, target: Path) -> None:
        """The file appears whole or not at all."""
        draft = target.with_name(f".{target.name}.part")

        def save(reply: IO[bytes]) -> None:
            with draft.open("wb") as file:
                shutil.copyfileobj(reply, file)
            if draft.stat().st_size != int(item["size"]) or item.get("md5Hash") not in (None, _md5(draft)):
                raise http.client.HTTPException(f"{item['name']} arrived damaged")

        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._call(f"storage/v1/b/{self._bucket}/o/{quote(item['name'], safe='')}?alt=media", save)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def upload(self, source: Path, name: str, replace: bool) -> None:
        query = {
            "uploadType": "media",
            "name": self._prefix + name,
            **({} if replace else {"ifGenerationMatch": "0"}),
        }
        self._call(f"upload/storage/v1/b/{self._bucket}/o?{urlencode(query)}", json.load, source)

    def _call(self, path: str, read: Callable[[IO[bytes]], Any], source: Path | None = None) -> Any:
        for number in range(_TRIES):
            time.sleep(2**number - 1)
            try:
                return self._once(f"{self._root}/{path}", read, source)
            except urllib.error.HTTPError as refusal:
                if refusal.code == 412:  # another TPU has just written the same
                    return None
                problem: Exception = refusal
                if refusal.code < 500 and refusal.code not in (408, 429):
                    break
            except (OSError, ValueError, http.client.HTTPException, google_cloud.Unreadable) as error:
                problem = error
        raise AgentError(
            f"The VM cannot use {self.url}: {problem}.",
            "The bucket must exist, and the VM's service account needs roles/storage.objectUser on it.",
        )

    def _once(self, url: str, read: Callable[[IO[bytes]], T], source: Path | None) -> T:
        headers = {"Authorization": f"Bearer {google_cloud.token()}"}
        with open(source or os.devnull, "rb") as content:
            if source:
                headers |= {
                    "Content-Type": "application/octet-stream",
                    "Content-Length": str(source.stat().st_size),
                }
            request = urllib.request.Request(url, content if source else None, headers)
            with google_cloud.opener_for(url).open(request, timeout=_TIMEOUT) as reply:
                return read(reply)


def _md5(path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return base64.b64encode(digest.digest()).decode()
