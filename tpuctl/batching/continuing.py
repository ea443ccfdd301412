"""Whether a batch may go on in the files that are there."""

import os
from pathlib import Path

from tpuctl.batching.index import Index
from tpuctl.batching.state import BatchState, Identity, StateFolder
from tpuctl.errors import UsageError

_OR_ANEW = "For a new batch, choose another --output."


def output_path(typed: Path, source: Path, option: str) -> Path:
    """Return the real path of a file for results, or raise if it cannot be one."""
    path = Path(os.path.realpath(typed.expanduser()))
    if str(typed) == "-" or (path.exists() and not path.is_file()) or str(path).startswith("/proc/"):
        raise UsageError(
            f"{option} {typed} is not an ordinary file.", "The batch goes on from it, so give a file's name."
        )
    if path.suffix == ".gz":
        raise UsageError(f"{option} is written as plain text.", "Leave out .gz, and compress it afterwards.")
    if path.exists() and source.exists() and path.samefile(source):
        raise UsageError(f"{option} {typed} is the input.", "Choose another file.")
    nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise UsageError(f"Cannot write {typed}.", f"Check {nearest}, or choose another {option}.")
    return path


def state_for(
    folder: StateFolder, index: Index, errors: Path | None, retries: bool
) -> tuple[BatchState, bool]:
    """Return the state to go on from, and whether results were written under it.

    Raise if the files belong to another batch, or to none.
    """
    output = folder.output
    earlier = folder.load()
    earlier_errors = errors_of(folder, earlier) if earlier else None
    errors = errors or earlier_errors or output.with_name(f"{output.stem}.errors{output.suffix}")
    if errors == output:
        raise UsageError("--errors and --output are the same file.", "Give each its own.")
    for path, is_ours, option in ((output, earlier, "output"), (errors, errors == earlier_errors, "errors")):
        if _has_content(path) and not is_ours:
            raise UsageError(
                f"{path} exists, and {folder.path.name} does not show that this batch wrote it.",
                f"It is left as it is. Remove it, or choose another --{option}.",
            )
    state = BatchState(input_digest=index.digest, errors=os.path.relpath(errors, output.parent))
    # Removing the output is how a user starts again.
    if not (earlier and earlier_errors and output.exists()):
        return state, False
    if not (_has_content(output) or (_has_content(earlier_errors) and not retries)):
        state.dollars = earlier.dollars if earlier.input_digest == index.digest else {}
        return state, False
    if earlier.input_digest != index.digest:
        raise UsageError(
            f"{index.path} has changed: it is not the input that {output} answers.",
            f"To go on, put it back as it was. {_OR_ANEW}",
        )
    if errors != earlier_errors and _has_content(earlier_errors):
        raise UsageError(f"This batch's failed rows are in {earlier_errors}.", "Leave out --errors.")
    earlier.errors = state.errors
    return earlier, True


def errors_of(folder: StateFolder, state: BatchState) -> Path:
    return Path(os.path.normpath(folder.output.parent / state.errors))


def take_models(state: BatchState, models: dict[str, Identity], output: Path) -> None:
    """Record the models that rows go to. Raise if the results so far are of others."""
    if state.models and set(state.models) != set(models):
        raise _changed(output, ", ".join(sorted(state.models))[:300], ", ".join(sorted(models))[:300])
    for name, identity in models.items():
        before = state.models.get(name, {})
        for key in before.keys() & identity.keys():
            if before[key] != identity[key]:
                raise _changed(output, before[key], identity[key])
        state.models[name] = before | identity


def _changed(output: Path, before: str, now: str) -> UsageError:
    repository, _, commit = before.partition("@")
    has_moved = commit and now.startswith(f"{repository}@")
    pin = f"To go on with a recipe, add --set serve.revision={commit}. " if has_moved else ""
    return UsageError(f"The model has changed: {output} is from {before}, and this is {now}.", pin + _OR_ANEW)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
