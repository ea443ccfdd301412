"""Which of a model's files vLLM reads."""

import contextlib
import json
import posixpath
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from .hub import RemoteFile
from .protocol import AgentError, Json

INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # of a sentence-transformers model: its layers, each with a folder
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".ot", ".onnx", ".tflite")
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in vLLM's order
_LARGEST_SIDE_FILE = 200 << 20
# What single architectures of vLLM 0.32.0 open by name.
_NAMED_FILES = (
    "sparse_linear.pt",
    "colbert_linear.pt",
    "mask_embedding.pt",
    "joint_head.safetensors",
    "readout.safetensors",
)
_NAMED_FOLDERS = ("audio_tokenizer", "whisper-large-v3")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_ENCODERS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # vLLM's order
SENTENCE_CONFIGS = tuple(f"sentence_{encoder}_config.json" for encoder in _ENCODERS)
ADAPTER_CONFIG = "adapter_config.json"
BESIDE_CONFIG = (
    MODULES, *SENTENCE_CONFIGS, "params.json", "hf_quant_config.json", _TOKENIZER_CONFIG, ADAPTER_CONFIG,
)  # fmt: skip
TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args)\w*\.\w+")


def choose_files(
    files: list[RemoteFile], load_format: str, read_index: Callable[[], Json]
) -> list[RemoteFile]:
    """Return one copy of the main weights, and the small files. Many repositories hold several copies."""
    files = _inside_the_folder(files)
    top = [file for file in files if "/" not in file.path]
    safetensors = [file for file in top if file.path.endswith(".safetensors")]
    consolidated = [file for file in safetensors if file.path.startswith("consolidated")]
    if load_format == "mistral" and consolidated:
        weights = consolidated
    elif safetensors and any(file.path == INDEX for file in top):
        listed = set(read_index()["weight_map"].values())
        weights = [file for file in files if file.path in listed] or safetensors
    else:
        weights = [file for file in safetensors if file not in consolidated] or consolidated
    pickled = [file for file in top if file.path.endswith((".bin", ".pt"))]
    weights = weights or [file for file in pickled if not TRAINER_STATE.fullmatch(file.path)]
    if not weights:
        raise AgentError("The model has no .safetensors or .bin weights.", "Check serve.model.")
    side = [file for file in files if not file.path.endswith(WEIGHTS) and file.size <= _LARGEST_SIDE_FILE]
    return [*side, *weights]


def extra_weights(files: list[RemoteFile], chosen: list[RemoteFile], modules: Any) -> list[RemoteFile]:
    """Return the weights that vLLM reads beside the `chosen` ones: of modules, adapters and heads."""
    files = _inside_the_folder(files)
    adapters = [
        posixpath.dirname(file.path)
        for file in files
        if file.path.endswith(f"/{ADAPTER_CONFIG}") and "checkpoint-" not in file.path  # left by training
    ]
    extra = [file for file in files if file.path in _NAMED_FILES]
    for folder in dict.fromkeys([*module_folders(modules), *adapters, *_NAMED_FOLDERS]):
        inside = [file for file in files if posixpath.dirname(file.path) == folder]
        safetensors = [file for file in inside if file.path.endswith(".safetensors")]
        extra += safetensors or [file for file in inside if file.path.endswith((".bin", ".pt"))]
    return [file for file in extra if file not in chosen]


def module_folders(modules: Any) -> dict[str, str]:
    """Return the class name of each module in a parsed modules.json, by its subfolder."""
    listed = modules.get("modules") if isinstance(modules, dict) else modules
    folders = {}
    for module in listed if isinstance(listed, list) else []:
        if isinstance(module, dict) and isinstance(module.get("path"), str):
            folder = posixpath.normpath(module["path"])
            if folder != "." and is_inside(folder):
                folders[folder] = str(module.get("type")).rpartition(".")[2]
    return folders


def missing_parts(folder: Path) -> list[str]:
    """Return the files that a model lacks and that vLLM does without, giving other vectors with no error."""
    missing = []
    for name, kind in module_folders(beside_config(folder).get(MODULES)).items():
        if kind in ("Pooling", "Dense") and not (folder / name / "config.json").exists():
            missing.append(f"{name}/config.json")
        if kind == "Dense" and not any((folder / name / file).exists() for file in MODULE_WEIGHTS):
            missing.append(f"{name}/{MODULE_WEIGHTS[0]}")
    # Only an embedding model's own code applies the adapters that it ships with.
    is_an_embedder = (folder / MODULES).exists()
    for config in sorted(folder.glob("adapters/*/adapter_config.json")) if is_an_embedder else []:
        if not any(config.parent.glob("adapter_model.*")):
            missing.append(f"adapters/{config.parent.name}/adapter_model.safetensors")
    return missing


def beside_config(folder: Path) -> Json:
    """Return the parsed files, by name, that vLLM reads along with config.json, if they are readable."""
    found: Json = {}
    for name in BESIDE_CONFIG:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            found[name] = json.loads((folder / name).read_bytes())
    tokenizer = found.pop(_TOKENIZER_CONFIG, None)
    if isinstance(tokenizer, dict):  # the whole file can be megabytes of tokens
        found[_TOKENIZER_CONFIG] = {key: tokenizer[key] for key in tokenizer if key == "model_max_length"}
    return found


def _inside_the_folder(files: list[RemoteFile]) -> list[RemoteFile]:
    return [file for file in files if is_inside(file.path)]


def is_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in PurePosixPath(path).parts
