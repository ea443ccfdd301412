"""`estimate`, and what `size` shares with it: a recipe's model and its server as the estimate sees them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpuctl import paths
from tpuctl.app import checks
from tpuctl.app.app import App
from tpuctl.bench import saved
from tpuctl.errors import RecipeError, TpuctlError, UsageError
from tpuctl.plan import config_file, server_settings
from tpuctl.plan.look_up import look_up_models
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight import memory
from tpuctl.preflight.check import Check, refusal
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.model_traits import GENERATE
from tpuctl.preflight.prices import Prices
from tpuctl.recipe import accelerators
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.sizing import estimate as estimates
from tpuctl.sizing import learning
from tpuctl.sizing.chips import CHIPS
from tpuctl.sizing.constants import fitted
from tpuctl.sizing.shapes import listed_facts
from tpuctl.sizing.steps import Engine, Load


def server_of(recipe: Recipe, name: str | None = None) -> Server:
    servers = [server for server in recipe.serve if name in (None, server.served_name, server.model)]
    if not servers:
        have = ", ".join(server.served_name for server in recipe.serve)
        raise UsageError(
            f"{recipe.name} serves no {name or 'model'}.", f"It has: {have}." if have else "Add `serve`."
        )
    if not servers[0].kind.is_vllm:
        raise UsageError(
            f"Estimates are for vLLM, and this is {servers[0].engine}.", "Measure it with `tpuctl bench`."
        )
    return servers[0]


def facts_of(app: App, recipe: Recipe, server: Server, asks_the_hub: bool) -> tuple[ModelFacts, str | None]:
    """Return the model's facts, and its commit if the Hub was asked, as it is for any unlisted one."""
    listed = listed_facts(server.model)
    resolved = Resolved.of_recipe(recipe.model_copy(update={"serve": [server]}))
    access = (
        look_up_models(resolved, buckets=app.buckets) if asks_the_hub or server.revision or not listed else []
    )
    facts = resolved.facts.get(resolved.version_of(server)) or listed
    if not facts and (error := refusal(access, can_skip=False)):
        raise error
    doubts = [check.message.removesuffix(" The VM will try.") for check in access if check.status != "pass"]
    if not (facts and facts.heads):
        raise TpuctlError(
            " ".join(
                [f"The shape of {server.model} could not be read, so nothing can be estimated.", *doubts]
            ),
            "Name a model on the Hub that has the same shape, such as its base, with --set serve.model=",
        )
    if facts.task not in (None, GENERATE):
        raise UsageError(f"{server.model} does not generate text, and estimates are only for models that do.")
    for doubt in doubts:
        app.warn(f"{doubt} tpuctl's own copy of its shape is used.")
    return facts, resolved.commit_of(server)


def engine_of(
    recipe: Recipe, server: Server, facts: ModelFacts, prices: Prices
) -> tuple[Engine, list[Check]]:
    """Return the server with the flags that `up` would add, and the checks of its fit."""
    resolved = Resolved.of_recipe(recipe)
    resolved.facts[resolved.version_of(server)] = facts
    found = checks.check_fit(resolved, prices, server.served_name if len(recipe.serve) > 1 else None)
    args = {
        **config_file.stated_args(server, recipe.install),
        **server_settings.planned(resolved, server).args,
    }
    return Engine(facts, recipe.tpu.type.partition("-")[0], args), found


def estimate(
    app: App,
    recipe: Recipe,
    model: str | None,
    load: Load,
    concurrency: int | None,
    rate: float | None,
    results: Sequence[Path],
) -> dict[str, Any]:
    server = server_of(recipe, model)
    shape = accelerators.lookup(recipe.tpu.type)
    if not (shape and shape.generation in CHIPS):
        raise RecipeError(
            f"tpuctl has no figures for {recipe.tpu.type or 'a TPU of unknown type'}.",
            "Choose one of `tpuctl types` with --set tpu.type=",
        )
    prices = Prices(paths.prices_file())
    engine, found = engine_of(recipe, server, facts_of(app, recipe, server, asks_the_hub=False)[0], prices)
    if error := refusal(found, can_skip=False):
        raise error
    _require_room(engine, load)
    ways = estimates.unlike(engine, shape, load)
    runs = learning.runs_of(server.model, engine, saved.find(results).values())
    learnt = estimates.widened(learning.learn(engine, runs), ways)
    zone, per_hour, as_of = _price(recipe, replace(shape, share=server.chips), prices)
    return {
        "basis": "estimate",
        "model": server.model,
        "accelerator": recipe.tpu.type,
        **load._asdict(),
        "concurrency": concurrency,
        "rate": rate,
        **estimates.estimate(engine, load, learnt, per_hour, concurrency, rate).to_json(),
        "price": {
            "currency": "USD",
            "per_hour": per_hour,
            "zone": zone,
            "capacity": recipe.tpu.capacity[0],
            "as_of": as_of,
        },
        "fitted_to_results_of": fitted().results_of,
        "own_runs": learnt.runs,
        "unlike": ways,
        "warnings": [check.text for check in found if check.status == "warning"],
    }


def _require_room(engine: Engine, load: Load) -> None:
    context = memory.context_length(engine.args) or engine.facts.positions
    if context and sum(load) > context:
        raise UsageError(
            f"A request has {sum(load):,.0f} tokens, and the server's context is {context:,}.",
            "Lower --input-tokens or --output-tokens, or add --set serve.args.max-model-len=",
        )


def _price(recipe: Recipe, shape: Accelerator, prices: Prices) -> tuple[str | None, float | None, str | None]:
    """Return the first zone that has a price, the price of the server's chips there, and its date."""
    tpu = recipe.tpu
    for zone in tpu.zones or accelerators.zones_for(tpu.type, tpu.capacity[0]):
        if price := prices.of_chip(tpu.type, zone, tpu.capacity[0]):
            return zone, round(price.chip_hour * shape.chips, 4), price.date
    return None, None, None
