"""From a file, defaults.yaml and the command line to a `Recipe`."""

import copy
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tpuctl.errors import RecipeError
from tpuctl.recipe import accelerators, layers, problems, tree
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.shipped import shipped_recipes
from tpuctl.recipe.tree import Section


@dataclass(frozen=True)
class Overrides:
    """The flags that change a recipe."""

    sets: Sequence[str] = ()
    name: str | None = None
    project: str | None = None
    zone: str | None = None


def load(reference: str, overrides: Overrides, defaults: Path | None = None) -> Recipe:
    """Load a recipe by path, or a shipped one by name."""
    path = _locate(reference)
    typed = _read(path)
    if tree.is_null(typed.get("name")):
        typed["name"] = re.sub(r"[^a-z0-9]+", "-", path.stem.lower()).strip("-")[:40].rstrip("-")
    if defaults and defaults.exists():
        layers.fill_defaults(typed, _read(defaults))
    return _finish(typed, overrides, str(path), path.absolute().parent)


def reload(stored: dict[str, Any], overrides: Overrides | None = None) -> Recipe:
    """A recipe from its normalised JSON, with further changes."""
    return _finish(copy.deepcopy(stored), overrides or Overrides(), "the recipe", Path.cwd())


def default_project(defaults: Path) -> str | None:
    tpu = _read(defaults).get("tpu") if defaults.exists() else None
    project = tpu.get("project") if isinstance(tpu, dict) else None
    return str(project) if isinstance(project, str) and not tree.is_null(project) else None


def warnings_for(recipe: Recipe) -> list[str]:
    shape = accelerators.lookup(recipe.tpu.type)
    if not shape:
        return [
            f"{recipe.tpu.type} is a TPU generation that tpuctl does not know, so its size is not checked."
        ]
    warnings = [
        f"Google does not list {recipe.tpu.type} in {zone}. It does in {', '.join(shape.family.zones)}."
        for zone in recipe.tpu.zones
        if zone not in shape.family.zones
    ]
    if recipe.tpu.race and len(recipe.tpu.zones) > 1:
        warnings.append(
            "Zones are raced: a loser that is granted too may bill briefly, until it can be deleted."
        )
    others = {family.runtime for family in accelerators.FAMILIES.values()} - {shape.family.runtime}
    if recipe.tpu.runtime_version in others:
        warnings.append(
            f"Runtime {recipe.tpu.runtime_version} is for another generation, so JAX may find no TPU. "
            f"{recipe.tpu.type} takes {shape.family.runtime}."
        )
    return warnings


def _locate(reference: str) -> Path:
    path, shipped = Path(reference), shipped_recipes()
    if path.exists() and not path.is_dir():
        return path
    if reference in shipped:
        return shipped[reference]
    close = difflib.get_close_matches(path.stem, shipped, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Give a path, or one of: {', '.join(shipped)}."
    raise RecipeError(f"There is no recipe file or shipped recipe called {reference}.", hint)


def _read(path: Path) -> Section:
    try:
        with path.open("rb") as file:
            data = file.read(tree.MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    typed = tree.parse(tree.decode(data, str(path)), str(path))
    if typed is None:
        return Section()
    if not isinstance(typed, Section):
        raise RecipeError(
            f"{path}:1: a recipe is a mapping of fields.",
            "The smallest is: {tpu: {type: v6e-1}, serve: {model: Qwen/Qwen2-7B-Instruct}}",
        )
    layers.tidy(typed)
    return typed


def _finish(typed: dict[str, Any], overrides: Overrides, source: str, folder: Path) -> Recipe:
    for assignment in overrides.sets:
        layers.apply_set(typed, assignment)
    for flag, path, value in (
        ("--name", ["name"], overrides.name),
        ("--project", ["tpu", "project"], overrides.project),
        ("--zone", ["tpu", "zones"], overrides.zone and overrides.zone.split(",")),
    ):
        if value is not None:
            layers.set_path(typed, path, value, flag)
    try:
        return Recipe.model_validate(typed, context={"folder": folder})
    except ValidationError as error:
        raise problems.explain(error, typed, source) from None
