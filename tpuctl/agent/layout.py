"""Where a deployment's things are on the VM, and how they are read and written."""

import fcntl
import hashlib
import json
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .protocol import VERSION, AgentError

MODELS = ".tpuctl/models"  # in the home folder
_LONGEST_NAME = 255  # bytes


class Layout:
    def __init__(self, deployment: str) -> None:
        self.deployment = deployment
        self.root = Path.home() / ".tpuctl" / deployment
        self.models = Path.home() / MODELS
        self.work = self.root / "work"  # the current folder of set-up scripts and servers
        self.lock = self.root / "lock"  # of the operations that run one at a time
        self.blobs = self.root / "blobs"
        self.uploads = self.root / "uploads"
        self.secrets = self.root / "secrets.json"
        self.surroundings = self.root / "surroundings.json"
        self.recipe = self.root / "recipe.json"
        self.crashes = self.root / "crashes.json"
        self.front = self.root / "front.json"  # the port that the tunnel leads to
        self.routes = self.root / "routes.json"  # the names of the models that it leads to
        self.mounts = self.root / "mounts.json"  # buckets, and memory for weights
        self.frozen = self.root / "requirements.txt"

    def prepare(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.work, self.models):
            folder.mkdir(exist_ok=True)
        written_by = read_json(self.root / "protocol.json", 0)
        if written_by > VERSION:
            raise AgentError("A newer tpuctl set this VM up.", "Upgrade tpuctl on this machine.")
        if written_by < VERSION:
            write_json(self.root / "protocol.json", VERSION)


def deployment_folders(deployment: str) -> list[Path]:
    """Return where a deployment's folder may be, for root, who does not know which user logs in."""
    homes = [Path.home(), *(Path(user.pw_dir) for user in pwd.getpwall()), *Path("/home").glob("*")]
    return [home / ".tpuctl" / deployment for home in homes]


def weights_folder(repo: str, commit: str, load_format: str) -> str:
    """Name a model's folder. Each format has its own, since the JAX loader reads every .safetensors in it."""
    variant = "" if load_format == "auto" else f"-{load_format}"
    return f"{repo.replace('/', '--')}-{commit[:12]}{variant}"


def bucket_folder(url: str) -> str:
    return "gs--" + url.removeprefix("gs://").replace("/", "--")


def sent_folder(name: str, version: str) -> str:
    return f"sent--{name}-{version}"


def read_json(path: Path, default: Any) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # a power cut can leave an empty file
        return default


def draft_for(path: Path) -> Path:
    """Return a path beside `path` that nothing else has, and that is short however long its name is."""
    return path.parent / f".tpuctl-{os.urandom(6).hex()}.part"


def beside(path: Path, prefix: str, suffix: str) -> Path:
    """Return the path with a longer name, the same each time. A digest stands in for one that is too long."""
    name = f"{prefix}{path.name}{suffix}"
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = f"{prefix}{hashlib.sha256(os.fsencode(path.name)).hexdigest()}{suffix}"
    return path.with_name(name)


def write_private(path: Path, text: str, durable: bool = True) -> None:
    """Replace a file in one step. It is never readable by others, not even for a moment."""
    draft = draft_for(path)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
        if durable:
            sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object, durable: bool = True) -> None:
    write_private(path, json.dumps(value), durable)


def sync(path: Path) -> None:
    """Put a file's data on the disk. After a crash, its new name may otherwise be there without the data."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn an OSError into an AgentError, so that a full disk is not retried as a fault of the network."""
    try:
        yield
    except OSError as error:
        raise AgentError(f"Cannot write {target}: {error.strerror}.") from None


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Hold a lock that ends with the last process that has the yielded descriptor."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
