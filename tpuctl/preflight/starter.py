"""A first recipe for a model, on the cheapest TPU that holds it."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from tpuctl.errors import RecipeError
from tpuctl.preflight import fit, memory, sizing
from tpuctl.preflight.backends import nearest_backend
from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.needs import Needs
from tpuctl.preflight.prices import Prices
from tpuctl.preflight.support import Support
from tpuctl.recipe import accelerators
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args

_NOTES = {  # by how a type's name starts
    "v5p": "vLLM calls its support for v5p experimental.",
    "tpu7x": "Google offers TPU7x only through Compute Engine.",
}


@dataclass(frozen=True)
class Choice:
    tpu_type: str
    zone: str | None
    per_hour: float | None
    why: str


def choose(
    server: Server, facts: ModelFacts | None, prices: Prices, tpu_type: str | None, zone: str | None
) -> Choice:
    """Return the type and zone with the lowest on-demand price. Those with no known price come last."""
    if tpu_type:
        shape = accelerators.lookup(tpu_type)
        known_zones = shape.family.zones if shape else ()
        places = [(tpu_type, z) for z in ([zone] if zone else known_zones)]
        why = "As asked."
    else:
        assert facts
        fitting = sorted(fit.types_that_fit(facts, server.args, {}), key=fit.total_hbm)
        if not fitting:
            shorter = (
                ", or a shorter --context" if fit.types_that_fit(facts, {"max-model-len": 1}, {}) else ""
            )
            raise RecipeError(
                f"No TPU up to a v6e-32 or a tpu7x-8 holds {server.label}: "
                f"its weights are {memory.gib(memory.weight_bytes(facts, {}))}, "
                f"and its {facts.heads} attention heads must divide evenly among the chips.",
                f"Choose a quantised or a smaller model{shorter}.",
            )
        fitting = [tpu for tpu in fitting if _is_known_to_work(server, facts, tpu)] or fitting
        offered = [(tpu.name, z) for tpu in fitting for z in tpu.family.zones if zone in (None, z)]
        places = offered or [(tpu.name, str(zone)) for tpu in fitting]
        places.sort(key=lambda place: prices.per_hour(place[0], place[1], "on-demand") or math.inf)
        names = dict.fromkeys(name for name, _ in places)
        why = f"The cheapest that suits the model. These do: {', '.join(names)}."
    choices = [Choice(name, z, prices.per_hour(name, z, "on-demand"), why) for name, z in places]
    unplaced = Choice(str(tpu_type), None, None, why)
    return min(choices, key=lambda choice: (choice.per_hour is None, choice.per_hour or 0), default=unplaced)


def _is_known_to_work(server: Server, facts: ModelFacts, tpu: accelerators.Accelerator) -> bool:
    """Whether upstream runs the model's format on this generation, and the layout that it would get."""
    sizes = sizing.default_args(server.args, facts, tpu.devices_per_host, None, tpu.hosts)
    form = Support(server.model, facts, tpu, nearest_backend(None), Needs(server.args, {})).format
    suits = not form or tpu.generation in (*form.made_for, *form.converted_on)
    return suits and "pipeline-parallel-size" not in sizes


def remedy(checks: list[Check], has_context: bool) -> str | None:
    """Return the fix for the first check that failed, in the words of `init`'s own flags."""
    failed = next(check for check in checks if check.status == "fail")
    if failed.name == "backend":
        return failed.hint
    if failed.name == "context":
        return "Lower --context."
    if failed.name == "fit" and has_context:
        return "Lower --context, or choose another --type."
    return "Choose another --type, or leave it out."


def write(
    name: str,
    server: Server,
    facts: ModelFacts | None,
    choice: Choice,
    gated: bool,
    folder: Path,
    parsing: Args,
) -> str:
    """Return the text of a recipe that is to lie in `folder`. `parsing` has the flags of its parsers."""
    price = "Its price is unknown."
    if choice.per_hour is not None:
        price = f"About ${choice.per_hour:.2f} an hour on demand."
    context = memory.context_length(server.args)
    longest = f" The model allows {facts.positions}." if facts and facts.positions else ""
    lines = [
        "# `tpuctl plan` checks this recipe and prints its cost. `tpuctl up` serves it.",
        "# `tpuctl schema` gives your editor every field.",
        f"name: {json.dumps(name)}",
        "tpu:",
        f"  # {choice.why}",
        *(f"  # {note}" for start, note in _NOTES.items() if choice.tpu_type.startswith(start)),
        f"  type: {choice.tpu_type}",
        f"  # {price} A list of zones is tried in order.",
        f"  zone: {choice.zone}" if choice.zone else "  # zone: us-east5-a",
        "  # capacity: spot  # cheaper, and Google may take it back",
        "serve:",
        f"  model: {_as_typed(server, folder)}",
        *([f"  revision: {json.dumps(server.revision)}"] if server.revision else []),
        "  # vLLM's flags. Tensor parallelism follows the TPU unless you set it.",
        "  args:",
        f"    # Prompt and answer together, in tokens.{longest}",
        f"    max-model-len: {context}" if context else f"    # max-model-len: {sizing.usual_context(facts)}",
        *(
            ["    # Tool calls and reasoning come back in their own fields, and not as text."]
            if parsing
            else []
        ),
        *(f"    {flag}: {'true' if value is True else value}" for flag, value in parsing.items()),
        *(["# The model is gated: accept its licence on the Hub, and export HF_TOKEN."] if gated else []),
        *(["secrets: [HF_TOKEN]"] if gated else []),
        "limits:",
        "  # The TPU deletes itself after this long. `tpuctl extend 2h` adds to it.",
        "  lifetime: 4h",
        "  # idle: 1h  # or after this long without use",
        "  # budget: 50  # or at about this many dollars",
    ]
    return "\n".join(lines) + "\n"


def _as_typed(server: Server, folder: Path) -> str:
    if not server.is_local:
        return server.model if server.from_hub else json.dumps(server.model)
    path = os.path.relpath(server.label, folder)
    return json.dumps(path if path.partition("/")[0] in (".", "..") else f"./{path}", ensure_ascii=False)
