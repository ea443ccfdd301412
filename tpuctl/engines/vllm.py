"""`vllm serve`."""

import re
from collections.abc import Sequence
from typing import Any

from tpuctl.engines.base import COMPLETIONS, Call, Engine
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args, json_flag, lora_adapters, render_args

PINNED_VERSION = "0.32.0"
PINNED_IMAGE_VERSION = "0.31.0"  # the newest tag that is known to exist
IMAGE = "vllm/vllm-tpu"
PYTHON = "3.12"
_OWN_LAUNCHER = re.compile(r"(\S*/)?(vllm serve|python[\d.]*( -u)? -m vllm\.[\w.]+( serve)?)( --model)?")
_API_SERVER = re.compile(r"vllm[./]entrypoints[./]\S*api_server")
_PATH_FLAGS = (
    "config", "chat-template", "tokenizer", "hf-config-path", "generation-config",
    "tool-parser-plugin", "reasoning-parser-plugin",
)  # fmt: skip


class Vllm(Engine):
    pin_key = "Vllm"
    pinned_version = PINNED_VERSION
    device_library = "jax"
    models_route = "/v1/models"
    idle_gauges: Sequence[str] = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    work_counters: Sequence[str] = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    phases: Sequence[tuple[str, str]] = (
        ("configuring", r"non-default args|Resolved architecture"),
        (
            "loading weights",
            r"Loading model with|Loading weights from|Loading safetensors|Found weights from",
        ),
        ("compiling", r"KV cache size:|Compiling sampling|Precompile "),
        ("starting the API", r"init engine .* took"),
        ("serving", r"Application startup complete"),
    )

    def command(self, server: Server, model_path: str, defaults: Args) -> list[str]:
        # The folder is served, not the Hub id: the JAX loader ignores --revision.
        return [
            *(server.launcher or ["vllm", "serve"]),
            *(["--model"] if _needs_the_model_flag(server.launcher) else []),
            model_path,
            # The defaults come first, and win: one that repeats a flag has the user's value in it.
            *render_args({**defaults, **server.args, **defaults}),
            # Last, where they win over any other spelling and over a --config file.
            *("--served-model-name", server.served_name),
            *("--host", "127.0.0.1"),
            *("--port", str(server.port)),
        ]

    def requirements(self, version: str | None) -> list[str]:
        return [f"vllm-tpu=={version}"]

    def bounds(self, version: str | None) -> list[str]:
        # 0.32.0 is the first to set this limit itself.
        return ["transformers<5.20"] if re.match(r"0\.(2\d|3[01])\.", version or "") else []

    def environment(self, server: Server, model_path: str, cache: str) -> dict[str, str]:
        return {
            "PYTHONUNBUFFERED": "1",
            "VLLM_XLA_CACHE_PATH": cache,
            "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # limits.ready decides, not vLLM's ten minutes
            "TPU_LOG_DIR": "disabled",  # libtpu's own log files grow without bound
        }

    def loaded_models(self, listing: Any) -> dict[str, str | None]:
        return {entry["id"]: entry.get("root") for entry in listing["data"]}

    def proofs(self, server: Server) -> list[Call]:
        # Not a chat: a base model has no template. No seed: the TPU backend answers it with a 500.
        model = server.served_name
        text = "The capital of France is"
        return [
            Call(COMPLETIONS, {"model": model, "prompt": text, "max_tokens": 8, "temperature": 0}, "choices"),
            Call("/v1/embeddings", {"model": model, "input": text}, "data"),
            Call("/v1/rerank", {"model": model, "query": text, "documents": ["Paris"]}, "results"),
            Call("/classify", {"model": model, "input": text}, "data"),
            Call("/pooling", {"model": model, "input": text}, "data"),
        ]


def load_adapter(name: str, path: str) -> Call:
    # Not with `load_inplace`, which has vLLM read the files again at every step.
    return Call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})


def unload_adapter(name: str) -> Call:
    return Call("/v1/unload_lora_adapter", {"lora_name": name})


def is_vllms_own(launcher: Sequence[str]) -> bool:
    """Whether the launcher starts vLLM directly, and so changes no flag or variable."""
    return bool(_OWN_LAUNCHER.fullmatch(" ".join(launcher)))


def paths_in(args: Args) -> list[str]:
    """Return the absolute paths that the flags tell vLLM to read, besides the model's."""
    named = [args.get(flag) for flag in _PATH_FLAGS]
    named += [json_flag(args, "speculative-config").get("model")]
    named += [path for _, path in lora_adapters(args)]
    # Docker cannot mount a path with a colon in it.
    return sorted({path for path in named if isinstance(path, str) and re.fullmatch(r"/[^:\n]+", path)})


def _needs_the_model_flag(launcher: Sequence[str]) -> bool:
    """Whether the path must follow `--model`.

    vLLM's api_server ignores a bare one, and serves its default.
    """
    line = " ".join(launcher)
    passes_it_on = re.search(r"""--model[= ]?["']?(\$|$)""", line)
    return bool(_API_SERVER.search(line)) and not passes_it_on
