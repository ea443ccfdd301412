"""The step that puts a model's files on the VM, at one commit."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import download as downloads
from .hub import Hub, Listing, RemoteFile
from .keep_weights import note_source, vouch_for
from .layout import bucket_folder, locked, read_json, weights_folder, write_json
from .machine import as_root, available_memory, succeeds
from .model_files import (
    INDEX,
    MODULE_WEIGHTS,
    MODULES,
    WEIGHTS,
    beside_config,
    choose_files,
    extra_weights,
    missing_parts,
    module_folders,
)
from .protocol import AgentError, Json, StepSpec, TaskResult, fingerprint
from .storage import DRAFT_PREFIX, Folder, cache_warning
from .tasks import Task
from .units import GIB, fraction, in_units
from .weights_cache import BucketCopy, Fetched, Manifest
from .worker import Worker

_ROOM_FOR_INSTALL = 35 * GIB  # an image or an environment that is still arriving
_ROOM_FOR_CACHES = 10 * GIB


def download(worker: Worker, step: StepSpec) -> TaskResult:
    """Fetch a Hub model: from its copy in `cache.bucket` if there is a sound one, or else from the Hub."""
    params = step["params"]
    hints = step["hints"]
    endpoint = worker.env.get("HF_ENDPOINT") or hints["endpoint"]
    hub = Hub(endpoint, params["repo"], worker.env.get("HF_TOKEN"))
    commit = hints.get("commit") or hub.commit(params["revision"] or "main")
    folder = parent_folder(worker, params.get("into")) / weights_folder(
        params["repo"], commit, params["format"]
    )
    name = f"{params['repo']}@{commit[:8]}"
    hub_id = fingerprint(endpoint.rstrip("/"))
    problem = None
    damaged: dict[str, str] = {}
    if bucket := hints.get("bucket"):
        copy = BucketCopy(bucket, params["repo"], commit, params["format"], hub_id)
        try:
            if manifest := _from_the_copy(worker, copy, folder):
                note_source(worker.task, Fetched(manifest, hub_id, bucket))
                return _result(folder, commit, manifest, f"{name} from {bucket}")
        except (AgentError, OSError) as error:
            problem = cache_warning(error)
            damaged = copy.damaged
            worker.log.line(f"{problem} Trying the Hub.")
    try:
        manifest, already_there, is_all = _from_the_hub(worker, hub, commit, params, folder)
    except AgentError as error:
        if problem:
            error.args = (f"{error} The bucket was tried first. {problem}",)
        raise
    fetched = Fetched(manifest, hub_id, damaged=damaged)
    note_source(worker.task, vouch_for(fetched, folder, already_there) if is_all else None)
    result = _result(folder, commit, manifest, name)
    if problem:
        result["warning"] = f"{problem} The weights come from the Hub. {result.get('warning', '')}".strip()
    return result


def _from_the_copy(worker: Worker, copy: BucketCopy, folder: Path) -> Manifest | None:
    if not (manifest := copy.find()):
        return None
    files = manifest.files
    total = sum(file.size for file in files)
    worker.log.line(f"{copy.url}: {len(files)} files, {in_units(total)}, into {folder}")

    def report(done: int) -> None:
        worker.progress(f"{fraction(done, total)}, from the bucket")

    fetch_into(worker, folder, files, lambda: copy.fetch(files, folder, report))
    return manifest


def _from_the_hub(
    worker: Worker, hub: Hub, commit: str, params: Json, folder: Path
) -> tuple[Manifest, set[str], bool]:
    """Return what is now in the folder, which of it was there already, and whether that is all.

    A read-only disk may lack some.
    """
    listing = hub.listing(commit)
    modules = _read_modules(hub, commit, listing)
    found = _in_unlisted_modules(hub, commit, listing, modules)
    listed = [*listing.files, *found]
    main = choose_files(listed, params["format"], lambda: hub.read_json(commit, INDEX))
    extra = extra_weights(listed, main, modules)
    files = _files_to_require(folder, [*main, *extra], optional=[*found, *extra])
    total = sum(file.size for file in files)
    worker.log.line(f"{params['repo']} at {commit}: {len(files)} files, {in_units(total)}, into {folder}")

    def report(done: int) -> None:
        seconds = hub.throttled_seconds
        waiting = f", waiting {seconds} s for the Hub's rate limit" if seconds else ""
        worker.progress(fraction(done, total) + waiting)

    def fetch() -> None:
        downloads.discard_drafts(folder, files, DRAFT_PREFIX)  # the bucket's, whose room is needed
        downloads.fetch(hub, commit, files, folder, report)

    already_there = {file.path for file in files if downloads.is_complete(folder, file)}
    fetch_into(worker, folder, files, fetch)
    manifest = Manifest(files, bool(found or extra), listing.unlisted_folders)
    return manifest, already_there, files == [*main, *extra]


def _result(folder: Path, commit: str, manifest: Manifest, name: str) -> TaskResult:
    total = sum(file.size for file in manifest.files)
    place = " in memory" if os.path.ismount(folder) else ""
    unlisted = ", ".join(f"{path}/" for path in manifest.unlisted_folders if not (folder / path).exists())
    lacking = f", without {unlisted} (not listed by the Hub)" if unlisted else ""
    return {
        **describe(folder),
        "commit": commit,
        "made": [str(folder / file.path) for file in manifest.files],
        "has_parts": manifest.has_parts,
        "summary": f"{name}, {in_units(total)}{place}{lacking}",
    }


def _read_modules(hub: Hub, commit: str, listing: Listing) -> Any:
    """Return the parsed modules.json, or None if there is no readable one."""
    for file in listing.files:
        if file.path == MODULES:
            with contextlib.suppress(ValueError):
                return json.loads(hub.read_bytes(commit, file))
    return None


def _in_unlisted_modules(hub: Hub, commit: str, listing: Listing, modules: Any) -> list[RemoteFile]:
    """Return the files that vLLM reads in module folders which a mirror does not list, asked for by name."""
    unlisted = tuple(f"{folder}/" for folder in listing.unlisted_folders)
    folders = [folder for folder in module_folders(modules) if f"{folder}/".startswith(unlisted)]
    paths = [f"{folder}/{name}" for folder in folders for name in ("config.json", *MODULE_WEIGHTS)]
    return [file for path in paths if (file := hub.find(commit, path))]


def copy_from_bucket(worker: Worker, step: StepSpec) -> TaskResult:
    params = step["params"]
    bucket = Folder(params["url"])
    listed = {name: item for name, item in bucket.list().items() if name and not name.endswith("/")}
    folder = parent_folder(worker, params["into"]) / bucket_folder(params["url"])

    if not listed:
        raise AgentError(f"There are no files in {params['url']}.", "Check serve.model.")

    def read(name: str) -> Any:
        bucket.download(listed[name], worker.task.folder / name)
        return read_json(worker.task.folder / name, {})

    objects = [RemoteFile(name, int(item["size"]), None) for name, item in listed.items()]
    main = choose_files(objects, params["format"], lambda: read(INDEX))
    extra = extra_weights(objects, main, read(MODULES) if MODULES in listed else None)
    files = _files_to_require(folder, [*main, *extra], optional=extra)
    total = sum(file.size for file in files)
    stamp = folder / ".tpuctl-objects.json"
    versions = {
        file.path: [listed[file.path].get(key) for key in ("generation", "md5Hash")] for file in files
    }

    def copy_all() -> None:
        held = read_json(stamp, {})
        for name in set(held) - set(versions):  # the loader reads every .safetensors in a folder
            (folder / name).unlink(missing_ok=True)
        changed = [name for name in versions if held.get(name) != versions[name]]
        downloads.remove_outdated([bucket.download_of(listed[name], folder / name) for name in changed])
        # A file appears only when it is whole, so from here on the stamp is true of each that is there.
        write_json(stamp, versions)
        wanted = {folder / name: listed[name] for name in versions if not (folder / name).exists()}
        there = total - sum(int(item["size"]) for item in wanted.values())
        bucket.download_all(wanted, lambda done: worker.progress(fraction(there + done, total)))

    fetch_into(worker, folder, files, copy_all, is_current=read_json(stamp, {}) == versions)
    return {
        **describe(folder),
        "made": [str(folder / file.path) for file in files],
        "has_parts": bool(extra),
        "summary": f"{params['url']}, {in_units(total)}",
    }


def _files_to_require(folder: Path, files: list[RemoteFile], optional: list[RemoteFile]) -> list[RemoteFile]:
    """Return `files`, less the `optional` ones that a folder on a read-only disk lacks."""
    lacking = [file for file in optional if not downloads.is_complete(folder, file)]
    if not lacking or _make_writable(folder):
        return files
    return [file for file in files if file not in lacking]


def fetch_into(
    worker: Worker, folder: Path, files: list[RemoteFile], fetch: Callable[[], None], is_current: bool = True
) -> None:
    """Make room and call `fetch`. A read-only folder is accepted if it has all the files already."""
    whole = all(downloads.is_complete(folder, file) for file in files)
    if not ((whole and is_current) or _make_writable(folder)):
        raise AgentError(
            f"Cannot write to {folder} on the VM.",
            "Change or remove serve.download_dir or cache.weights, "
            "or make the folder writable in install.setup.host.",
        )
    if os.access(folder, os.W_OK):
        with locked(worker.layout.models / f"{folder.name}.lock"):
            with locked(worker.layout.models / "room.lock"):
                _make_room(worker, folder, sum(file.size for file in files))
            fetch()


def _make_writable(folder: Path) -> bool:
    """Try to make the model's folder writable, and return whether it is. Its parents may be others'."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK) and succeeds(as_root(["mkdir", "-p", str(folder)])):
        succeeds(as_root(["chown", "-R", f"{os.getuid()}:{os.getgid()}", str(folder)]))
    return folder.is_dir() and os.access(folder, os.W_OK)


def find(worker: Worker, step: StepSpec) -> TaskResult:
    path = Path(step["params"]["path"])
    if not path.exists():
        raise AgentError(
            f"There is no {path} on the VM.",
            f"Put it there with install.files or install.setup.host. For a folder of your own machine, write file://{path}",
        )
    summary = "none" if str(path) == os.devnull else str(path)  # which stands for an adapter in the sandbox
    return {**describe(path), "made": [str(path)], "summary": summary}


def parent_folder(worker: Worker, chosen: str | None) -> Path:
    return Path(chosen).expanduser() if chosen else worker.layout.models


def describe(path: Path) -> TaskResult:
    is_folder = path.is_dir()
    files = [file for file in path.iterdir() if file.name.endswith(WEIGHTS)] if is_folder else [path]
    described: TaskResult = {
        "path": str(path),
        "config": read_json(path / "config.json", None) if is_folder else None,
        "beside_config": beside_config(path),
        "weight_bytes": sum(file.stat().st_size for file in files),
    }
    if missing := missing_parts(path):
        effect = "vLLM starts without them, and its vectors or scores may then be wrong."
        described["warning"] = f"{path} on the VM lacks {', '.join(missing)}. {effect}"
    return described


def _make_room(worker: Worker, folder: Path, total: int) -> None:
    """Keep the weights on the boot disk if they fit there, or else mount a tmpfs over their folder."""
    needed = total - sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())
    others = [task.state() for task in Task.all(worker.layout, "steps") if task.name != worker.task.name]
    promised = sum(state.get("disk_bytes", 0) for state in others if state["status"] == "running")
    free = shutil.disk_usage(folder).free - promised
    installing = Task(worker.layout, "steps", "install").state()["status"] == "running"
    reserve = _ROOM_FOR_CACHES + (_ROOM_FOR_INSTALL if installing else 0)
    if folder.stat().st_dev != worker.layout.root.stat().st_dev:  # not where the install goes
        reserve = 0
    if needed <= 0 or os.path.ismount(folder) or needed + reserve <= free:
        worker.task.update({"disk_bytes": 0 if os.path.ismount(folder) else max(needed, 0)})
        return
    size = total + GIB
    options = f"size={size},uid={os.getuid()},gid={os.getgid()},mode=0755"
    if size < available_memory() * 0.8 and succeeds(
        as_root(["mount", "-t", "tmpfs", "-o", options, "tpuctl", str(folder)])
    ):
        write_json(worker.layout.mounts, [*read_json(worker.layout.mounts, []), str(folder)])
        return
    if needed > free:
        raise AgentError(
            f"The weights need {in_units(needed)}. The disk has {in_units(free)} free, "
            "and memory cannot be used.",
            f"Remove other models from {folder.parent}, or use a larger TPU, which has more memory.",
            cause="disk_full",
        )
