"""Reading a model's files where they lie, with no download: on this machine, in a bucket or on the Hub."""

import codecs
import functools
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tpuctl.cloud.failures import NotFoundError
from tpuctl.cloud.provider import Buckets
from tpuctl.errors import CloudUnavailableError, RecipeError

Shapes = dict[str, list[int]]  # by the tensor's name
_LONGEST_JSON = 100_000_000  # which is also the limit of a safetensors header
_MOST_FILES = 20_000
_DEEPEST = 2
_OF_A_MODEL = (".safetensors", ".bin", ".json")
_LFS_POINTER = b"version https://git-lfs"
_LONGEST_POINTER = 200
_COPY_AGAIN = "Copy or save it again."
_HUB_SECONDS = 10


class UnusableError(RecipeError):
    """The folder's files cannot be served."""


class NoHeaderError(UnusableError):
    """A .safetensors file does not start as one does."""


class ModelFolder(ABC):
    """A fault in a file raises UnusableError. Any other TpuctlError means that it was out of reach."""

    label: str

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The size of each file, by its path within the folder."""

    @abstractmethod
    def read(self, name: str, length: int) -> bytes:
        """Return at most so many bytes from the start of a file."""

    def text(self, name: str) -> str | None:
        return self.read(name, _LONGEST_JSON).decode(errors="replace") if self.sizes.get(name) else None

    def json(self, name: str) -> Any:
        """Return a parsed file, or None if there is none."""
        if name not in self.sizes:
            return None
        data = self.read(name, _LONGEST_JSON)
        self._require_content(name, data)
        if data.startswith(codecs.BOM_UTF8):
            raise UnusableError(
                f"{self.label}/{name} starts with a byte order mark, which vLLM cannot read.",
                "Save it as UTF-8 with no BOM.",
            )
        try:
            return json.loads(data.decode())
        except (ValueError, RecursionError) as error:
            raise UnusableError(
                f"{self.label}/{name} cannot be read: {error}.", "It must be JSON, in UTF-8."
            ) from None

    def chat_template(self) -> str | None:
        """Return the text of its chat templates, if it has any."""
        if text := self.text("chat_template.jinja"):
            return text
        for config in map(self.json, ("chat_template.json", "tokenizer_config.json")):
            if isinstance(config, dict) and config.get("chat_template"):
                return str(config["chat_template"])
        return None

    def shapes(self, names: Iterable[str]) -> Shapes:
        """Return the tensors of these safetensors files, each of which must be whole."""
        with ThreadPoolExecutor(8) as pool:
            return {
                name: shape for found in pool.map(self._shapes_in, names) for name, shape in found.items()
            }

    def require_fetched(self, names: Iterable[str]) -> None:
        """Raise if any of these files is only a Git LFS pointer."""
        for name in names:
            if self.sizes[name] < _LONGEST_POINTER:
                self._require_content(name, self.read(name, len(_LFS_POINTER)))

    def _shapes_in(self, name: str) -> Shapes:
        start = self.read(name, 64)
        self._require_content(name, start)
        header_end = 8 + int.from_bytes(start[:8], "little")
        try:
            header = json.loads(self.read(name, header_end)[8:] if header_end <= _LONGEST_JSON else b"")
            tensors = {key: value for key, value in header.items() if key != "__metadata__"}
            size = header_end + max((int(one["data_offsets"][1]) for one in tensors.values()), default=0)
            shapes = {key: list(map(int, one["shape"])) for key, one in tensors.items()}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise NoHeaderError(f"{self.label}/{name} is not a safetensors file.", _COPY_AGAIN) from None
        if size != self.sizes[name]:
            raise UnusableError(
                f"{self.label}/{name} has {self.sizes[name]:,} bytes, and its header says {size:,}.",
                f"It is cut short, or is still being written. {_COPY_AGAIN}",
            )
        return shapes

    def _require_content(self, name: str, start: bytes) -> None:
        if start.startswith(_LFS_POINTER):
            raise UnusableError(
                f"{self.label}/{name} is only a Git LFS pointer.", "Fetch the files with `git lfs pull`."
            )


def count_parameters(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


class LocalFolder(ModelFolder):
    def __init__(self, path: str) -> None:
        self.label = path
        self.path = Path(path)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Links are followed, as in a Hub cache. Hidden files, and what lies deep, are no model's."""
        if not os.path.isdir(self.path):
            if os.path.isfile(self.path):
                raise UnusableError(f"{self.path} is a file.", "Name the folder that holds the model.")
            raise UnusableError(
                f"There is no folder {self.path}.", "In a recipe, ./ and ../ start from the recipe's folder."
            )
        found: dict[str, int] = {}
        folders = [self.path]
        for folder in folders:
            try:
                for path in (path for path in folder.iterdir() if not path.name.startswith(".")):
                    name = path.relative_to(self.path)
                    if path.is_file():
                        found[str(name)] = path.stat().st_size
                    elif folder == self.path and path.suffix in _OF_A_MODEL and not path.exists():
                        raise UnusableError(
                            f"{path} is a link to nothing.", "Download or copy the model again."
                        )
                    elif path.is_dir() and len(name.parts) <= _DEEPEST:
                        folders.append(path)
                    if len(found) + len(folders) > _MOST_FILES:
                        raise UnusableError(
                            f"{self.path} holds over {_MOST_FILES:,} files.",
                            "Name a folder that holds only the model.",
                        )
            except OSError as error:
                if folder == self.path:
                    raise unreadable(error) from None
        return found

    def read(self, name: str, length: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                return file.read(min(length, self.sizes[name]))
        except OSError as error:
            raise unreadable(error) from None


def unreadable(error: OSError) -> UnusableError:
    return UnusableError(
        f"Cannot read {error.filename}: {error.strerror}.", "Check the path and its permissions."
    )


class BucketFolder(ModelFolder):
    def __init__(self, url: str, buckets: Buckets) -> None:
        self.label = url
        self._buckets = buckets

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        try:
            return self._buckets.sizes(self.label, _MOST_FILES)
        except NotFoundError:
            return {}

    def read(self, name: str, length: int) -> bytes:
        length = min(length, self.sizes[name])
        return self._buckets.read_start(f"{self.label}/{name}", length) if length else b""


class HubFolder(ModelFolder):
    def __init__(self, repo: str, revision: str | None, token: str | None, endpoint: str) -> None:
        self.label = repo
        self._revision = revision
        self._token = token
        self._endpoint = endpoint

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        from huggingface_hub import HfApi

        try:
            info = HfApi(endpoint=self._endpoint).model_info(
                self.label,
                revision=self._revision,
                timeout=_HUB_SECONDS,
                token=self._token or False,
                files_metadata=True,
            )
        except Exception as error:  # the HTTP library's own, which change with the Hub client's version
            raise self._out_of_reach(error) from error
        return {file.rfilename: file.size or 0 for file in info.siblings or []}

    def read(self, name: str, length: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status

        url = hf_hub_url(self.label, name, revision=self._revision, endpoint=self._endpoint)
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        if length < self.sizes[name]:
            headers["Range"] = f"bytes=0-{length - 1}"
        data = bytearray()
        try:
            with get_session().stream(
                "GET", url, headers=headers, timeout=_HUB_SECONDS, follow_redirects=True
            ) as reply:
                hf_raise_for_status(reply)
                for block in reply.iter_bytes():
                    data += block
                    if len(data) >= length:  # a mirror may ignore the range
                        break
        except Exception as error:
            raise self._out_of_reach(error) from error
        return bytes(data[:length])

    def _out_of_reach(self, error: Exception) -> CloudUnavailableError:
        return CloudUnavailableError(f"The Hub did not give its files ({type(error).__name__}).")
