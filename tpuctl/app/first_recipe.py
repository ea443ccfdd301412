"""`init`: a first recipe for a model, on the cheapest TPU that fits it."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from tpuctl import paths
from tpuctl.app import recipes
from tpuctl.app.app import App
from tpuctl.app.checks import check_fit
from tpuctl.errors import TpuctlError
from tpuctl.plan.look_up import folder_of, look_up_models
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight import parsers, starter
from tpuctl.preflight.check import refusal
from tpuctl.preflight.known_models import is_known_to_be_gated, known_facts
from tpuctl.preflight.model_traits import GENERATE
from tpuctl.preflight.prices import Prices
from tpuctl.recipe.loader import Overrides, from_flags, from_text, name_from
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server


@dataclass(frozen=True)
class FirstRecipe:
    recipe: Recipe
    text: str
    per_hour: float | None
    warnings: list[str]


def write(
    app: App,
    model: str,
    folder: Path,
    name: str | None,
    context: int | None,
    tpu_type: str | None,
    zone: str | None,
) -> FirstRecipe:
    """Return a recipe that is to be saved in `folder`."""
    flags = {
        "MODEL": ("serve.model", recipes.source_of(model)),
        "--type": ("tpu.type", tpu_type or "v6e-1"),
        "--context": ("serve.args.max-model-len", context),
    }
    asked = from_flags(flags, Overrides(name=name, zone=zone))
    server = asked.serve[0]
    resolved = Resolved.of_recipe(asked)
    access = [] if known_facts(server.model) else look_up_models(resolved, buckets=app.buckets)
    if error := refusal(access, can_skip=False):
        raise error
    facts = resolved.facts_of(server)
    if not (facts or tpu_type):
        doubts = "".join(f" {check.message}" for check in access if not check.made)
        raise TpuctlError(
            f"The size of {server.label} could not be read, so no TPU can be chosen for it.{doubts}",
            "Name one yourself, as in: --type v6e-4",
        )
    prices = Prices(paths.prices_file())
    choice = starter.choose(
        server, facts, prices, tpu_type and asked.tpu.type, next(iter(asked.tpu.zones), None)
    )
    gated = is_known_to_be_gated(server.model) or any(
        pin.value["needs_token"] for pin in resolved.pins.used.values()
    )
    name = name or name_from(server.model.rstrip("/").rpartition("/")[2]) or "model"
    generates = resolved.task_of(server) in (None, GENERATE)
    template = _chat_template(app, resolved, server) if generates and access else None
    parsing = parsers.flags_for(server.served_name, facts, template) if generates else {}
    text = starter.write(name, server, facts, choice, gated, folder, parsing)
    recipe = from_text(text, folder)
    checks = check_fit(Resolved(replace(resolved.freeze(), effective=recipe)), prices)
    if error := refusal(checks, can_skip=False):
        error.hint = starter.remedy(checks, has_context=bool(context))
        raise error
    warnings = [check.text for check in [*access, *checks] if check.status != "pass"]
    return FirstRecipe(recipe, text, choice.per_hour, warnings)


def _chat_template(app: App, resolved: Resolved, server: Server) -> str | None:
    with contextlib.suppress(TpuctlError):
        if resolved.facts_of(server) and (folder := folder_of(resolved, server, app.buckets)):
            return folder.chat_template()
    return None
