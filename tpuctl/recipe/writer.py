"""A recipe as a person would type it: without defaults, and with units."""

from typing import Any

from tpuctl.recipe.models import Recipe


def as_typed(recipe: Recipe) -> dict[str, Any]:
    typed = recipe.model_dump(mode="json", exclude_defaults=True)
    typed["install"] = {"method": recipe.install.method, **typed.get("install", {})}
    if "limits" in typed:
        typed["limits"] = {k: _duration(v) if isinstance(v, int) else v for k, v in typed["limits"].items()}
    for name, seconds in typed.get("bench", {}).get("targets", {}).items():
        typed["bench"]["targets"][name] = f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"
    for entry, server in zip(typed.get("serve", []), recipe.serve, strict=True):
        entry |= {"port": server.port} if len(recipe.serve) > 1 or not server.kind.is_vllm else {}
    if len(typed.get("serve", [])) == 1:
        typed["serve"] = typed["serve"][0]
    return {key: typed[key] for key in Recipe.model_fields if key in typed}


def _duration(seconds: int) -> str:
    unit, size = next(
        (unit, size) for unit, size in (("h", 3600), ("m", 60), ("s", 1)) if seconds % size == 0
    )
    return f"{seconds // size}{unit}"
