"""The files of a job: a folder, without what git ignores and what may be secret."""

import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpuctl import key_files, text_files
from tpuctl.agent.file_tree import leads_back
from tpuctl.errors import UsageError

MOST_BYTES = 500_000_000
MOST_FILES = 20_000
_MAX_IGNORE_FILE_BYTES = 10_000_000
_IGNORE_FILES = (".gitignore", ".tpuctlignore")
_JUNK = GitIgnoreSpec.from_lines(
    [".git", ".hg/", "__pycache__/", "*.pyc", ".*_cache/", "node_modules/", ".DS_Store"]
)
_NAMED_IN_A_WARNING = 8


@dataclass
class Bundle:
    root: Path
    manifest: dict[str, tuple[str, bool]] = field(default_factory=dict)  # digest and whether it is executable
    contents: dict[str, Path | bytes] = field(default_factory=dict)  # by digest
    warnings: list[str] = field(default_factory=list)
    _copies: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    def add(self, name: str, content: Path | bytes) -> None:
        """Add a file to ship. It is copied now, since hours in the queue may pass before it is sent."""
        executable = isinstance(content, Path) and os.access(content, os.X_OK)
        if isinstance(content, bytes):
            digest = hashlib.sha256(content).hexdigest()
        else:
            content = shutil.copyfile(content, Path(self._copies.name, uuid.uuid4().hex))
            with content.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.manifest[name] = (digest, executable)
        self.contents[digest] = content

    def add_stand_in(self) -> None:
        """Add a small tpuctl module if the code names tpuctl, which the job's environment does not have."""
        sources = (
            self.contents[digest] for name, (digest, _) in self.manifest.items() if name.endswith(".py")
        )
        names_it = any(b"tpuctl" in (one if isinstance(one, bytes) else one.read_bytes()) for one in sources)
        if names_it and not {"tpuctl.py", "tpuctl/__init__.py"} & set(self.manifest):
            self.add("tpuctl.py", Path(__file__).with_name("stand_in.py").read_bytes())


def folders_upward(start: Path) -> Iterator[Path]:
    """Yield the folder and those above it, as far as the repository's root or the home folder."""
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists() or folder == Path.home():
            return


def gather(root: Path, needed: Path, without: Collection[Path] = ()) -> Bundle:
    """Bundle the files under `root`, but not those `without`. `needed` is included even if it is ignored."""
    bundle = Bundle(root)
    above = list(folders_upward(root))
    outer = reversed(above[1:]) if (above[-1] / ".git").exists() else ()
    rules = [(folder, spec) for folder in outer if (spec := _rules_in(folder))]
    rules = [rule for rule in rules if not _is_ignored(root, True, [rule])]
    walk = _Walk(root, without)
    try:
        sizes = {needed: needed.stat().st_size}
        for path in walk.files_in(root, rules):
            sizes[path] = path.stat().st_size
            if len(sizes) > MOST_FILES:
                break
        _require_within_limits(root, sizes)
        for path in sizes:
            bundle.add(str(path.relative_to(root)), path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(
                f"Cannot copy the job's files to {tempfile.gettempdir()}: {error.strerror}.",
                "Free some space, or set TMPDIR to another folder.",
            ) from None
        raise UsageError(
            f"Cannot read {error.filename}: {error.strerror}.", "List it in .tpuctlignore."
        ) from None
    if left_out := [path for path in walk.left_out if path != needed]:
        bundle.warnings.append(
            f"Not shipped, as secrets or links that lead outside: {_listed(root, left_out)}. "
            "A line `!PATH` in the script's .tpuctlignore ships a file that only looks secret."
        )
    if code := [path for path in sizes if path.suffix == ".py" and key_files.holds_one(path)]:
        bundle.warnings.append(
            f"Shipped, though there seems to be a key in it: {_listed(root, code)}. --env forwards a secret."
        )
    return bundle


def _listed(root: Path, paths: list[Path]) -> str:
    names = ", ".join(str(path.relative_to(root)) for path in paths[:_NAMED_IN_A_WARNING])
    more = len(paths) - _NAMED_IN_A_WARNING
    return f"{names} and {more} more" if more > 0 else names


Rules = list[tuple[Path, GitIgnoreSpec]]


class _Walk:
    def __init__(self, root: Path, without: Collection[Path]) -> None:
        self._root = root
        self._without = without
        self.left_out: list[Path] = []
        # Whole paths only: a pattern such as `!*.json` was not written with keys in mind.
        lines = _lines_of(root / ".tpuctlignore")
        self._allowed = {root / line[1:].strip().lstrip("/") for line in lines if line.startswith("!")}

    def files_in(self, folder: Path, rules: Rules, entered: tuple[Path, ...] = ()) -> Iterator[Path]:
        rules = [*rules, (folder, spec)] if (spec := _rules_in(folder)) else rules
        entered = (*entered, folder.resolve())
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir()
            is_junk = path in self._without or _JUNK.match_file(path.name + "/" * is_folder)
            if is_junk or _is_ignored(path, is_folder, rules) or (path / "pyvenv.cfg").exists():
                continue
            # A link is shipped as what it leads to, so that must be shippable too.
            real = Path(os.path.realpath(path))
            if (
                not real.is_relative_to(self._root)
                or leads_back(real, entered)
                or self._is_secret(path, real)
            ):
                self.left_out.append(path)
            elif is_folder:
                yield from self.files_in(path, rules, entered)
            elif path.is_file():
                yield path

    def _is_secret(self, path: Path, real: Path) -> bool:
        if path in self._allowed and path.is_file():
            return False
        names = (path.name, str(real.relative_to(self._root)))
        if any(key_files.has_such_a_name(name + "/" * path.is_dir()) for name in names):
            return True
        return path.is_file() and path.suffix != ".py" and key_files.holds_one(path)  # a job needs its code


def _lines_of(file: Path) -> list[str]:
    if not file.is_file():
        return []
    # Git takes any bytes, such as a comment in Latin-1.
    return text_files.read(file, _MAX_IGNORE_FILE_BYTES, replace_bad_bytes=True).splitlines()


def _rules_in(folder: Path) -> GitIgnoreSpec | None:
    lines = [line for name in _IGNORE_FILES for line in _lines_of(folder / name)]
    try:
        return GitIgnoreSpec.from_lines(lines) if lines else None
    except ValueError as error:
        raise UsageError(f"An ignore file in {folder} cannot be read: {error}.", "Mend that line.") from None


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    """Whether the path is ignored. The nearest ignore file with a matching pattern decides."""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(str(path.relative_to(folder)) + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _require_within_limits(root: Path, sizes: dict[Path, int]) -> None:
    if sum(sizes.values()) <= MOST_BYTES and len(sizes) <= MOST_FILES:
        return
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    raise UsageError(
        f"{root} holds over {MOST_BYTES // 10**6} MB or {MOST_FILES:,} files, which is too much to ship. "
        "The largest:"
        + "".join(f"\n  {sizes[path] / 1e6:,.0f} MB  {path.relative_to(root)}" for path in largest),
        "List them in .gitignore or .tpuctlignore, and send data with --input.",
    )
