"""The files of a user's folder that vLLM reads. No other leaves the machine, since it may be their data."""

import posixpath
import re

from tpuctl.agent.hub import RemoteFile
from tpuctl.agent.model_files import (
    ADAPTER_CONFIG,
    INDEX,
    MODULES,
    WEIGHTS,
    choose_files,
    extra_weights,
    module_folders,
)
from tpuctl.agent.protocol import AgentError
from tpuctl.preflight.model_folder import ModelFolder, UnusableError

SAVE = "save_pretrained(FOLDER)"
_CONFIGS = re.compile(
    r"((generation|adapter|tokenizer|\w*processor|feature_extractor|\w*quant\w*|sentence_[\w-]+)_)?config\.json"
)
_BESIDE_THE_WEIGHTS = re.compile(
    rf"""{_CONFIGS.pattern}
    | (params|modules|special_tokens_map|added_tokens|normalizer|config_sentence_transformers|.*\.index)\.json
    | (tokenizer|vocab|merges|tekken|chat_template)(_v?\d+)?(\.(json|txt|model(\.v\w+)?))?
    | .*\.(jinja|tiktoken|spm) | .*(piece|spm|tiktoken|tokenizer).*\.model | bpe\.codes""",
    re.VERBOSE,
)
_OWN_CODE = "auto_map"
_NAMED = 5  # files in a message
# What other trainers leave, by a pattern of its files, with the way to a model that vLLM loads.
_FOREIGN = (
    (
        r"global_step\d+/.*|zero_to_fp32\.py",
        "a DeepSpeed checkpoint",
        f"Run its zero_to_fp32.py, then {SAVE}.",
    ),
    (
        r"(.*/)?([^/]*\.distcp|pytorch_model_fsdp[^/]*|model_world_size_\d+_rank_\d+\.pt)",
        "a sharded PyTorch checkpoint",
        f"Merge it, as `accelerate merge-weights` does, then {SAVE}.",
    ),
    (
        r"(.*/)?(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|flax_model[^/]*\.msgpack)",
        "a JAX checkpoint",
        "Convert it to Hugging Face's format with its trainer's exporter, such as MaxText's to_huggingface.",
    ),
    (r"[^/]*\.(ckpt|pth|nemo)", "a trainer's own checkpoint", f"Load it into its model, then {SAVE}."),
    (r"[^/]*\.gguf", "in GGUF format", "vLLM cannot load that on a TPU. Use the model's safetensors."),
)


def needed_files(folder: ModelFolder, load_format: str) -> list[str]:
    """Return one copy of the weights, and what is read along with them. Raises UnusableError."""
    listed = [RemoteFile(name, size, None) for name, size in sorted(folder.sizes.items())]
    try:
        main = choose_files(listed, load_format, lambda: folder.json(INDEX))
        indexed = set(folder.json(INDEX)["weight_map"].values()) if INDEX in folder.sizes else set()
    except AgentError:
        raise without_weights(folder) from None
    except (LookupError, TypeError, AttributeError):
        raise UnusableError(f"{folder.label}/{INDEX} has no weight_map.", "Save the model again.") from None
    weights = {file.path for file in main if file.path.endswith(WEIGHTS)}
    small = {file.path for file in main} - weights
    if whole := {name for name in weights if not name.startswith("adapter_model.")}:
        weights = whole  # an adapter that was merged in may still lie there
        small.discard(ADAPTER_CONFIG)
    if not indexed & weights:
        small.discard(INDEX)  # an earlier save has left it, and vLLM would go by it

    code = _own_code(folder, small)
    modules = folder.json(MODULES)
    for file in extra_weights(listed, main, modules):
        is_an_adapter = posixpath.basename(file.path).startswith("adapter_model.")
        if code or modules or not is_an_adapter:  # only such a model applies adapters of its own
            weights.add(file.path)
    in_use = {"additional_chat_templates", *module_folders(modules), *map(posixpath.dirname, weights), ""}
    beside = {
        name
        for name in small
        if posixpath.dirname(name) in in_use and _BESIDE_THE_WEIGHTS.fullmatch(posixpath.basename(name))
    }
    return sorted(weights | beside | code)


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _own_code(folder: ModelFolder, small: set[str]) -> set[str]:
    """Return the modules that a model's configs name, and the files that those import or name."""
    configs = [folder.json(name) for name in small if _CONFIGS.fullmatch(name) or name == MODULES]
    texts = [str(one[_OWN_CODE]) for one in configs if isinstance(one, dict) and _OWN_CODE in one]
    texts += [str(one) for one in configs if isinstance(one, list)]
    found: set[str] = set()
    for text in texts:  # it grows
        for name in sorted(small - found):
            stem = re.escape(name.removesuffix(".py").replace("/", "."))
            imported = rf"""["']{stem}\.\w+["']|(from +\.?|from +\. +import\b.*\b|^import +){stem}\b"""
            if name.endswith(".py") and re.search(imported, text, re.MULTILINE):
                found.add(name)
                texts.append(folder.text(name) or "")
            elif f'"{name}"' in text or f"'{name}'" in text:
                found.add(name)
    return found


def without_weights(folder: ModelFolder) -> UnusableError:
    is_a_model = re.compile(rf"(.+)/(config\.json|{ADAPTER_CONFIG})")
    inner = {found[1] for name in folder.sizes if (found := is_a_model.fullmatch(name))}
    inner = {
        one for one in inner if any(n.startswith(f"{one}/") and n.endswith(WEIGHTS) for n in folder.sizes)
    }
    if not inner:
        return foreign_checkpoint(folder) or UnusableError(
            f"{folder.label} has no .safetensors or .bin weights.", f"Save the model with {SAVE}."
        )
    latest = max(
        inner, key=lambda name: ("final" in name, [*map(int, re.findall(r"[0-9]{1,18}", name))], name)
    )
    what = "is a trainer's output folder, and holds" if "checkpoint" in latest else "holds"
    return UnusableError(
        f"{folder.label} {what} weights only in its subfolders.",
        f"Name one of them, such as {folder.label}/{latest}",
    )


def foreign_checkpoint(folder: ModelFolder) -> UnusableError | None:
    for pattern, what, hint in _FOREIGN:
        if any(re.fullmatch(pattern, name) for name in folder.sizes):
            return UnusableError(f"{folder.label} is {what}, and not a model that vLLM loads.", hint)
    return None
