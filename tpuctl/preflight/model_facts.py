"""What the memory sums need to know about a model, read from its config.json."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
# A nested config omits what equals its class's default.
_LEFT_OUT = {
    "gemma3_text": {
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072,
    },
    "llama": {"num_attention_heads": 32, "num_hidden_layers": 32, "hidden_size": 4096},
}  # fmt: skip
_MAY_GO_UNLOADED = ("vision_config", "audio_config", "num_nextn_predict_layers", "mtp_num_hidden_layers")


class ModelFacts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    layers: int  # that keep a KV cache
    heads: int  # zero if the shape is not known
    kv_heads: int
    head_dim: int
    parameters: int
    positions: int | None = None
    longest: int | None = None  # above `positions` where the config scales them
    latent: tuple[int, int] | None = None  # multi-head latent attention: its rank and its RoPE width
    quantised_bits: int | None = None
    stored_bytes: int | None = None
    counted: bool = True  # `parameters` is a count and not an estimate, and all of them are loaded
    plain_cache: bool = True  # every layer keeps every token, at the model's dtype

    @property
    def download_bytes(self) -> int:
        return self.stored_bytes or self.parameters * (self.quantised_bits or 16) // 8

    def splits_over(self, devices: int) -> bool:
        kv_heads = 1 if self.latent or not self.heads else self.kv_heads
        return self.heads % devices == 0 and (kv_heads % devices == 0 or devices % kv_heads == 0)


def read_facts(config: object, parameters: int | None, stored_bytes: int | None) -> ModelFacts | None:
    """Of a config that describes no transformer in known words, only the size is kept."""
    if not isinstance(config, Mapping):
        return None
    fields = _Fields(config)
    layers = fields.number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = fields.number("num_attention_heads", "n_head", "n_heads")
    width = fields.number("hidden_size", "n_embd", "d_model")
    head_dim = fields.number("head_dim") or (heads and width // heads)
    if not (layers and heads and head_dim):
        if not (parameters or stored_bytes):
            return None
        layers = heads = head_dim = 0
    kv_heads = fields.number("num_key_value_heads", "num_kv_heads") or heads
    kv_heads = 1 if fields.get("multi_query") and not fields.get("new_decoder_architecture") else kv_heads
    bits = _quantised_bits(fields.mapping("quantization_config"))
    counted = bool(parameters) and not bits and not any(map(fields.get, _MAY_GO_UNLOADED))
    if bits or not parameters:  # the Hub's count of packed weights is sometimes one of their containers
        wide = (fields.get("torch_dtype") or fields.get("dtype")) == "float32"
        parameters = (stored_bytes or 0) * 8 // (bits or (32 if wide else 16))
        parameters = parameters or _estimate(fields, layers, width, (heads + kv_heads) * head_dim)
    rank = fields.number("kv_lora_rank")
    positions = fields.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return ModelFacts(
        layers=_attention_layers(fields, layers),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        parameters=parameters,
        positions=positions or None,
        longest=_longest(fields, positions) or None,
        latent=(rank, fields.number("qk_rope_head_dim")) if rank else None,
        quantised_bits=bits,
        stored_bytes=stored_bytes,
        counted=counted,
        plain_cache=bool(heads) and not (rank or bits or _saves_cache(fields)),
    )


class _Fields(dict[str, Any]):
    """A multimodal model's language part, over the rest of its config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        for nested in ("thinker_config", "llm_config", "language_config", "text_config"):
            self.update(self.mapping(nested))
        for name, value in _LEFT_OUT.get(str(self.get("model_type")), {}).items():
            self.setdefault(name, value)

    def number(self, *names: str) -> int:
        return next((self[name] for name in names if type(self.get(name)) is int and self[name] > 0), 0)

    def mapping(self, name: str) -> Mapping[str, Any]:
        return value if isinstance(value := self.get(name), Mapping) else {}


def _quantised_bits(quantisation: Mapping[str, Any]) -> int | None:
    if not quantisation:
        return None
    fields = _Fields(quantisation)
    groups = [
        _Fields(g).mapping("weights")
        for g in fields.mapping("config_groups").values()
        if isinstance(g, Mapping)
    ]
    stated = [_Fields(part).number("bits", "w_bit", "num_bits") for part in (quantisation, *groups)]
    four = (
        fields.get("load_in_4bit")
        or "fp4" in f"{fields.get('quant_method')}{fields.get('quant_algo')}".lower()
    )
    return min(filter(None, stated), default=4 if four else 8)


def _estimate(fields: _Fields, layers: int, width: int, attention_width: int) -> int:
    """For a decoder with gated feed-forward layers. All experts count, since all are in memory."""
    inner, experts = fields.number("intermediate_size"), fields.number(*_EXPERTS)
    dense = 3 * width * inner or 8 * width * width
    expert = 3 * width * (fields.number("moe_intermediate_size") or inner)
    sparse = (
        layers // (fields.number("interleave_moe_layer_step", "decoder_sparse_step") or 1) if experts else 0
    )
    sparse = max(sparse - fields.number("first_k_dense_replace"), 0)
    feed_forward = (layers - sparse) * dense + sparse * (experts + fields.number("n_shared_experts")) * expert
    embeddings = fields.number("vocab_size") * width * (1 if fields.get("tie_word_embeddings", True) else 2)
    return layers * 2 * width * attention_width + feed_forward + embeddings


def _attention_layers(fields: _Fields, layers: int) -> int:
    kinds = fields.get("layer_types")
    if isinstance(kinds, list):
        return sum("attention" in str(kind) and "linear" not in str(kind) for kind in kinds) or layers
    return max(layers // (fields.number("full_attention_interval") or 1), 1)


def _saves_cache(fields: _Fields) -> bool:
    windowed = fields.number("sliding_window", "attention_chunk_size") and fields.get(
        "use_sliding_window", True
    )
    kinds = fields.get("layer_types")
    mixed = isinstance(kinds, list) and any(kind != "full_attention" for kind in kinds)
    hybrid = any("mamba" in key or "linear_" in key or "kv_shared" in key for key in fields)
    return bool(windowed or mixed or hybrid)


def _longest(fields: _Fields, positions: int) -> int:
    """Generous: vLLM's versions differ in which kinds of RoPE scaling lengthen the context."""
    rope = _Fields(fields.mapping("rope_scaling") or fields.mapping("rope_parameters"))
    factor = rope.get("factor")
    scales = isinstance(factor, int | float) and 1 < factor < 1e6 and rope.get("rope_type") != "llama3"
    base = rope.number("original_max_position_embeddings") or positions
    return max(positions, int(base * factor) if scales and factor else 0, fields.number("model_max_length"))
