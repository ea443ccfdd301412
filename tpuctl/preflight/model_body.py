"""What a model's speed depends on, beyond what its memory does."""

from pydantic import BaseModel, ConfigDict

from tpuctl.preflight.model_config import Fields


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    depth: int  # all layers, with or without a KV cache
    width: int
    vocabulary: int
    looked_up: int = 0  # parameters in tables, of which a token reads one row
    sparse_layers: int = 0
    experts_per_token: int = 0
    sliding_layers: int = 0
    shared_layers: int = 0  # that read another layer's KV cache
    full_kv_heads: int = 0  # of the layers that see every token, where those differ from the rest
    full_head_dim: int = 0


def read_body(fields: Fields, depth: int, width: int, sparse_layers: int) -> Body:
    vocabulary = fields.number("vocab_size")
    for_each_layer = fields.number("vocab_size_per_layer_input") * fields.number(
        "hidden_size_per_layer_input"
    )
    own_embeddings = 0 if fields.get("tie_word_embeddings", True) else vocabulary * width
    return Body(
        depth=depth,
        width=width,
        vocabulary=vocabulary,
        looked_up=own_embeddings + depth * for_each_layer,
        sparse_layers=sparse_layers,
        experts_per_token=fields.number("num_experts_per_tok", "experts_per_token", "top_k_experts"),
        sliding_layers=_sliding_layers(fields, depth),
        shared_layers=fields.number("num_kv_shared_layers"),
        full_kv_heads=fields.number("num_global_key_value_heads"),
        full_head_dim=fields.number("global_head_dim"),
    )


def _sliding_layers(fields: Fields, depth: int) -> int:
    if not (fields.number("sliding_window") and fields.get("use_sliding_window", True)):
        return 0
    if isinstance(kinds := fields.get("layer_types"), list):
        return kinds.count("sliding_attention")
    usual = {"gemma2": 2, "gemma3_text": 6}.get(fields.text("model_type"))
    one_full_in = fields.number("sliding_window_pattern") or usual
    return depth - depth // one_full_in if one_full_in else depth
