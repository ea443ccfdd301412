"""Whether a folder of the user's own holds a model that can be served."""

import re
from dataclasses import dataclass

from tpuctl.agent.model_files import ADAPTER_CONFIG, INDEX, TRAINER_STATE, WEIGHTS
from tpuctl.preflight.check import Check
from tpuctl.preflight.model_facts import ModelFacts, read_facts
from tpuctl.preflight.model_folder import ModelFolder, NoHeaderError, Shapes, UnusableError, count_parameters
from tpuctl.preflight.needed_files import SAVE, foreign_checkpoint, needed_files, some_of, without_weights
from tpuctl.recipe.serve import Server

NAME = "weights"  # of its checks
_SINGLE = "model.safetensors"
_SHARD = re.compile(r".+-[0-9]{5}-of-([0-9]{5})\.\w+")
_TOKENIZER = re.compile(r"(tokenizer|vocab|tekken|spiece|sentencepiece)(?!_config).*|.*\.(tiktoken|model)")
_NO_TOKENIZER_NEEDED = ("tokenizer", "skip-tokenizer-init", "config", "trust-remote-code")
_WRAPPERS = {
    "_orig_mod.": "Save the model itself, and not what torch.compile made of it.",
    "module.": "Save the model itself, and not its DistributedDataParallel wrapper.",
    "base_model.model.": f"Merge the adapter in with merge_and_unload(), then {SAVE}.",
}


@dataclass(frozen=True)
class Reviewed:
    checks: list[Check]
    facts: ModelFacts | None = None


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
        raise foreign_checkpoint(folder) or UnusableError(
            f"There is no {folder.label}/config.json, or it is not a mapping.",
            f"Save the model with {SAVE}, or copy that file from the model that it was trained from.",
        )
    _require_every_shard(folder, weights)
    folder.require_fetched(names)
    shapes: Shapes = {}
    faults = _two_copies(folder, weights)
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
    others = sorted(
        {name.partition("/")[0] for name in folder.sizes} - {name.partition("/")[0] for name in names}
    )
    if others and server.is_local:
        found += f" Not sent: {some_of(others)}."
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
        f"Or merge the two with PEFT's merge_and_unload(), then {SAVE}.",
    )


def _require_every_shard(folder: ModelFolder, weights: list[str]) -> None:
    if all(name.startswith(("pytorch_model_fsdp", "model_world_size")) for name in weights):
        raise foreign_checkpoint(folder) or without_weights(folder)
    index = folder.json(INDEX) if INDEX in folder.sizes else None
    listed = set(map(str, index["weight_map"].values())) if index and index.get("weight_map") else set()
    # An index that names none of the files is a leftover of an earlier save.
    if listed & set(weights) and (missing := sorted(listed - set(folder.sizes))):
        raise UnusableError(
            f"{folder.label} lacks {missing[0]}, which its {INDEX} names.", "Copy or save all of it again."
        )
    # The index is written last, so a save that was cut short has none.
    counts = [int(found[1]) for name in weights if (found := _SHARD.fullmatch(name))]
    if counts and not listed & set(weights) and len(counts) < counts[0]:
        raise UnusableError(
            f"{folder.label} has only {len(counts)} of {counts[0]} shards.", "Copy or save all of it again."
        )


def _two_copies(folder: ModelFolder, weights: list[str]) -> list[UnusableError]:
    """transformers would load the single file, and vLLM the shards."""
    if (
        _SINGLE not in folder.sizes
        or _SINGLE in weights
        or not (shards := list(filter(_SHARD.fullmatch, weights)))
    ):
        return []
    message = f"{folder.label} holds two saves: {_SINGLE}, and shards such as {shards[0]}."
    return [UnusableError(message, f"Remove the older one. If that is the shards, remove {INDEX} too.")]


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
        f"Save one into it with tokenizer.{SAVE}, or use another model's: "
        f"--set serve.args.tokenizer={base or 'BASE_MODEL'}"
    )
    return [UnusableError(f"{folder.label} {what} no tokenizer.", hint)]
