"""Cloud Storage as the user's own account: reading a model's folder, and uploading a file."""

import base64
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import requests

from tpuctl.cloud import answers, calls
from tpuctl.cloud.provider import Upload
from tpuctl.cloud.rest import Rest
from tpuctl.errors import CloudError

_CHUNK_BYTES = 32 << 20  # a multiple of 256 KiB, as Google requires
_SECONDS = 120
_INCOMPLETE = 308
_SESSION_IS_GONE = (404, 410, 499)


class GoogleBuckets:
    def __init__(self, rest: Rest) -> None:
        self._rest = rest

    def sizes(self, url: str, most: int | None = None) -> dict[str, int]:
        bucket, folder = _split(url)
        prefix = folder and f"{folder}/"

        def page(token: str | None) -> dict[str, Any]:
            return self._rest.call(
                "storage", "GET", f"b/{bucket}/o", params={"prefix": prefix, "pageToken": token}
            )

        items = (item for one in answers.pages(page, lambda: None) for item in one.get("items", []))
        found = list(itertools.islice(items, most))
        if len(found) == most:
            raise CloudError(f"It holds over {most:,} files.")
        # The listed size of a packed object is not that of its content.
        if any(item.get("contentEncoding") == "gzip" and "safetensors" in item["name"] for item in found):
            raise CloudError("Its weights are stored with gzip.")
        return {
            item["name"].removeprefix(prefix): int(item["size"])
            for item in found
            if not item["name"].endswith("/")
        }

    def read_start(self, url: str, length: int) -> bytes:
        bucket, name = _split(url)
        address = self._rest.url("storage", f"b/{bucket}/o/{quote(name, safe='')}?alt=media")
        return self._send("GET", address, headers={"Range": f"bytes=0-{length - 1}"}).content

    def upload(
        self, upload: Upload, keep_session: Callable[[str], None], progress: Callable[[int], None]
    ) -> None:
        size = upload.source.stat().st_size
        session = upload.session
        stored = None  # until Google has said
        with upload.source.open("rb") as file:
            while stored != size or not session:
                if not session:
                    session = self._begin(upload, size)
                    keep_session(session)
                    stored = 0
                try:
                    stored = self._send_more(session, file, size, stored)
                except _SessionGone:
                    if session != upload.session:
                        raise CloudError(f"Google has dropped the upload of {upload.source}.") from None
                    session = None
                progress(stored or 0)

    def _begin(self, upload: Upload, size: int) -> str:
        """Open a session. Google makes the object only once all has come, and its checksum is right."""
        bucket, name = _split(upload.url)
        address = self._rest.url("storage", f"b/{bucket}/o").replace("/storage/v1/", "/upload/storage/v1/", 1)
        reply = self._send(
            "POST",
            address,
            params={"uploadType": "resumable", "name": name},
            headers={"X-Upload-Content-Length": str(size)},
            json={"md5Hash": _md5(upload.source, upload.sha256)},
        )
        if "Location" not in reply.headers:
            raise answers.foreign("without an upload's address")
        return reply.headers["Location"]

    def _send_more(self, session: str, file: BinaryIO, size: int, stored: int | None) -> int:
        """Send the next chunk, and return how much Google has. After a failure, that is asked first."""

        def put(start: int, data: bytes) -> int:
            span = f"{start}-{start + len(data) - 1}" if data else "*"
            headers = {"Content-Range": f"bytes {span}/{size}"}
            try:
                reply = self._rest.session.put(
                    session, data, headers=headers, timeout=_SECONDS, allow_redirects=False
                )
            except requests.RequestException as error:  # its text has the address, which lets anyone write
                raise requests.ConnectionError(type(error).__name__) from None
            if reply.status_code in _SESSION_IS_GONE:
                raise _SessionGone
            reply.raise_for_status()
            if reply.status_code != _INCOMPLETE:
                return size
            return int(reply.headers.get("Range", "").rpartition("-")[2] or -1) + 1

        def attempt() -> int:
            nonlocal stored
            start = put(0, b"") if stored is None else stored
            if stored is None and start == size:
                return size
            stored = None
            file.seek(start)
            reached = put(start, file.read(min(_CHUNK_BYTES, size - start)))
            if reached <= start < size:
                raise requests.ConnectionError("nothing of the upload was kept")
            return reached

        rest = self._rest
        return calls.retrying(lambda: calls.once(attempt, rest.login, rest.project), rest.clock)

    def _send(self, method: str, address: str, **how: Any) -> requests.Response:
        rest = self._rest

        def call() -> requests.Response:
            reply: requests.Response = rest.session.request(method, address, timeout=_SECONDS, **how)
            reply.raise_for_status()
            return reply

        return calls.retrying(lambda: calls.once(call, rest.login, rest.project), rest.clock)


class _SessionGone(Exception):
    """Google keeps a session for a week."""


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.removeprefix("gs://").partition("/")
    return bucket, name


def _md5(source: Path, sha256: str) -> str:
    """Return the checksum that Google verifies, of the very bytes that have this SHA-256."""
    digests = hashlib.md5(usedforsecurity=False), hashlib.sha256()
    with source.open("rb") as file:
        while block := file.read(1 << 22):
            for digest in digests:
                digest.update(block)
    if digests[1].hexdigest() != sha256:
        raise CloudError(f"{source} changed while it was being sent.", "Run this again once it is written.")
    return base64.b64encode(digests[0].digest()).decode()
