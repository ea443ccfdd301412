"""Reading a plan's local folders and, with `cache.bucket`, storing them there before any TPU bills."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from tpuctl import key_files
from tpuctl.agent.protocol import Files, fingerprint
from tpuctl.app.app import App
from tpuctl.cloud.provider import Buckets, Target, Upload
from tpuctl.deployment.serving.sender import upload_progress
from tpuctl.errors import AccessError, RecipeError, TpuctlError
from tpuctl.events import Step, step
from tpuctl.plan import host_plan, own_folders
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight.model_folder import LocalFolder, unreadable
from tpuctl.preflight.needed_files import needed_files, some_of
from tpuctl.recipe.serve import Server
from tpuctl.state import digests
from tpuctl.state.files import write_atomically


def with_folders(app: App, plan: Plan, target: Target) -> Plan:
    """Return the plan with each local folder's files pinned."""
    resolved = Resolved(plan)
    bucket = plan.effective.cache.bucket and f"{plan.effective.cache.bucket}/uploads"
    for entry in own_folders.in_recipe(resolved):
        before = own_folders.snapshot_of(resolved, entry)
        if own_folders.is_read_here(resolved, entry):
            with step(app.emit, "upload", f"{'Upload' if bucket else 'Read'} {entry.served_name}") as line:
                files = _read(resolved, entry, line)
                changed = _changed_names(before["files"] if before else {}, files)
                line.outcome = f"{len(files)} files"
                line.changed = bool(changed)
                if bucket:
                    _store(app, app.context.cloud(target).buckets(), Path(entry.label), files, bucket, line)
            if before and changed:
                app.say(f"{entry.label} has changed: {some_of(changed)}.")
            own_folders.keep(resolved, entry, files, bucket)
        elif not before:
            raise RecipeError(f"{entry.label} was never sent from this machine.", "Give it in a recipe file.")
        elif own_folders.is_in_the_file(resolved, entry):
            app.warn(f"There is no folder {entry.label} here, so the version that was sent before stays.")
    return resolved.freeze()


def _changed_names(before: Files, now: Files) -> list[str]:
    return sorted(name for name in {*before, *now} if tuple(before.get(name, ())) != tuple(now.get(name, ())))


def _read(resolved: Resolved, entry: Server, line: Step) -> Files:
    folder = LocalFolder(entry.label)
    files: Files = {}
    names = needed_files(folder, host_plan.weights_format(resolved, entry))
    for number, name in enumerate(names, start=1):
        path = folder.path / name
        line.progress(f"checksum {number} of {len(names)}")
        try:
            if key_files.has_such_a_name(name) or key_files.holds_one(path):
                raise RecipeError(
                    f"{path} seems to hold a key or a token, and the model needs that file.",
                    "Take the key out of it. Nothing of that folder was sent.",
                )
            files[name] = (folder.sizes[name], digests.sha256_of(path))
        except OSError as error:
            raise unreadable(error) from None
    return files


def _store(app: App, buckets: Buckets, folder: Path, files: Files, url: str, line: Step) -> None:
    """Upload each file that the bucket lacks, under its checksum."""
    try:
        with FileLock(digests.folder() / f"{fingerprint(str(folder), url)}.lock"):  # a second command waits
            held = buckets.sizes(url)
            lacking = {digest: name for name, (size, digest) in files.items() if held.get(digest) != size}
            sizes = {digest: files[name][0] for digest, name in lacking.items()}
            _upload(
                app, buckets, {digest: folder / name for digest, name in lacking.items()}, sizes, url, line
            )
    except OSError as error:
        raise unreadable(error) from None
    except TpuctlError as error:
        error.message = f"Cannot upload {folder} to {url}. {error.message}"
        if isinstance(error, AccessError) and not error.hint:
            error.hint = "Your own account needs roles/storage.objectUser on cache.bucket."
        raise
    line.changed = bool(lacking)
    line.outcome = f"{len(lacking)} of {len(files)} files to {url}" if lacking else f"in {url}"


def _upload(
    app: App, buckets: Buckets, paths: Mapping[str, Path], sizes: Mapping[str, int], url: str, line: Step
) -> None:
    clock = app.context.clock
    began = clock.monotonic()
    done = 0

    def progress(stored: int) -> None:
        line.progress(upload_progress(done + stored, sum(sizes.values()), clock.monotonic() - began))

    for digest, path in paths.items():
        note = digests.folder() / f"{fingerprint(url, digest)}.session"
        session = note.read_text() if note.exists() else None
        progress(0)
        try:
            buckets.upload(
                Upload(path, digest, f"{url}/{digest}", session), functools.partial(_keep, note), progress
            )
        except RecipeError:  # Google has refused what the session holds
            note.unlink(missing_ok=True)
            raise
        note.unlink(missing_ok=True)
        done += sizes[digest]


def _keep(note: Path, session: str) -> None:
    with contextlib.suppress(OSError):  # it only saves time
        write_atomically(note, session.encode())
