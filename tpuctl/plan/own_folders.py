"""Models and adapters that are folders on a user's machine, and the pin that says what each held.

Any machine can serve a folder from its pin, if the VM or `cache.bucket` has the files. Only the machine
that named it reads it again, or a teammate could choose what this one sends.
"""

import os
from pathlib import Path
from typing import TypedDict

from tpuctl.agent.protocol import Files
from tpuctl.errors import RecipeError
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight.model_folder import unreadable
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state import digests
from tpuctl.state.record import FOLDER_PIN, Record


class Snapshot(TypedDict):
    files: Files
    bucket: str | None  # the folder that has each file under its checksum
    sender: str  # the mark of the machine that read it


def in_recipe(resolved: Resolved) -> list[Server]:
    """Return an entry for each local folder."""
    return list({one.model: one for one in resolved.recipe.models_and_adapters if one.is_local}.values())


def snapshot_of(resolved: Resolved, entry: Server) -> Snapshot | None:
    found: Snapshot | None = resolved.pins.get(FOLDER_PIN + entry.model, entry.model)
    return found


def keep(resolved: Resolved, entry: Server, files: Files, bucket: str | None) -> None:
    snapshot = Snapshot(files=files, bucket=bucket, sender=digests.mark_of(entry.model))
    resolved.pins.replace(FOLDER_PIN + entry.model, entry.model, snapshot)


def is_new(plan: Plan, entry: Server) -> bool:
    before = plan.before
    known = before.requested.models_and_adapters if before and before.has_recipe else []
    return entry.model not in [one.model for one in known]


def is_in_the_file(resolved: Resolved, entry: Server) -> bool:
    names = [one.served_name for one in resolved.recipe.models_and_adapters if one.model == entry.model]
    return any(name in resolved.plan.in_the_file for name in names)


def is_read_here(resolved: Resolved, entry: Server) -> bool:
    """Whether this command takes the folder as it is now, in place of what was pinned."""
    if is_new(resolved.plan, entry):
        return True
    snapshot = snapshot_of(resolved, entry)
    if resolved.plan.keeps_folders:
        return False
    if is_in_the_file(resolved, entry):
        return os.path.isdir(entry.label) or not snapshot
    return bool(snapshot and _is_ours(entry, snapshot) and os.path.isdir(entry.label))


def have_changed(resolved: Resolved) -> bool:
    """Whether a folder that is read here may differ from its pin. No file is read."""
    for entry in in_recipe(resolved):
        snapshot = snapshot_of(resolved, entry)
        files = snapshot["files"].items() if snapshot else []
        is_the_same = files and all(digests.known(Path(entry.label, name)) == file[1] for name, file in files)
        if not is_the_same and is_read_here(resolved, entry):
            return True
    return False


def sources_of(resolved: Resolved, entry: Server) -> dict[str, Path]:
    """Return the pinned files by their checksums. Raise unless this machine still has each as it was."""
    snapshot = snapshot_of(resolved, entry)
    again = "Give it from this machine, in a recipe file. With cache.bucket, no TPU depends on the folder."
    if not (snapshot and _is_ours(entry, snapshot)):
        raise RecipeError(f"{entry.label} is a folder on another machine, and the TPU lacks it.", again)
    found = {}
    for name, (_, digest) in snapshot["files"].items():
        found[digest] = Path(entry.label, name)
        try:
            is_the_same = digests.sha256_of(found[digest]) == digest
        except OSError as error:
            raise unreadable(error) from None
        if not is_the_same:
            raise RecipeError(
                f"{found[digest]} has changed since it was deployed.",
                "To serve the folder as it is now, run `up` with the recipe's file.",
            )
    return found


def require_at_hand(plan: Plan) -> None:
    """Raise if a new TPU could not get a folder's files."""
    resolved = Resolved(plan)
    for entry in in_recipe(resolved):
        snapshot = snapshot_of(resolved, entry)
        try:
            if not (snapshot and snapshot["bucket"]):
                sources_of(resolved, entry)
        except RecipeError as error:
            for number, server in enumerate(resolved.recipe.serve):
                for name in (name for name, source in server.adapters.items() if source == entry.model):
                    error.hint = f"To go on without it: tpuctl up <id> --set serve.{number}.adapters.{name}="
            raise


def require_as_sent(record: Record, entry: Server) -> None:
    """Raise if a folder that is served already holds other files now. A path has one version at a time."""
    resolved = Resolved.of_record(record, record.requested)
    names = [one.served_name for one in record.requested.models_and_adapters if one.model == entry.model]
    if names and (snapshot := snapshot_of(resolved, entry)):
        try:
            sources_of(resolved, entry)
        except RecipeError:
            since = "has changed since" if _is_ours(entry, snapshot) else "was another machine's when"
            raise RecipeError(
                f"{entry.label} {since} it was loaded as {names[0]}.",
                f"Unload {names[0]} first. To serve both versions, copy the new one to another folder.",
            ) from None


def require_our_own(record: Record, recipe: Recipe) -> None:
    """Raise if a new deployment, recalled from this record, would read a folder that a teammate named."""
    recalled = Resolved.of_record(record, recipe)
    for entry in in_recipe(recalled):
        if (snapshot := snapshot_of(recalled, entry)) and not _is_ours(entry, snapshot):
            raise RecipeError(f"{entry.label} is a folder on another machine.", "Give it in a recipe file.")


def _is_ours(entry: Server, snapshot: Snapshot) -> bool:
    is_inside = all(not name.startswith("/") and ".." not in name.split("/") for name in snapshot["files"])
    return is_inside and snapshot["sender"] == digests.mark_of(entry.model)
