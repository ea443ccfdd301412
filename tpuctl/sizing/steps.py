"""How long one of vLLM's steps takes, from a model's shape and a chip's peaks. Pure."""

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

from tpuctl.preflight import memory
from tpuctl.preflight.model_body import Body
from tpuctl.preflight.model_config import Fields
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.accelerators import FAMILIES
from tpuctl.recipe.server_args import Args
from tpuctl.sizing.chips import CHIPS
from tpuctl.sizing.constants import Constants

_MICROSECOND = 1e-6


class Load(NamedTuple):
    input_tokens: float
    output_tokens: float


class Slowness(NamedTuple):
    """How many times as long as the constants say a server takes, where measurements have shown that."""

    decoding: float = 1
    prefilling: float = 1

    def times(self, factor: float) -> "Slowness":
        return Slowness(self.decoding * factor, self.prefilling * factor)


AS_FITTED = Slowness()


class Time(NamedTuple):
    """A step's seconds, by what they go to."""

    compute: float
    memory: float
    other: float


class _Layers(NamedTuple):
    """Attention layers of one kind."""

    number: int
    sees: float  # tokens at most
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Engine:
    """One data-parallel rank of a server: a copy of the model on some devices."""

    facts: ModelFacts
    generation: str
    args: Args

    @property
    def body(self) -> Body:
        facts = self.facts
        return facts.body or Body(depth=facts.layers, width=facts.heads * facts.head_dim, vocabulary=0)

    @property
    def attention_ranks(self) -> int:
        """With `enable_dp_attention`, the groups of devices that each have sequences of their own."""
        strategy = Fields(memory.sharding(self.args))
        if not strategy.get("enable_dp_attention"):
            return 1
        heads = 1 if self.facts.latent else max(self.facts.kv_heads * self.cache_value_bytes // 2, 1)
        return strategy.number("attn_dp_size") or max(memory.degree(self.args, "tensor") // heads, 1)

    @property
    def cache_value_bytes(self) -> int:
        return 1 if str(self.args.get("kv-cache-dtype")).startswith("fp8") else 2

    @property
    def cache_tokens(self) -> float:
        budget = memory.budget(self.facts, self.args, FAMILIES[self.generation].hbm_gib)
        ranks = self.attention_ranks
        token = memory.kv_bytes_per_token(
            self.facts, self.args, max(memory.degree(self.args, "tensor") // ranks, 1)
        )
        own_share = 1 - min(self.body.shared_layers, self.facts.layers - 1) / self.facts.layers
        return max(budget.usable_bytes - budget.weight_bytes, 0) / (token * own_share)

    @property
    def multiplies_in(self) -> str:
        stored = self.facts.quantisation
        if stored:
            return "fp8" if stored.method in ("fp8", "modelopt") else (stored.scheme or "").partition("/")[2]
        if not memory.quantises_while_loading(self.facts, self.args):
            return "bf16"
        asked = json.dumps(
            [value for name, value in self.args.items() if name.startswith(("quant", "additional"))]
        )
        return "int8" if "int8" in asked else "fp8"


class Steps:
    """The costs of one engine under one load, worked out once, since a search asks for very many steps."""

    def __init__(self, engine: Engine, load: Load, constants: Constants) -> None:
        facts = engine.facts
        body = engine.body
        chip = CHIPS[engine.generation]
        devices = memory.devices_of_a_stage(engine.args)
        chips = devices / FAMILIES[engine.generation].devices_per_chip
        flops = chips * chip.teraflops * 1e12
        bandwidth = chips * chip.hbm_gb_a_second * 1e9

        in_experts = min(facts.experts.parameters, facts.parameters) if facts.experts else 0
        in_a_layer = facts.experts.count / max(body.sparse_layers, 1) if facts.experts else 1
        self._chosen = min(max(body.experts_per_token, 1) / in_a_layer, 1)  # of the experts, by one token
        in_the_head = body.vocabulary * body.width
        dense = max(facts.parameters - in_experts - body.looked_up, facts.parameters / 100)
        a_parameter = memory.weight_bytes(facts, engine.args) / facts.parameters
        self._dense_reading = dense * a_parameter / bandwidth / constants.weight_reading
        self._expert_reading = in_experts * a_parameter / bandwidth / constants.weight_reading

        multiplying = flops * constants.multiplying * (2 if engine.multiplies_in == chip.doubles_in else 1)
        active = max(dense - in_the_head, dense / 10) + in_experts * self._chosen * constants.expert_work
        self._a_token = 2 * active / multiplying
        self._a_logit_row = 2 * in_the_head / multiplying

        context = load.input_tokens + load.output_tokens / 2
        cache = _cache_bytes(engine, max(devices // engine.attention_ranks, 1), context)
        self._cache_reading = cache / bandwidth / constants.cache_reading
        self._attending = _attention_flops(engine, load.input_tokens) / flops / constants.attending

        # Two all-reduces a layer, each sending a token's 16-bit values out and back.
        sent = body.depth * 2 * body.width * 2 * 2 * (devices - 1) / devices
        self._linking = sent / (chip.link_gb_a_second * 1e9) / constants.linking
        fixed = body.depth * constants.for_a_layer + body.sparse_layers * constants.for_a_layer_of_experts
        self._fixed = fixed * _MICROSECOND
        self._a_sequence = body.depth * constants.for_a_sequence_in_a_layer * _MICROSECOND

    def time(self, decoding: float, prefilling: float, padded: float) -> Time:
        """Return the time of a step with these sequences and prompt tokens, padded to this many tokens."""
        reading = self._dense_reading + self._expert_reading * (
            1 - (1 - self._chosen) ** (decoding + prefilling)
        )
        multiplying = padded * self._a_token + decoding * self._a_logit_row
        is_computing = multiplying > reading  # the two overlap
        return Time(
            compute=prefilling * self._attending + (multiplying if is_computing else 0),
            memory=decoding * self._cache_reading + (0 if is_computing else reading),
            other=self._fixed + decoding * self._a_sequence + padded * self._linking,
        )


def _layers(engine: Engine) -> list[_Layers]:
    facts = engine.facts
    body = engine.body
    sliding = min(body.sliding_layers, facts.layers)
    full = (body.full_kv_heads or facts.kv_heads, body.full_head_dim or facts.head_dim)
    return [
        _Layers(sliding, facts.window or math.inf, facts.kv_heads, facts.head_dim),
        _Layers(facts.layers - sliding, math.inf, *full),
    ]


def _cache_bytes(engine: Engine, devices: int, context: float) -> float:
    """Return what one sequence reads of the cache in a step. Each device has at least one KV head."""
    facts = engine.facts
    if facts.latent:
        return facts.layers * sum(facts.latent) * devices * context * engine.cache_value_bytes
    values = sum(
        kind.number * min(context, kind.sees) * 2 * max(kind.kv_heads, devices) * kind.head_dim
        for kind in _layers(engine)
    )
    return values * engine.cache_value_bytes


def _attention_flops(engine: Engine, prompt: float) -> float:
    """Return the work of attention for an average token of a prompt."""
    seen = sum(kind.number * min(prompt / 2, kind.sees) * kind.head_dim for kind in _layers(engine))
    return 4 * engine.facts.heads * seen
