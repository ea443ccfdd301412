"""Fitting the adapters of `models load` and `models unload` into a recipe."""

import shlex

from tpuctl.errors import RecipeError, UsageError
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved, rank_pin
from tpuctl.preflight import lora
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Record


def merge(requested: Recipe, record: Record) -> Recipe:
    """Return a recipe with the adapters that were loaded since, on each model that is still the same."""
    taken = [name for server in requested.serve for name in (server.served_name, *server.adapter_names)]
    loaded = {
        (server.served_name, server.model): {
            name: source
            for name, source in server.adapters.items()
            if name in record.loaded and name not in taken
        }
        for server in (record.requested.serve if record.has_recipe else [])
    }
    servers = [
        server.model_copy(update={"adapters": {**server.adapters, **more}})
        if (more := loaded.get((server.served_name, server.model))) and "lora-modules" not in server.args
        else server
        for server in requested.serve
    ]
    return requested.model_copy(update={"serve": servers})


def base_for(record: Record, wanted: str | None) -> Server:
    """Return the model that an adapter is to go on."""
    servers = [server for server in record.requested.serve if server.kind.is_vllm]
    found = [server for server in servers if wanted in (None, server.served_name)]
    if len(found) != 1:
        names = ", ".join(server.served_name for server in servers) or "none that vLLM serves"
        raise UsageError(
            f"Say which model the adapter is for. {record.name} has: {names}.", "Add --adapter-of MODEL"
        )
    return found[0]


def with_adapter(record: Record, base: Server, name: str, source: str) -> Recipe:
    if name in record.served_names:
        raise UsageError(f"{name} is loaded already.", "Unload it first, or give this one a name with --as.")
    return reload(record.requested_json, Overrides([_assignment(record, base, name, source)]))


def without_adapter(recipe: Recipe, name: str) -> Recipe:
    """A server whose last adapter goes keeps LoRA on, as it has."""
    stored = recipe.to_json()
    entry = next(entry for entry in stored["serve"] if name in entry.get("adapters", {}))
    del entry["adapters"][name]
    if not entry["adapters"]:
        entry["args"]["enable-lora"] = True
    return reload(stored)


def require_it_can_change(record: Record, base: Server, name: str, source: str) -> None:
    """Raise unless the running server loads and unloads adapters. An empty `source` is for unloading."""
    added = record.pins.get(f"settings:{base.served_name}")
    env = {**(added.value["env"] if added else {}), **record.effective.env}
    if env.get(lora.RUNTIME_SWITCH, "").lower() not in ("1", "true"):
        why = "was started without LoRA"
        if base.adapters or base.args.get("enable-lora"):
            why = "cannot change its adapters while it runs"
        raise UsageError(
            f"The server of {base.served_name} {why}.", _restart_hint(record, base, name, source)
        )


def require_room(plan: Plan, base: Server, name: str) -> None:
    """Raise if the plan's new adapter has a higher rank than the running server was started for."""
    record = plan.before
    assert record
    rank = Resolved(plan).pins.get(*rank_pin(plan.requested.entry_named(name))) or 0
    settings = record.pins.get(f"settings:{base.served_name}")
    added = settings.value["args"] if settings else {}
    most = int({**added, **base.args}.get(lora.RANK_FLAG, lora.USUAL_RANK))
    if rank > most:
        source = next(server.adapters[name] for server in plan.requested.serve if name in server.adapters)
        raise RecipeError(
            f"{name} has rank {rank}, and the server was started for at most {most}.",
            _restart_hint(record, base, name, source),
        )


def _assignment(record: Record, base: Server, name: str, source: str) -> str:
    index = f"{record.model_names.index(base.served_name)}." if len(record.model_names) > 1 else ""
    return f"serve.{index}adapters.{name}={source}"


def _restart_hint(record: Record, base: Server, name: str, source: str) -> str:
    change = shlex.quote(_assignment(record, base, name, source))
    return f"A restart does it: tpuctl restart {record.id} --set {change}"
