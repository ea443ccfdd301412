"""`vllm serve`."""

from collections.abc import Sequence

from tpuctl.engines.base import Proof
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args, render_args

PINNED_VERSION = "0.32.0"
PINNED_IMAGE_VERSION = "0.31.0"  # the newest tag that is known to exist
IMAGE = "vllm/vllm-tpu"
PYTHON = "3.12"


class Vllm:
    health_path = "/health"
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
            model_path,
            *render_args({**defaults, **server.args}),
            # Last, where they win over any other spelling and over a --config file.
            *("--served-model-name", server.served_name),
            *("--host", "127.0.0.1"),
            *("--port", str(server.port)),
        ]

    def environment(self, cache: str) -> dict[str, str]:
        return {
            "PYTHONUNBUFFERED": "1",
            "VLLM_XLA_CACHE_PATH": cache,
            "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # limits.ready decides, not vLLM's ten minutes
            "TPU_LOG_DIR": "disabled",  # libtpu's own log files grow without bound
        }

    def proofs(self, server: Server) -> list[Proof]:
        # Not a chat: a base model has no template. No seed: the TPU backend answers it with a 500.
        model, text = server.served_name, "The capital of France is"
        return [
            Proof(
                "/v1/completions",
                {"model": model, "prompt": text, "max_tokens": 8, "temperature": 0},
                "choices",
            ),
            Proof("/v1/embeddings", {"model": model, "input": text}, "data"),
        ]
