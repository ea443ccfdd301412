"""The sums of HBM, as vllm-tpu does them: what the weights leave of its share is the KV cache."""

import json
import math
import re
from dataclasses import dataclass

from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.server_args import Args

GIB = 1 << 30
DEFAULT_UTILISATION = 0.92
_SUFFIXES = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


@dataclass(frozen=True)
class Budget:
    """Of one replica."""

    devices: int
    hbm_gib: float  # of each
    utilisation: float
    weight_bytes: float
    bytes_per_token: int

    @property
    def usable_bytes(self) -> float:
        return self.devices * self.hbm_gib * GIB * self.utilisation

    @property
    def tokens(self) -> int:
        return max(int((self.usable_bytes - self.weight_bytes) / self.bytes_per_token), 0)

    def needs(self, context: int) -> float:
        return self.weight_bytes + context * self.bytes_per_token


def budget(facts: ModelFacts, args: Args, hbm_gib: float) -> Budget:
    tensor_parallel = degree(args, "tensor")
    return Budget(
        devices=tensor_parallel * degree(args, "pipeline"),
        hbm_gib=hbm_gib,
        utilisation=utilisation(args),
        weight_bytes=weight_bytes(facts, args),
        bytes_per_token=kv_bytes_per_token(facts, args, tensor_parallel),
    )


def degree(args: Args, kind: str) -> int:
    value = args.get(f"{kind}-parallel-size")
    return value if isinstance(value, int) else 1


def utilisation(args: Args) -> float:
    try:
        share = float(str(args.get("gpu-memory-utilization", DEFAULT_UTILISATION)))
    except ValueError:
        return DEFAULT_UTILISATION
    return share if 0 < share <= 1 else DEFAULT_UTILISATION


def context_length(args: Args) -> int | None:
    """None where vLLM chooses one that fits."""
    written = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", str(args.get("max-model-len")).replace("_", ""))
    return int(float(written[1]) * _SUFFIXES[written[2]]) if written else None


def quantises_while_loading(facts: ModelFacts, args: Args) -> bool:
    extra = json.dumps({name: value for name, value in args.items() if name.startswith("additional-config")})
    return not facts.quantised_bits and ("quantization" in args or "quantization" in extra)


def weight_bytes(facts: ModelFacts, args: Args) -> float:
    if facts.quantised_bits:
        return facts.download_bytes
    return facts.parameters * (1 if quantises_while_loading(facts, args) else _value_bytes(args))


def kv_bytes_per_token(facts: ModelFacts, args: Args, tensor_parallel: int) -> int:
    """With the kernels' padding, and with KV heads copied until each device has one."""
    size = 1 if str(args.get("kv-cache-dtype")).startswith("fp8") else _value_bytes(args)
    if facts.latent:
        return facts.layers * sum(_padded(width, 128) for width in facts.latent) * size
    heads, in_a_word = math.ceil(facts.kv_heads / tensor_parallel), 4 // size
    if facts.head_dim == 64:  # a head's key and value share one row of 128
        values = _padded(heads, in_a_word) * 128
    else:
        values = _padded(2 * heads, in_a_word) * _padded(facts.head_dim, 128)
    return max(facts.layers * tensor_parallel * values * size, 1)


def gib(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"


def _value_bytes(args: Args) -> int:
    """Unless it is told otherwise, vLLM loads even a float32 checkpoint at 16 bits."""
    return 4 if args.get("dtype") in ("float32", "float") else 2


def _padded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
