"""Whether a folder of the user's own holds a model that can be served, and which of its files that takes."""

import re
from dataclasses import dataclass

from tpuctl.agent.hub import RemoteFile
from tpuctl.agent.model_files import (
    ADAPTER_CONFIG,
    INDEX,
    MODULES,
    TRAINER_STATE,
    WEIGHTS,
    choose_files,
    extra_weights,
    module_folders,
)
from tpuctl.agent.protocol import AgentError
from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts, read_facts
from tpuctl.preflight.model_folder import ModelFolder, NoHeaderError, Shapes, UnusableError, count_parameters
from tpuctl.recipe.serve import Server

NAME = "weights"  # of its checks
_SAVE = "save_pretrained(FOLDER)"
# What other trainers leave, by a pattern of its files, with the way to a model that vLLM loads.
_FOREIGN = (
    (
        r"global_step\d+/.*|zero_to_fp32\.py",
        "a DeepSpeed checkpoint",
        f"Run its zero_to_fp32.py, then {_SAVE}.",
    ),
    (
        r"(.*/)?([^/]*\.distcp|pytorch_model_fsdp[^/]*|model_world_size_\d+_rank_\d+\.pt)",
        "a sharded PyTorch checkpoint",
        f"Merge it, as `accelerate merge-weights` does, then {_SAVE}.",
    ),
    (
        r"(.*/)?(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|flax_model[^/]*\.msgpack)",
        "a JAX checkpoint",
        "Convert it to Hugging Face's format with its trainer's exporter, such as MaxText's to_huggingface.",
    ),
    (r"[^/]*\.(ckpt|pth|nemo)", "a trainer's own checkpoint", f"Load it into its model, then {_SAVE}."),
    (r"[^/]*\.gguf", "in GGUF format", "vLLM cannot load that on a TPU. Use the model's safetensors."),
)
_TOKENIZER = re.compile(r"(tokenizer|vocab|tekken|spiece|sentencepiece)(?!_config).*|.*\.(tiktoken|model)")
_NO_TOKENIZER_NEEDED = ("tokenizer", "skip-tokenizer-init", "config", "trust-remote-code")
_WRAPPERS = {
    "_orig_mod.": "Save the model itself, and not what torch.compile made of it.",
    "module.": "Save the model itself, and not its DistributedDataParallel wrapper.",
    "base_model.model.": f"Merge the adapter in with merge_and_unload(), then {_SAVE}.",
}
_NOT_THE_MODELS = re.compile(
    r".*\.(jsonl|csv|tsv|parquet|arrow|log|out|md|ipynb|sh|zip|tar|gz|ckpt|png|pdf)|events\.out\..*|trainer_state\.json"
)


@dataclass(frozen=True)
class Reviewed:
    checks: list[Check]
    facts: ModelFacts | None = None


def needed_files(folder: ModelFolder, load_format: str) -> list[str]:
    """Return the files that vLLM reads: no checkpoints, logs or data. Raises UnusableError."""
    listed = [RemoteFile(name, size, None) for name, size in sorted(folder.sizes.items())]
    try:
        main = choose_files(listed, load_format, lambda: folder.json(INDEX))
    except AgentError:
        raise _without_weights(folder) from None
    except (LookupError, TypeError, AttributeError):
        raise UnusableError(f"{folder.label}/{INDEX} has no weight_map.", "Save the model again.") from None
    modules = folder.json(MODULES)
    extra = [file.path for file in extra_weights(listed, main, modules)]
    weights = [file.path for file in main if file.path.endswith(WEIGHTS)] + extra
    in_use = {"", "additional_chat_templates", *module_folders(modules)}
    in_use |= {name.rpartition("/")[0] for name in weights}
    beside = [
        file.path
        for file in main
        if file.path.rpartition("/")[0] in in_use
        and not (_NOT_THE_MODELS.fullmatch(file.path) or TRAINER_STATE.fullmatch(file.path))
    ]
    return sorted({*beside, *weights})


def review(folder: ModelFolder, server: Server, load_format: str) -> Reviewed:
    """Check a model's folder and read its facts. Raises UnusableError for one that cannot be served."""
    if not folder.sizes:
        raise UnusableError(
            f"There is no {folder.label}/config.json, nor any other file.", "Check serve.model."
        )
    names = needed_files(folder, load_format)
    weights = [name for name in names if name.endswith(WEIGHTS) and "/" not in name]
    if all(name.startswith("adapter_model.") for name in weights) and ADAPTER_CONFIG in names:
        raise only_an_adapter(folder.label, folder.json(ADAPTER_CONFIG))
    config = folder.json("config.json")
    if not isinstance(config, dict) and "params.json" not in names:  # Mistral's own format has that
        raise _foreign(folder) or UnusableError(
            f"There is no {folder.label}/config.json, or it is not a mapping.",
            f"Save the model with {_SAVE}, or copy that file from the model that it was trained from.",
        )
    _require_every_shard(folder, weights)
    shapes: Shapes = {}
    faults: list[UnusableError] = []
    try:
        shapes = folder.shapes(name for name in weights if name.endswith(".safetensors"))
    except NoHeaderError as error:
        faults.append(error)
    if server.kind.is_vllm and not server.launcher:
        _require_plain_names(folder, shapes)
        faults += _lack_of_a_tokenizer(folder, server, config)
    # A bucket's files may be for an image with a loader of its own, and 0.1.0 let them pass.
    if faults and not server.in_a_bucket:
        raise faults[0]
    stored = sum(folder.sizes[name] for name in weights)
    facts = read_facts(config, count_parameters(shapes) or None, stored, folder.json)
    found = f"{folder.label}: {len(names)} files, {sum(map(folder.sizes.__getitem__, names)) / 1e9:,.2f} GB."
    checks = [Check(NAME, "pass", found), *(Check(NAME, "warning", one.message, one.hint) for one in faults)]
    if any(name.startswith("optimizer") and TRAINER_STATE.fullmatch(name) for name in folder.sizes):
        left_out = f"{folder.label} is a trainer's checkpoint. Its optimizer's state is left out."
        checks.append(Check(NAME, "warning", left_out))
    return Reviewed(checks, facts)


def only_an_adapter(label: str, config: object) -> UnusableError:
    base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    return UnusableError(
        f"{label} holds only an adapter{f' for {base}' if base else ''}, and not a whole model.",
        f"Set serve.model to {base or 'the model that it was trained on'}, and name it in serve.adapters. "
        f"Or merge the two with PEFT's merge_and_unload(), then {_SAVE}.",
    )


def _without_weights(folder: ModelFolder) -> UnusableError:
    is_a_model = re.compile(rf"(.+)/(config\.json|{ADAPTER_CONFIG})")
    inner = {found[1] for name in folder.sizes if (found := is_a_model.fullmatch(name))}
    inner = {
        one for one in inner if any(n.startswith(f"{one}/") and n.endswith(WEIGHTS) for n in folder.sizes)
    }
    if not inner:
        return _foreign(folder) or UnusableError(
            f"{folder.label} has no .safetensors or .bin weights.", f"Save the model with {_SAVE}."
        )
    latest = max(
        inner, key=lambda name: ("final" in name, [*map(int, re.findall(r"[0-9]{1,18}", name))], name)
    )
    what = "is a trainer's output folder, and holds" if "checkpoint" in latest else "holds"
    return UnusableError(
        f"{folder.label} {what} weights only in its subfolders.",
        f"Name one of them, such as {folder.label}/{latest}",
    )


def _foreign(folder: ModelFolder) -> UnusableError | None:
    for pattern, what, hint in _FOREIGN:
        if any(re.fullmatch(pattern, name) for name in folder.sizes):
            return UnusableError(f"{folder.label} is {what}, and not a model that vLLM loads.", hint)
    return None


def _require_every_shard(folder: ModelFolder, weights: list[str]) -> None:
    if all(name.startswith(("pytorch_model_fsdp", "model_world_size")) for name in weights):
        raise _foreign(folder) or _without_weights(folder)
    index = folder.json(INDEX) if INDEX in folder.sizes else None
    listed = set(map(str, index["weight_map"].values())) if index and index.get("weight_map") else set()
    # An index that names none of the files is a leftover of an earlier save.
    if listed & set(weights) and (missing := sorted(listed - set(folder.sizes))):
        raise UnusableError(
            f"{folder.label} lacks {missing[0]}, which its {INDEX} names.", "Copy or save all of it again."
        )


def _require_plain_names(folder: ModelFolder, shapes: Shapes) -> None:
    for prefix, hint in _WRAPPERS.items():
        if shapes and all(name.startswith(prefix) for name in shapes):
            raise UnusableError(f"The names of the tensors in {folder.label} start with {prefix!r}.", hint)


def _lack_of_a_tokenizer(folder: ModelFolder, server: Server, config: object) -> list[UnusableError]:
    if any(map(_TOKENIZER.fullmatch, folder.sizes)) or any(map(server.args.get, _NO_TOKENIZER_NEEDED)):
        return []
    base = config.get("_name_or_path") if isinstance(config, dict) else None
    is_a_checkpoint = "trainer_state.json" in folder.sizes or any(map(TRAINER_STATE.fullmatch, folder.sizes))
    what = "is a trainer's checkpoint, and has" if is_a_checkpoint else "has"
    hint = (
        f"Save one into it with tokenizer.{_SAVE}, or use another model's: "
        f"--set serve.args.tokenizer={base or 'BASE_MODEL'}"
    )
    return [UnusableError(f"{folder.label} {what} no tokenizer.", hint)]
