"""Loading a user's recipe, with its flags checked against the vLLM that its deployment has."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpuctl import paths
from tpuctl.app.checks import check_offline, flag_problems
from tpuctl.plan.pins import Pins
from tpuctl.preflight.check import refusal
from tpuctl.recipe import loader
from tpuctl.recipe.loader import Overrides, warnings_for
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.values import LOCAL
from tpuctl.state.record import Record
from tpuctl.state.store import Store


def load(reference: str, overrides: Overrides, skip_checks: bool) -> Recipe:
    """Load a recipe by its path, or a shipped one by its name."""
    review = None if skip_checks else functools.partial(flag_problems, pins_of=_pins_of)
    return loader.load(reference, overrides, paths.defaults_file(), review, _stored_recipe_of)


def source_of(argument: str) -> str:
    """Return a command's MODEL as a recipe has it. The shell has made ~/x absolute, as a VM's path is."""
    is_a_model_here = any(Path(argument).glob("*config.json")) or any(Path(argument).glob("checkpoint-*"))
    return LOCAL + argument if argument.startswith("/") and is_a_model_here else argument


def deployment_meant_by(reference: str, store: Store) -> Record | None:
    """Return the deployment that `up NAME` names. A file or a shipped recipe of that name wins."""
    record = None if loader.exists(reference) else store.named(reference)
    if not record and store.exists(reference):
        return store.load(reference)  # which says why it cannot be read
    return record


def recall(record: Record, overrides: Overrides) -> Recipe:
    """Return the recipe that a deployment last ran, with these changes. It stays in its project."""
    requested = record.requested
    if record.intent == "down" or overrides.name not in (None, record.name):
        overrides = replace(overrides, project=overrides.project or requested.tpu.project or record.project)
    return loader.reload(record.requested_json, overrides)


def validate(
    reference: str, overrides: Overrides, skip_checks: bool, sandbox: bool
) -> tuple[Recipe, list[str]]:
    """Check a recipe offline, and return it with its warnings."""
    recipe, checks = check_offline(load(reference, overrides, skip_checks))
    if skip_checks:
        checks = [check.softened("--skip-checks") for check in checks]
    if error := refusal(checks):
        raise error
    warnings = warnings_for(recipe) + [check.text for check in checks if check.status == "warning"]
    if sandbox:
        from tpuctl.sandbox.overlay import overlay

        warnings += overlay(recipe, None, run_commands=False)[1]
    return recipe, warnings


def _record_of(name: str) -> Record | None:
    record = Store(paths.home(), lambda _: None).named(name)
    return record if record and record.intent == "up" else None


def _pins_of(name: str) -> Pins:
    record = _record_of(name)
    return Pins(record.pins if record else {})


def _stored_recipe_of(name: str) -> dict[str, Any] | None:
    record = _record_of(name)
    return record.requested_json if record else None
