"""Fitting the models of `models load` into a recipe: their entries, ports and chips."""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any

from tpuctl.errors import RecipeError, UsageError
from tpuctl.plan import defaults
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe import sharing
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import name_of
from tpuctl.state.record import Record

_FIRST_PORT = 8100  # clear of those that a recipe's own entries get


def merge(requested: Recipe, record: Record) -> tuple[Recipe, list[str]]:
    """Return a recipe with the models that were loaded since, and the names that have to stay unloaded."""
    present = record.requested.serve if record.has_recipe else []
    # A port that the recipe leaves open stays, so that removing one entry restarts no other.
    ports = {server.served_name: server.port for server in present}
    loaded_ports = [ports[name] for name in record.loaded if name in ports]
    requested = requested.model_copy(
        update={"serve": sharing.keeping_ports(requested.serve, ports, loaded_ports)}
    )
    names = set(record.loaded) - {server.served_name for server in requested.serve}
    loaded = [entry for entry in record.requested_json.get("serve", []) if name_of(entry) in names]
    if not loaded:
        return requested, []
    stated = requested.to_json()
    wanted = [*stated["serve"], *loaded]
    left_out = []
    try:
        for entry in [entry for entry in stated["serve"] if name_of(entry) in map(name_of, record.unloaded)]:
            if not _all_get_chips(reload({**stated, "serve": wanted}), record, entry):
                wanted.remove(entry)
                left_out.append(name_of(entry))
        return reload({**stated, "serve": wanted}), left_out
    except ValueError as error:
        raise RecipeError(
            "The recipe does not go with the models that were loaded since: "
            f"{', '.join(map(name_of, loaded))}.",
            "\n".join(
                f"Unload it first: tpuctl models unload {record.id} {shlex.quote(name_of(one))}"
                for one in loaded
            ),
        ) from error


def _all_get_chips(recipe: Recipe, record: Record, returning: dict[str, Any]) -> bool:
    """Whether every model gets chips without moving a running one."""
    if recipe.serve[0].kind.shares_a_process:
        return True
    chips = defaults.assign_chips(Resolved.of_recipe(recipe, record), may_move=False)
    return bool(returning["chips"]) and chips is not None


def alone(record: Record, model: str, changes: Sequence[str]) -> Recipe:
    """Return the deployment's recipe with only this model: a new one, or one that was unloaded."""
    installed = [one.engine for one in [*record.requested.serve, *record.unloaded_servers] if not one.command]
    entry = next((entry for entry in record.unloaded if name_of(entry) == model), None)
    entry = entry or {"model": model, "engine": installed[0] if installed else "vllm"}
    recipe = reload(
        {**record.requested_json, "serve": [entry]}, Overrides([f"serve.{one}" for one in changes])
    )
    server = recipe.serve[0]
    if server.served_name in record.served_names:
        raise UsageError(
            f"{server.served_name} is loaded already.", "For a second copy, give it a name with --as."
        )
    if installed and server.kind.has_a_package and server.engine != installed[0]:
        raise UsageError(
            f"{record.name} has {installed[0]} installed, not {server.engine}.", "Change it in the recipe."
        )
    return recipe


def beside_the_others(record: Record, new: Recipe, chips: int | None, keeps_its_port: bool) -> Recipe:
    """Return the deployment's recipe with the one model of `new` added, on `chips` and a port of its own."""
    server = new.serve[0]
    entry = new.to_json()["serve"][0]
    known = [*record.requested.serve, *record.unloaded_servers]
    if server.kind.shares_a_process:
        entry["port"] = next(one.port for one in known if not one.command)
    else:
        entry["chips"] = chips
        if not keeps_its_port:
            taken = [one.port for one in known]
            entry["port"] = next(port for port in itertools.count(_FIRST_PORT) if port not in taken)
    return reload({**record.requested_json, "serve": [*record.requested_json["serve"], entry]}, Overrides())


def require_room(plan: Plan) -> None:
    """Raise unless the plan's last model can start without touching the others."""
    *others, new = plan.effective.serve
    assert plan.before
    if new.kind.shares_a_process:
        if others and others[0].args != plan.before.effective.serve[0].args:
            raise RecipeError(
                f"Only dtype is a model's own. The other args are those of the {new.engine} that is running.",
                "Change them with: tpuctl restart <id> --set serve.args.NAME=VALUE",
            )
        return
    if whole := [server.served_name for server in plan.before.requested.serve if not server.chips]:
        raise RecipeError(
            f"{whole[0]} has all of the TPU's chips.",
            "Unload it, or give it fewer: tpuctl restart <id> --set serve.chips=1",
        )
    if defaults.assign_chips(Resolved(plan), may_move=False) is None:
        held = ", ".join(f"{server.served_name} has {server.chips}" for server in others)
        block = "a free chip" if new.chips == 1 else f"{new.chips} free chips side by side"
        raise RecipeError(
            f"{new.served_name} needs {block}, and the {plan.effective.tpu.type} has no such place: "
            f"{held or 'it is too small'}.",
            "Unload a model first.",
        )
