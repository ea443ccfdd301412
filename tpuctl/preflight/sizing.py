"""The parallelism and context length that a recipe leaves to tpuctl."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpuctl.recipe.server_args import Args

GIB = 1 << 30
# Compile time and kernel memory grow with the context, and a first start should work.
LONGEST_DEFAULT_CONTEXT = 8192
_UNKNOWN_MODEL_CONTEXT = 2048
_CONTEXT_STEP = 256
_DEFAULT_UTILISATION = 0.92
_MARGIN = 0.9
DEPENDS_ON = (
    "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size",
    "max-model-len", "gpu-memory-utilization",
)  # fmt: skip


@dataclass(frozen=True)
class ModelShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int | None

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None) -> "ModelShape | None":
        if not isinstance(config, Mapping):
            return None
        fields = {**config, **(config.get("text_config") or {})}

        def first(*names: str) -> int | None:
            return next((fields[n] for n in names if type(fields.get(n)) is int and fields[n] > 0), None)

        layers, heads = first("num_hidden_layers", "n_layer"), first("num_attention_heads", "n_head")
        width = first("hidden_size", "n_embd")
        head_dim = first("head_dim") or (width and heads and width // heads)
        if not (layers and heads and head_dim):
            return None
        positions = first("max_position_embeddings", "n_positions")
        return cls(layers, heads, first("num_key_value_heads") or heads, head_dim, positions)

    def splits_over(self, devices: int) -> bool:
        return self.heads % devices == 0 and (self.kv_heads % devices == 0 or devices % self.kv_heads == 0)

    def kv_bytes_per_token(self, tensor_parallel: int) -> int:
        """In bf16, with the TPU kernels' padding, and with KV heads copied up to the device count."""
        heads = max(self.kv_heads, tensor_parallel)
        if self.head_dim == 64:
            return self.layers * 2 * (heads + heads % 2) * 64 * 2
        return self.layers * 2 * heads * math.ceil(self.head_dim / 128) * 128 * 2


def default_args(
    args: Args, shape: ModelShape | None, weight_bytes: int, devices: int, hbm_gib: float | None
) -> Args:
    """Values for the flags that `args` lacks. `hbm_gib` is one device's memory."""
    defaults: Args = {}
    others = int(_number(args, "pipeline-parallel-size", 1) * _number(args, "data-parallel-size", 1))
    available = max(devices // others, 1)
    fitting = [
        n for n in range(1, available + 1) if available % n == 0 and (not shape or shape.splits_over(n))
    ]
    tensor_parallel = int(_number(args, "tensor-parallel-size", fitting[-1]))
    if "tensor-parallel-size" not in args:
        defaults["tensor-parallel-size"] = tensor_parallel
    if "max-model-len" not in args:
        context = min((shape and shape.positions) or _UNKNOWN_MODEL_CONTEXT, LONGEST_DEFAULT_CONTEXT)
        if shape and hbm_gib:
            sharing = tensor_parallel * _number(args, "pipeline-parallel-size", 1)
            usable = sharing * hbm_gib * GIB * _number(args, "gpu-memory-utilization", _DEFAULT_UTILISATION)
            tokens = (usable - weight_bytes) * _MARGIN / shape.kv_bytes_per_token(tensor_parallel)
            context = min(context, max(int(tokens // _CONTEXT_STEP), 1) * _CONTEXT_STEP)
        defaults["max-model-len"] = context
    return defaults


def _number(args: Args, name: str, default: float) -> float:
    try:
        return float(str(args.get(name, default)))
    except ValueError:
        return default
