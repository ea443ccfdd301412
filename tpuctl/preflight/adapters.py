"""Whether vLLM can put a LoRA adapter on a model."""

import re
from typing import Any

from tpuctl.agent.model_files import ADAPTER_CONFIG
from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.preflight.model_folder import ModelFolder, Shapes, UnusableError
from tpuctl.preflight.needed_files import needed_files
from tpuctl.recipe.serve import Server

NAME = "adapter"  # of its checks
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
_WEIGHTS = "adapter_model.safetensors"
_MERGE = "Merge it into its model with PEFT's merge_and_unload(), and serve that folder."
_UNSUPPORTED = (
    "use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")  # values of init_lora_weights
_TEXT_TENSOR = re.compile(
    r"(?!.*(?:visi|visual|audio)).*\.layers\.([0-9]{1,6})\..*?(\w+)\.lora_([AB])\.weight"
)
_AS_WIDE_AS_THE_MODEL = {  # A takes a module's input, and B gives its output
    "A": ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"),
    "B": ("o_proj", "down_proj"),
}


def holds_an_adapter(folder: ModelFolder) -> bool:
    """Whether a folder holds an adapter and no model."""
    top = [name for name in folder.sizes if "/" not in name and name.endswith((".safetensors", ".bin"))]
    return ADAPTER_CONFIG in folder.sizes and not any(
        name.startswith(("model", "pytorch_model")) for name in top
    )


def rank_in(config: Any) -> int | None:
    """Return the largest rank in a parsed adapter_config.json, or None if it has none."""
    if not isinstance(config, dict):
        return None
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else [])]
    return max(ranks) if all(type(rank) is int and rank > 0 for rank in ranks) else None  # type: ignore[type-var]


def review(folder: ModelFolder, base: Server, facts: ModelFacts | None) -> tuple[int, list[Check]]:
    """Return an adapter's rank and its checks. Raises UnusableError if `base` cannot serve it."""
    needed_files(folder, "auto")
    config = folder.json(ADAPTER_CONFIG)
    if not isinstance(config, dict) or not any(name.startswith("adapter_model.") for name in folder.sizes):
        raise UnusableError(
            f"{folder.label} is not an adapter: it lacks {ADAPTER_CONFIG} or {_WEIGHTS}.",
            "PEFT's save_pretrained(FOLDER) writes both. A whole model goes in serve.model.",
        )
    if feature := _unsupported_feature(config):
        raise UnusableError(f"vLLM cannot serve {folder.label}, which has {feature}.", _MERGE)
    rank = rank_in(config)
    if not (rank and {"lora_alpha", "target_modules"} <= config.keys()):
        raise UnusableError(
            f"{folder.label}/{ADAPTER_CONFIG} lacks a valid r, lora_alpha or target_modules.",
            "Save it again.",
        )
    if rank > RANKS[-1]:
        raise UnusableError(f"{folder.label} has rank {rank}, and vLLM takes at most {RANKS[-1]}.", _MERGE)
    trained_on = str(config.get("base_model_name_or_path") or "")
    shapes = folder.shapes([_WEIGHTS] if _WEIGHTS in folder.sizes else [])
    if misfit := _misfit(shapes, facts):
        raise UnusableError(
            f"{folder.label} does not fit {base.label}: {misfit}.",
            f"Set serve.model to the model that it was trained on{trained_on and f', {trained_on}'}.",
        )
    checks = [Check(NAME, "pass", f"{folder.label} is a LoRA adapter of rank {rank}.")]
    if trained_on and _last_part(trained_on) != _last_part(base.model):
        doubt = f"{folder.label} was trained on {trained_on}, and is served on {base.label}."
        checks.append(Check(NAME, "warning", doubt, "If their weights differ, its answers will be poor."))
    return rank, checks


def _unsupported_feature(config: dict[str, Any]) -> str | None:
    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        return f"peft_type {config['peft_type']}"
    saved = config.get("modules_to_save")
    if whole := [
        one for one in (saved if isinstance(saved, list) else []) if one not in ("classifier", "score")
    ]:
        return f"modules_to_save {whole}"
    if config.get("bias") not in (None, "none"):
        return f"bias {config['bias']}"
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        return f"init_lora_weights {config['init_lora_weights']}"
    return next((feature for feature in _UNSUPPORTED if config.get(feature)), None)


def _misfit(shapes: Shapes, facts: ModelFacts | None) -> str | None:
    body = facts and facts.body
    if not (facts and body):
        return None
    for name, shape in shapes.items():
        if not (found := _TEXT_TENSOR.fullmatch(name)) or len(shape) != 2:
            continue
        layer, module, half = found.groups()
        width = shape[1] if half == "A" else shape[0]
        if module in _AS_WIDE_AS_THE_MODEL[half] and width != body.width and not facts.experts:
            return f"it is for a model {width} wide, and that one is {body.width}"
        if int(layer) >= body.depth:
            return f"it changes layer {layer}, and that model has {body.depth}"
    return None


def _last_part(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower().removeprefix("meta-")
