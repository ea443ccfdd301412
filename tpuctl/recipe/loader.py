"""From a file, defaults.yaml and the command line to a `Recipe`."""

import copy
import difflib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tpuctl.errors import RecipeError
from tpuctl.recipe import accelerators, layers, problems, tree, variables
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.recipe.shipped import shipped_recipes
from tpuctl.recipe.ssh import Ssh
from tpuctl.recipe.tree import Section
from tpuctl.recipe.values import NOT_INTERPOLATED

Review = Callable[[dict[str, Any]], list[problems.Problem]]
Running = Callable[[str], dict[str, Any] | None]  # the stored recipe of the deployment with this name


@dataclass(frozen=True)
class Overrides:
    """The flags that change a recipe."""

    sets: Sequence[str] = ()
    name: str | None = None
    project: str | None = None
    zone: str | None = None


def load(
    reference: str,
    overrides: Overrides,
    defaults: Path | None = None,
    review: Review | None = None,
    running: Running | None = None,
) -> Recipe:
    """Load a recipe by path, or a shipped one by name. What `review` finds is reported with the rest."""
    path = _locate(reference)
    typed = _read(path)
    if tree.is_null(typed.get("name")):
        typed["name"] = name_from(path.stem)
    if defaults:
        underneath = _read_defaults(defaults)
        layers.fill_defaults(typed, underneath, overrides.sets)
        typed.problems += underneath.problems
    return _finish(typed, overrides, str(path), path.absolute().parent, review, running)


def for_a_job(name: str, tpu_type: str, overrides: Overrides, defaults: Path, flag: str = "--tpu") -> Recipe:
    """Return the recipe of a bare TPU with nothing installed, since a job brings its own environment."""
    typed = Section()
    layers.set_path(typed, ["tpu", "type"], tpu_type, flag)
    typed["name"] = name
    underneath = {key: value for key, value in _read_defaults(defaults).items() if key != "install"}
    layers.fill_defaults(typed, underneath, overrides.sets)
    typed["install"] = {"method": "none", "check_devices": False}
    return _finish(typed, overrides, "the command line", Path.cwd())


def from_mapping(recipe: Mapping[str, Any], overrides: Overrides, defaults: Path) -> Recipe:
    typed = _parse(json.dumps({"name": "python", **recipe}, default=str), "the recipe")
    layers.fill_defaults(typed, _read_defaults(defaults), overrides.sets)
    return _finish(typed, overrides, "the recipe", Path.cwd())


def from_text(text: str, folder: Path | None = None) -> Recipe:
    return _finish(_parse(text, "the recipe"), Overrides(), "the recipe", folder or Path.cwd())


def from_flags(values: Mapping[str, tuple[str, object]], overrides: Overrides) -> Recipe:
    """Build a recipe from flags. `values` maps each flag to its field's dotted key and its value."""
    typed = Section()
    typed["name"] = "unnamed"
    for flag, (key, value) in values.items():
        if value is not None:
            layers.set_path(typed, key.split("."), str(value), flag)
    layers.tidy(typed)
    return _finish(typed, overrides, "the command line", Path.cwd())


def name_from(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:40].rstrip("-")


def reload(stored: dict[str, Any], overrides: Overrides | None = None) -> Recipe:
    """Read a stored recipe, and apply `overrides`. Fields of a later release are kept, not refused."""
    marked = Recipe.mark_later_fields(copy.deepcopy(stored))
    if not overrides:  # a secret that is exported only now must not make a record unreadable
        return Recipe.model_validate(marked)
    return _finish(marked, overrides, "the recipe", Path.cwd(), running=lambda _: stored)


def reload_server(stored: dict[str, Any]) -> Server:
    """Read one stored entry of `serve`, as `reload` does."""
    return Server.model_validate(Server.mark_later_fields(stored))


def check_defaults(defaults: Path) -> None:
    """Raise if a defaults.yaml is invalid. It is tried with the smallest recipe that uses all of it."""
    typed = _read(defaults)
    layers.fill_defaults(typed, {"name": "defaults", "tpu": {"type": "v6e-1"}})
    layers.fill_defaults(typed, {"serve": [{"model": "a/model"}]})
    _finish(typed, Overrides(), str(defaults), defaults.parent)


def default_of(defaults: Path, field: str) -> str | None:
    """Return the text that defaults.yaml gives for a field of `tpu`, if any."""
    tpu = _read_defaults(defaults).get("tpu")
    value = tpu.get(field) if isinstance(tpu, dict) else None
    return str(value) if isinstance(value, str) and not tree.is_null(value) else None


def default_ssh(defaults: Path, via: str | None) -> Ssh:
    typed = {"name": "ssh", "tpu": {"type": "v6e-1"}, "ssh": _read_defaults(defaults).get("ssh")}
    return _finish(typed, Overrides([f"ssh.via={via}"] if via else []), str(defaults), defaults.parent).ssh


def warnings_for(recipe: Recipe, zones_checked: bool = False) -> list[str]:
    """Return the recipe's warnings. With `zones_checked`, Google has already said what its zones offer."""
    return [
        *_tpu_warnings(recipe, zones_checked),
        *_file_warnings(recipe),
        *variables.doubts(recipe.to_json()),
    ]


def _file_warnings(recipe: Recipe) -> list[str]:
    install = recipe.install
    may_put_files = install.files or install.setup.host or install.setup.runtime
    warnings = [
        f"--{flag} {value} is a path on the VM, and nothing puts it there. Send it with install.files."
        for server in recipe.serve
        for flag in ("tokenizer", "chat-template", "tool-parser-plugin", "reasoning-parser-plugin")
        if str(value := server.args.get(flag)).startswith(("./", "../", "~/")) and not may_put_files
    ]
    folders = [one.label for one in recipe.models_and_adapters if one.is_local]
    if folders and recipe.tpu.on_preempt == "recreate" and not recipe.cache.bucket:
        warnings.append(
            f"A preempted TPU can be replaced only while {folders[0]} stays as it is. "
            "cache.bucket would keep a copy."
        )
    return warnings


def _tpu_warnings(recipe: Recipe, zones_checked: bool) -> list[str]:
    shape = accelerators.lookup(recipe.tpu.type)
    if recipe.tpu.existing:
        return []
    if not shape:
        return [
            f"{recipe.tpu.type} is a TPU generation that tpuctl does not know, so its size is not checked."
        ]
    warnings = [
        f"Google does not list {recipe.tpu.type} in {zone}. It does in {', '.join(shape.family.zones)}."
        for zone in recipe.tpu.zones
        if zone not in shape.family.zones and not zones_checked
    ]
    if recipe.tpu.race and len(recipe.tpu.zones) > 1:
        warnings.append(
            "Zones are raced: a loser that is granted too may bill briefly, until it can be deleted."
        )
    return warnings


def exists(reference: str) -> bool:
    """Whether it names a file or a shipped recipe."""
    return (Path(reference).exists() and not Path(reference).is_dir()) or reference in shipped_recipes()


def _locate(reference: str) -> Path:
    path = Path(reference)
    shipped = shipped_recipes()
    if path.exists() and not path.is_dir():
        return path
    if reference in shipped:
        return shipped[reference]
    close = difflib.get_close_matches(path.stem, shipped, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Give a path, or one of: {', '.join(shipped)}."
    raise RecipeError(f"There is no recipe file or shipped recipe called {reference}.", hint)


def _read_defaults(path: Path) -> Section:
    return _read(path) if path.exists() else Section()


def _read(path: Path) -> Section:
    return _parse(tree.read_text(path), str(path))


def _parse(text: str, source: str) -> Section:
    typed = tree.parse(text, source)
    if typed is None:
        return Section()
    if not isinstance(typed, Section):
        raise RecipeError(
            f"{source}:1: a recipe is a mapping of fields.",
            "The smallest is: {tpu: {type: v6e-1}, serve: {model: Qwen/Qwen2-7B-Instruct}}",
        )
    typed.problems += layers.tidy(typed)
    return typed


def _finish(
    typed: dict[str, Any],
    overrides: Overrides,
    source: str,
    folder: Path,
    review: Review | None = None,
    running: Running | None = None,
) -> Recipe:
    for assignment in overrides.sets:
        layers.apply_set(typed, assignment)
    for flag, path, value in (
        ("--name", ["name"], overrides.name),
        ("--project", ["tpu", "project"], overrides.project),
        ("--zone", ["tpu", "zones"], overrides.zone and overrides.zone.split(",")),
    ):
        if value is not None:
            layers.set_path(typed, path, value, flag)
    more = review(typed) if review else []
    try:
        recipe = Recipe.model_validate(typed, context={"folder": folder})
    except ValidationError as error:
        raise problems.explain(error.errors(), typed, source, more) from None
    more += _leftover_variables(recipe, running)
    if more or problems.found_outside_validation(typed, source):
        raise problems.explain([], typed, source, more)
    return recipe


def _leftover_variables(recipe: Recipe, running: Running | None) -> list[problems.Problem]:
    """Return the unexpanded variables that the running deployment lacks. Release 0.1.0 let some through."""
    found = variables.leftovers(recipe.to_json())
    stored = running(recipe.name) if found and running else None
    accepted = [leftover.identity for leftover in variables.leftovers(stored or {})]
    return [
        (leftover.location, f"{leftover.variable} {NOT_INTERPOLATED}")
        for leftover in found
        if leftover.identity not in accepted
    ]
