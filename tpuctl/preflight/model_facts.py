"""What the checks and the defaults need to know about a model, read from its own files."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from tpuctl.agent.model_files import SENTENCE_CONFIGS
from tpuctl.preflight import model_traits as traits
from tpuctl.preflight.model_body import Body, read_body
from tpuctl.preflight.model_config import Fields, ReadBeside

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_LENGTHS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length",
    "max_target_positions", "max_sequence_length", "max_seq_length", "seq_len",
)  # fmt: skip
_MAY_GO_UNLOADED = ("vision_config", "audio_config", "num_nextn_predict_layers", "mtp_num_hidden_layers")


class Experts(BaseModel):
    """The routed experts of a mixture. Each has three matrices of `width` by `inner`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    count: int  # in all layers together
    width: int
    inner: int

    @property
    def parameters(self) -> int:
        return self.count * 3 * self.width * self.inner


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
    task: str | None = None  # None in facts stored by 0.1.0, which lack all from here on
    architectures: tuple[str, ...] = ()
    model_type: str = ""
    dtype: str = ""  # of its weights, if its config says
    attention: str = "full"
    modalities: tuple[str, ...] = ()  # besides text
    quantisation: traits.Quantisation | None = None
    experts: Experts | None = None
    window: int | None = None  # of sliding attention
    has_token_types: bool = False  # which tell it the two texts of a pair apart
    uses_yarn: bool = False  # vLLM's versions differ in whether that gives it `longest`
    body: Body | None = None

    @property
    def download_bytes(self) -> int:
        return self.stored_bytes or self.parameters * (self.quantised_bits or 16) // 8

    def splits_over(self, devices: int) -> bool:
        kv_heads = 1 if self.latent or not self.heads else self.kv_heads
        return self.heads % devices == 0 and (kv_heads % devices == 0 or devices % kv_heads == 0)


def read_facts(
    config: object, parameters: int | None, stored_bytes: int | None, beside: ReadBeside = lambda name: None
) -> ModelFacts | None:
    """Return the facts in a config.json. One that has no shape in known words gives no heads or layers."""
    if not isinstance(config, Mapping):
        return None
    fields = Fields(config)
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
    quantisation = traits.read_quantisation(fields, beside)
    bits = quantisation.bits if quantisation else None
    dtype = fields.text("torch_dtype") or fields.text("dtype")
    counted = bool(parameters) and not bits and not any(map(fields.get, _MAY_GO_UNLOADED))
    if bits or not parameters:  # the Hub's count of packed weights is sometimes one of their containers
        parameters = (stored_bytes or 0) * 8 // (bits or (32 if dtype == "float32" else 16))
        parameters = parameters or _estimate(fields, layers, width, (heads + kv_heads) * head_dim)
    rank = fields.number("kv_lora_rank")
    architectures = traits.read_architectures(config)
    task = traits.read_task(architectures, beside)
    attention = traits.read_attention(fields)
    positions = min(filter(None, map(fields.number, _LENGTHS)), default=0)
    longest = _longest(fields, positions)
    if task != traits.GENERATE and (limit := _input_limit(fields, positions, beside)):
        positions = limit
        longest = max(limit, fields.number("model_max_length"))
    positions = min(positions, fields.number("model_max_length") or positions)
    return ModelFacts(
        layers=_attention_layers(fields, layers),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        parameters=parameters,
        positions=positions or None,
        longest=longest or None,
        latent=(rank, fields.number("qk_rope_head_dim")) if rank else None,
        quantised_bits=bits,
        stored_bytes=stored_bytes,
        counted=counted,
        plain_cache=bool(heads) and attention == "full" and not (rank or bits),
        task=task,
        architectures=architectures,
        model_type=fields.text("model_type"),
        dtype=dtype,
        attention=attention,
        modalities=traits.read_modalities(fields),
        quantisation=quantisation,
        experts=_experts(fields, layers, width),
        window=fields.number("sliding_window") or None,
        body=read_body(fields, layers, width, _sparse_layers(fields, layers)) if width else None,
        has_token_types=fields.number("type_vocab_size") > 1,
        uses_yarn="yarn" in (_rope(fields).text("rope_type") or _rope(fields).text("type")),
    )


def _input_limit(fields: Fields, positions: int, beside: ReadBeside) -> int:
    """Return the limit that a pooling model's other files set in place of its config's, or 0."""
    sentence = next(filter(None, map(beside, SENTENCE_CONFIGS)), None)
    if limit := Fields(sentence).number("max_seq_length"):
        return limit
    # The configs of BERT and its kin may leave out that their positions are absolute.
    if fields.text("position_embedding_type") == "absolute" or fields.text("model_type").endswith(
        ("bert", "berta")
    ):
        limit = Fields(beside("tokenizer_config.json")).number("model_max_length")
        return limit if limit < positions else 0
    return 0


def _sparse_layers(fields: Fields, layers: int) -> int:
    if not fields.number(*_EXPERTS):
        return 0
    step = fields.number("interleave_moe_layer_step", "decoder_sparse_step") or 1
    return max(layers // step - fields.number("first_k_dense_replace"), 0)


def _experts(fields: Fields, layers: int, width: int) -> Experts | None:
    count = _sparse_layers(fields, layers) * fields.number(*_EXPERTS)
    inner = fields.number("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    return Experts(count=count, width=width, inner=inner) if count and inner else None


def _estimate(fields: Fields, layers: int, width: int, attention_width: int) -> int:
    """Estimate the parameters of a decoder with gated feed-forward layers. All experts are in memory."""
    inner = fields.number("intermediate_size")
    experts = fields.number(*_EXPERTS)
    dense = 3 * width * inner or 8 * width * width
    expert = 3 * width * (fields.number("moe_intermediate_size") or inner)
    sparse = _sparse_layers(fields, layers)
    feed_forward = (layers - sparse) * dense + sparse * (experts + fields.number("n_shared_experts")) * expert
    embeddings = fields.number("vocab_size") * width * (1 if fields.get("tie_word_embeddings", True) else 2)
    return layers * 2 * width * attention_width + feed_forward + embeddings


def _attention_layers(fields: Fields, layers: int) -> int:
    kinds = fields.get("layer_types")
    if isinstance(kinds, list):
        return sum("attention" in str(kind) and "linear" not in str(kind) for kind in kinds) or layers
    return max(layers // (fields.number("full_attention_interval") or 1), 1)


def _rope(fields: Fields) -> Fields:
    return Fields(fields.mapping("rope_scaling") or fields.mapping("rope_parameters"))


def _longest(fields: Fields, positions: int) -> int:
    """Return the longest context that any vLLM may allow. Versions differ in which RoPE scalings count."""
    rope = _rope(fields)
    factor = rope.get("factor")
    scales = isinstance(factor, int | float) and 1 < factor < 1e6 and rope.get("rope_type") != "llama3"
    base = rope.number("original_max_position_embeddings") or positions
    return max(positions, int(base * factor) if scales and factor else 0, fields.number("model_max_length"))
