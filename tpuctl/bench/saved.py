"""The benchmarks that this user has saved, from which estimates learn."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from tpuctl import paths
from tpuctl.bench.result import Result, load
from tpuctl.errors import UsageError

_LATEST = 200


def _index() -> Path:
    return paths.home() / "benchmarks.jsonl"


def remember(path: Path, result: Result) -> None:
    if not result.sandbox and result.source != "url":
        with contextlib.suppress(OSError):
            _index().parent.mkdir(parents=True, exist_ok=True)
            with _index().open("a") as index:
                index.write(json.dumps(str(path.absolute())) + "\n")


def find(named: Sequence[Path]) -> dict[Path, Result]:
    """Return the named files and those in named folders. With none, all that were saved or lie here."""
    found = {path.resolve(): load(path) for path in named if not path.is_dir()}
    if named:
        others = [path for folder in named for path in sorted(folder.glob("*.json"))]
    else:
        others = [*_remembered(), *sorted(Path().glob("bench-*.json"))]
    for path in list(dict.fromkeys(path.resolve() for path in others))[-_LATEST:]:
        with contextlib.suppress(UsageError):
            found[path] = load(path)
    return found


def _remembered() -> list[Path]:
    found = []
    with contextlib.suppress(OSError):
        for line in _index().read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):
                found.append(Path(json.loads(line)))
    return found
