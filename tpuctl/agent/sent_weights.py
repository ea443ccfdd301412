"""The step that puts a folder of the user's machine on the VM. Only files that no version here has are sent.

Each version has a folder of its own, so a server never sees its files change.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path

from . import weights
from .blobs import checksum
from .download import is_complete
from .file_tree import link_or_copy
from .hub import RemoteFile
from .layout import read_json, sent_folder, sync, write_json
from .model_files import is_inside
from .protocol import AgentError, Files, StepSpec, TaskResult, fingerprint
from .storage import Folder, cache_warning
from .units import fraction, in_units
from .worker import Worker

_LIST = ".tpuctl-files.json"
_INCOMING = ".tpuctl-incoming"
_SILENT_SECONDS = 600  # after which the step gives up, so that `limits.idle` can end the TPU


def receive(worker: Worker, step: StepSpec) -> TaskResult:
    params = step["params"]
    files: Files = params["files"]
    if not all(map(is_inside, files)):
        raise AgentError("A model's file leads outside its folder.")
    version = fingerprint(files)
    folder = weights.parent_folder(worker, params["into"]) / sent_folder(params["name"], version)
    listed = [RemoteFile(name, size, digest) for name, (size, digest) in files.items()]
    others = [
        one for one in folder.parent.glob(sent_folder(params["name"], "?" * len(version))) if one != folder
    ]
    sent = 0
    problem = ""

    def fetch() -> None:
        nonlocal sent, problem
        write_json(folder / _LIST, files)
        (folder / _INCOMING).mkdir(exist_ok=True)
        _take_from(others, folder, listed)
        if bucket := step["hints"].get("bucket"):
            problem = _download(worker, Folder(bucket), folder, listed)
        sent = _await_the_rest(worker, folder, listed)
        shutil.rmtree(folder / _INCOMING)

    _remove_old_versions(worker, folder, others)
    weights.fetch_into(worker, folder, listed, fetch)
    total = in_units(sum(file.size for file in listed))
    amount = in_units(sent) if sent >> 20 else "under 1 MiB"
    share = f", of which {amount} sent" if sent else ""
    result: TaskResult = {
        **weights.describe(folder),
        "made": [str(folder / name) for name in files],
        "summary": f"{params['name']}, {total}{share}",
    }
    if problem:
        result["warning"] = f"{problem} The weights came from this machine."
    return result


def _lacking(folder: Path, listed: list[RemoteFile]) -> dict[str, int]:
    """Return the sizes by checksum. A file appears only once it has been verified."""
    return {str(file.sha256): file.size for file in listed if not is_complete(folder, file)}


def _place(source: Path, digest: str, folder: Path, listed: list[RemoteFile]) -> None:
    draft = folder / _INCOMING / "draft"
    for file in listed:
        if file.sha256 == digest:
            (folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            link_or_copy(source, draft)
            sync(draft)
            os.replace(draft, folder / file.path)


def _take_from(others: list[Path], folder: Path, listed: list[RemoteFile]) -> None:
    lacking = _lacking(folder, listed)
    for other in others:
        for name, (size, digest) in read_json(other / _LIST, {}).items():
            if digest in lacking and is_complete(other, RemoteFile(name, size, digest)):
                _place(other / name, digest, folder, listed)
                del lacking[digest]
        for part in other.glob(f"{_INCOMING}/*"):
            if part.name in lacking and not (folder / _INCOMING / part.name).exists():
                with contextlib.suppress(OSError):
                    part.rename(folder / _INCOMING / part.name)


def _download(worker: Worker, bucket: Folder, folder: Path, listed: list[RemoteFile]) -> str:
    """Fetch what is lacking from the bucket. Return what went wrong, if anything."""
    if not (lacking := _lacking(folder, listed)):
        return ""
    total = sum(lacking.values())
    try:
        objects = bucket.list()
        if not lacking.keys() <= objects.keys():
            raise AgentError(f"{bucket.url} no longer has all of the model's files.")
        items = {folder / _INCOMING / digest: objects[digest] for digest in lacking}
        bucket.download_all(items, lambda done: worker.progress(f"{fraction(done, total)}, from the bucket"))
    except AgentError as error:
        worker.log.line(cache_warning(error))
        return cache_warning(error)
    return ""


def _await_the_rest(worker: Worker, folder: Path, listed: list[RemoteFile]) -> int:
    """Verify each file that arrives, and give it its name. Return how many bytes tpuctl had to send."""
    incoming = folder / _INCOMING
    heard_at = time.monotonic()
    awaited = arrived = None
    sent = None
    while lacking := _lacking(folder, listed):
        for digest in lacking:
            (incoming / digest).touch(0o644)
        sizes = {digest: (incoming / digest).stat().st_size for digest in lacking}
        short = {digest: size for digest, size in lacking.items() if sizes[digest] < size}
        sent = sum(size - sizes[digest] for digest, size in short.items()) if sent is None else sent
        if short != awaited:
            awaited = short
            worker.task.update({"awaits": {"folder": str(incoming), "sizes": short} if short else None})
            worker.progress("waiting for the upload" if short else "verifying")
        for digest in lacking.keys() - short.keys():
            _accept(incoming / digest, folder, listed)
        if sizes != arrived:
            arrived = sizes
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > _SILENT_SECONDS:
            raise AgentError("The upload of the weights has stopped.", "`tpuctl up <id>` goes on with it.")
        time.sleep(0.1 if short else 0)
    return sent or 0


def _accept(part: Path, folder: Path, listed: list[RemoteFile]) -> None:
    try:
        if checksum(part).hex() != part.name:
            name = next(file.path for file in listed if file.sha256 == part.name)
            raise AgentError(
                f"{name} arrived damaged, or changed while it was being sent.",
                "To send it anew, run `up` with the recipe's file.",
            )
        _place(part, part.name, folder, listed)
    except AgentError:
        part.unlink()
        raise
    part.unlink()


def _remove_old_versions(worker: Worker, folder: Path, others: list[Path]) -> None:
    """Remove what this step made before, but for the last version and any that a server was started on."""
    history = worker.layout.root / f"{worker.task.name}.versions.json"
    earlier = [one for one in read_json(history, []) if one != str(folder)]
    in_use = "".join(spec.read_text() for spec in worker.layout.root.glob("*/*/spec.json"))
    in_use += "".join(state.read_text() for state in worker.layout.root.glob("steps/*/state.json"))
    kept = [one for one in earlier if one == earlier[-1] or Path(one).name in in_use]
    for one in others:
        if str(one) in earlier and str(one) not in kept:
            shutil.rmtree(one, ignore_errors=True)
    write_json(history, [*kept, str(folder)])
