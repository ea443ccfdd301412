"""A recipe as a person would type it: without defaults, and with units."""

from typing import Any

import yaml

from tpuctl.recipe.models import Limits, Recipe
from tpuctl.recipe.section import KEEP_LATER_FIELDS


def as_typed(recipe: Recipe) -> dict[str, Any]:
    typed = recipe.model_dump(mode="json", exclude_defaults=True, context=KEEP_LATER_FIELDS)
    typed["install"] = {"method": recipe.install.method, **typed.get("install", {})}
    for name, seconds in typed.get("limits", {}).items():
        if name in Limits.model_fields and isinstance(seconds, int):
            typed["limits"][name] = _duration(seconds)
    for name in ("scale_down_after", "hold", "lease"):
        if name in typed.get("service", {}):
            typed["service"][name] = _duration(typed["service"][name])
    targets = recipe.bench.targets
    for name, seconds in (targets.of_each_request | targets.percentiles).items():
        typed["bench"]["targets"].pop("percentiles", None)
        typed["bench"]["targets"][name] = f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"
    for entry, server in zip(typed.get("serve", []), recipe.serve, strict=True):
        if len(recipe.serve) > 1 or not server.kind.is_vllm:
            entry["port"] = server.port
    if len(typed.get("serve", [])) == 1:
        typed["serve"] = typed["serve"][0]
    return {key: typed[key] for key in Recipe.model_fields if key in typed} | typed


def as_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(as_typed(recipe), sort_keys=False, width=200)


def _duration(seconds: int) -> str:
    unit, size = next(
        (unit, size) for unit, size in (("h", 3600), ("m", 60), ("s", 1)) if seconds % size == 0
    )
    return f"{seconds // size}{unit}"
