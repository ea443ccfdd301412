"""The recipes that come with tpuctl."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def shipped_recipes() -> dict[str, Path]:
    # A wheel has them inside the package, a checkout beside it.
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
