import pytest

from tpuctl.preflight.known_models import known_facts
from tpuctl.preflight.memory import kv_bytes_per_token, weight_bytes
from tpuctl.preflight.model_facts import read_facts
from tpuctl.preflight.sizing import default_args
from tpuctl.recipe.accelerators import lookup

QWEN2, LLAMA3, LLAMA2, GPT2, SMOL = map(
    known_facts,
    [
        "Qwen/Qwen2-7B-Instruct",
        "meta-llama/Llama-3.1-8B",
        "meta-llama/Llama-2-7b-chat-hf",
        "gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
DENSE = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "max_position_embeddings": 32768,
}


def defaults(facts, tpu_type, **args):
    tpu, args = lookup(tpu_type), {name.replace("_", "-"): value for name, value in args.items()}
    return default_args(args, facts, tpu.devices_per_host, tpu.family.hbm_gib)


@pytest.mark.parametrize(
    ("model", "tpu_type", "args", "expected"),
    [
        (QWEN2, "v6e-1", {}, 1),
        (QWEN2, "v6e-4", {}, 4),
        (QWEN2, "v6e-8", {}, 4),
        (LLAMA3, "v6e-8", {}, 8),
        (LLAMA3, "v5p-8", {}, 4),
        (LLAMA3, "v6e-8", {"data_parallel_size": 2}, 4),
        (LLAMA3, "v6e-8", {"tensor_parallel_size": 2}, None),
        (SMOL, "v6e-4", {}, 1),
    ],
)
def test_tensor_parallelism(model, tpu_type, args, expected):
    assert defaults(model, tpu_type, **args).get("tensor-parallel-size") == expected


@pytest.mark.parametrize(
    ("model", "tpu_type", "expected"),
    [
        (LLAMA3, "v6e-1", 8192),
        (GPT2, "v6e-1", 1024),
        (LLAMA2, "v5litepod-1", 3072),
        (LLAMA2, "v5litepod-4", 4096),
    ],
)
def test_the_context_is_one_that_fits(model, tpu_type, expected):
    assert defaults(model, tpu_type)["max-model-len"] == expected


@pytest.mark.parametrize(
    ("model", "args", "devices", "kib"),
    [
        (QWEN2, {}, 1, 56),
        (QWEN2, {}, 4, 56),
        (QWEN2, {}, 8, 112),
        (LLAMA3, {}, 1, 128),
        (LLAMA3, {"kv-cache-dtype": "fp8"}, 1, 64),
        (LLAMA2, {}, 1, 512),
        (GPT2, {}, 1, 36),
        (SMOL, {}, 1, 30),
        (SMOL, {"dtype": "float32"}, 1, 45),
    ],
)
def test_kv_cache_per_token(model, args, devices, kib):
    assert kv_bytes_per_token(model, args, devices) == kib * 1024


def test_shapes_are_read_from_each_style_of_config():
    gpt2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "dtype": "float32"}
    gpt2["vocab_size"] = 50257
    kind = {"architectures": ["GPT2LMHeadModel"]}

    assert (
        read_facts(gpt2 | kind, GPT2.parameters, None)
        == read_facts({"text_config": gpt2, **kind}, GPT2.parameters, None)
        == GPT2
    )
    assert read_facts({"n_layer": "many"}, None, None) is None
    assert (
        read_facts({"text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34}}, 1, 1).heads == 8
    )
    assert default_args({}, None, 4, None) == {"tensor-parallel-size": 4, "max-model-len": 2048}


@pytest.mark.parametrize(("config", "billions"), [(DENSE, 7.24), ({**DENSE, "num_local_experts": 8}, 46.7)])
def test_with_no_count_the_parameters_are_estimated_and_every_expert_counts(config, billions):
    facts = read_facts(config, None, None)

    assert (facts.parameters / 1e9, facts.counted) == (pytest.approx(billions, rel=0.005), False)


def test_weights_are_as_large_as_they_are_loaded():
    packed = read_facts(
        {**DENSE, "quantization_config": {"quant_method": "awq", "bits": 4}}, 10**9, 4 * 10**9
    )
    wide = read_facts({**DENSE, "torch_dtype": "float32"}, 7 * 10**9, 28 * 10**9)

    assert weight_bytes(packed, {}) == 4e9
    assert [weight_bytes(wide, args) for args in ({}, {"dtype": "float32"}, {"quantization": "fp8"})] == [
        14e9,
        28e9,
        7e9,
    ]
