import pytest

from tpuctl.preflight.sizing import GIB, ModelShape, default_args
from tpuctl.recipe.accelerators import lookup

QWEN2 = ModelShape(28, 28, 4, 128, 32768), 14.19
LLAMA3 = ModelShape(32, 32, 8, 128, 131072), 14.96
LLAMA2 = ModelShape(32, 32, 32, 128, 4096), 12.55
GPT2 = ModelShape(12, 12, 12, 64, 1024), 0.23
SMOL = ModelShape(30, 9, 3, 64, 8192), 0.25


def defaults(model, tpu_type, **args):
    shape, tpu = model[0], lookup(tpu_type)
    args = {name.replace("_", "-"): value for name, value in args.items()}
    return default_args(args, shape, int(model[1] * GIB), tpu.devices_per_host, tpu.family.hbm_gib)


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
        (LLAMA2, "v5litepod-1", 3328),
        (LLAMA2, "v5litepod-4", 4096),
    ],
)
def test_the_context_is_one_that_fits(model, tpu_type, expected):
    assert defaults(model, tpu_type)["max-model-len"] == expected


@pytest.mark.parametrize(
    ("model", "kib"), [(QWEN2, 56), (LLAMA3, 128), (LLAMA2, 512), (GPT2, 36), (SMOL, 30)]
)
def test_kv_cache_per_token(model, kib):
    assert model[0].kv_bytes_per_token(1) == kib * 1024


def test_shapes_are_read_from_each_style_of_config():
    gpt2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024}

    assert ModelShape.from_config(gpt2) == ModelShape.from_config({"text_config": gpt2}) == GPT2[0]
    assert ModelShape.from_config({"n_layer": "many"}) is None
    assert default_args({}, None, 0, 4, None) == {"tensor-parallel-size": 4, "max-model-len": 2048}
