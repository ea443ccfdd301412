"""What `plan` and `init` make of a model's kind: what is set, what is doubted and what is refused."""

import json
from types import SimpleNamespace

import pytest

from tests.support import shapes
from tests.support.in_process import World
from tests.support.shapes import BERT, BILLION, LATENT, LLAMA, MISTRAL, POOLED, QWEN3, compressed, quantised
from tpuctl.recipe.server_args import normalise_args

PYTORCH = {"MODEL_IMPL_TYPE": "vllm"}
BY_DATA = {"sharding": {"sharding_strategy": {"enable_dp_attention": True}}}
INT4, INT8, FP8 = ("int", 4), ("int", 8), ("float", 8)
LLAMA4 = {
    **LLAMA,
    "architectures": ["Llama4ForConditionalGeneration"],
    "num_local_experts": 2,
    "intermediate_size": 128,
}
SMALL_LATENT = {**shapes.DENSE, "model_type": "deepseek_v2", "kv_lora_rank": 512}


@pytest.fixture
def world(google, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.chdir(tmp_path)
    return World(google, tmp_path, monkeypatch)


@pytest.fixture
def plan(world, hub):
    def plan(config, args=(), *, tpu="v6e-1", code=0, beside=None, size=2 * BILLION, serve=None, **recipe):
        model = shapes.publish(hub, config, beside, size / 2, size)
        serve = {"model": model, "args": args or {}, **(serve or {})}
        world.recipe.write_text(json.dumps({"tpu": {"type": tpu}, "serve": serve, **recipe}))
        document = world("plan", world.recipe, code=code).json
        argv = document["commands"][0]
        by_status = {"pass": "", "warning": "", "fail": ""}
        for check in document["checks"]:
            by_status[check["status"]] += f"{check['name']}: {check['message']} {check['hint']}\n"
        return SimpleNamespace(
            argv=argv,
            args=normalise_args(argv[[word[:1] for word in argv].index("/") + 1 :]),
            env=document["environments"][0],
            shown=by_status["pass"],
            doubts=by_status["warning"],
            refusals=by_status["fail"],
        )

    return plan


@pytest.mark.parametrize(
    ("config", "args", "tpu", "env"),
    [
        (LLAMA, {}, "v6e-1", {}),
        (quantised(QWEN3, "awq", bits=4), {}, "v6e-1", PYTORCH),
        (quantised(MISTRAL, "AWQ", bits=4), {"quantization": "awq_marlin"}, "v6e-1", PYTORCH),
        (quantised(QWEN3, "modelopt", quant_algo="NVFP4"), {}, "tpu7x-8", PYTORCH),
        (quantised(QWEN3, "fp8"), {}, "tpu7x-8", {}),
        (quantised(LLAMA, "fp8"), {}, "tpu7x-8", PYTORCH),
        (compressed(QWEN3, INT8, INT8), {}, "v6e-1", PYTORCH),
        (compressed(QWEN3, INT4), {}, "v6e-1", {}),
        (LLAMA, {"enable-lora": True}, "v6e-1", {**PYTORCH, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}),
        (QWEN3, {"convert": "classify"}, "v6e-1", PYTORCH),
        (SMALL_LATENT, {}, "v6e-1", {"NEW_MODEL_DESIGN": "1"}),
        (
            {**SMALL_LATENT, "architectures": ["DeepseekV3ForCausalLM"]},
            {},
            "v6e-1",
            {**PYTORCH, "NEW_MODEL_DESIGN": "1"},
        ),
        ({**LATENT, "architectures": ["DeepseekV3ForCausalLM"]}, {}, "tpu7x-8", {"NEW_MODEL_DESIGN": "1"}),
        (LLAMA4, {}, "v6e-1", PYTORCH),
        (LLAMA4, {"hf-overrides": {"architectures": ["Llama4ForCausalLM"]}}, "v6e-1", {}),
        ({**SMALL_LATENT, "model_type": "minicpm3"}, {}, "v6e-1", {}),
        (LLAMA, {"data-parallel-size": 2}, "v6e-4", {}),
        (LLAMA, {"data-parallel-size": 2}, "v5p-8", {"TPU_MULTIPROCESS_DP": "0"}),
        (LLAMA, {"data-parallel-size": 8}, "tpu7x-8", {"TPU_MULTIPROCESS_DP": "0"}),
        (LLAMA, {"data-parallel-size": 2}, "v6e-16", {"TPU_MULTIPROCESS_DP": "0"}),
    ],
)
def test_what_a_model_needs_is_set_and_shown(plan, config, args, tpu, env):
    planned = plan(config, args, tpu=tpu)

    assert planned.env == env
    assert all(f"Sets {name}={value}, since" in planned.shown for name, value in env.items())
    assert "backend:" not in planned.doubts


@pytest.mark.parametrize(
    ("config", "args", "how", "says"),
    [
        (quantised(LLAMA, "gptq", bits=4), {}, {}, "cannot load gptq"),
        (quantised(LLAMA, "bitsandbytes", load_in_4bit=True), {}, {}, "cannot load bitsandbytes"),
        (quantised(LLAMA, "modelopt", quant_algo="FP8"), {}, {}, "cannot load modelopt"),
        (quantised({**QWEN3, "model_type": "qwen3"}, "mxfp4"), {}, {}, "mxfp4 outside gpt-oss"),
        (compressed(LLAMA, INT4), {}, {}, "int4/bf16 weights for LlamaForCausalLM"),
        (compressed(QWEN3, INT4), {}, {"install": {"version": "0.28.0"}}, "vLLM 0.28.0 cannot load"),
        (LLAMA, {"quantization": "bitsandbytes"}, {}, "cannot load bitsandbytes"),
        ({**BERT, "is_encoder_decoder": True}, {}, {}, "no cross-attention"),
        (quantised(MISTRAL, "awq"), {}, {"env": {"MODEL_IMPL_TYPE": "auto"}}, "env.MODEL_IMPL_TYPE is auto"),
        (LLAMA, {"enable-lora": True}, {"env": {"MODEL_IMPL_TYPE": "flax_nnx"}}, "has no LoRA"),
        (quantised(QWEN3, "awq"), {"dtype": "half"}, {}, "as half"),
        (MISTRAL, {"dtype": "float32"}, {}, "as float32"),
        (SMALL_LATENT, {}, {"env": {"NEW_MODEL_DESIGN": "0"}}, "turns one off"),
        (SMALL_LATENT, {"enable-lora": True}, {"tpu": "v6e-4"}, "no LoRA with latent"),
        (LLAMA, {"enable-lora": True, "data-parallel-size": 2}, {"tpu": "v5p-8"}, "no LoRA with data"),
        (LLAMA, {"pipeline-parallel-size": 2}, {"tpu": "v5p-8"}, "half of the chips"),
        (LLAMA, {"pipeline-parallel-size": 2}, {"tpu": "v5p-16"}, "half of the chips"),
        (
            LLAMA,
            {"pipeline-parallel-size": 2},
            {"tpu": "v6e-4", "serve": {"chips": 2}},
            "outside this model's",
        ),
        (
            LLAMA,
            {"pipeline-parallel-size": 4, "async-scheduling": True},
            {"tpu": "v6e-16"},
            "async-scheduling on",
        ),
    ],
)
def test_what_surely_cannot_load_is_refused(plan, config, args, how, says):
    assert says in plan(config, args, code=2, **how).refusals


@pytest.mark.parametrize(
    ("config", "args", "how", "says"),
    [
        (quantised(LLAMA, "gptq"), {}, {"install": {"method": "none"}}, "nearest version"),
        (quantised(LLAMA, "gptq"), {"hf-overrides": {"a": 1}}, {}, "unless --hf-overrides"),
        (quantised(QWEN3, "fp8"), {}, {"tpu": "v5e-1"}, "recommends fp8 weights for tpu7x"),
        (quantised(QWEN3, "awq"), {}, {"tpu": "tpu7x-8"}, "may not compile"),
        (compressed(QWEN3, INT8), {}, {}, "int8/bf16, which vLLM may not load"),
        ({**LLAMA, "quantization_config": {"bits": 4}}, {}, {}, "does not name"),
        ({**LLAMA, "vision_config": {"depth": 2}}, {}, {}, "disable-chunked-mm-input"),
        ({**BERT, "architectures": ["BertForTokenClassification"]}, {}, {}, "scores each token"),
        (LLAMA, {"dtype": "float16"}, {}, "float16"),
        ({**BERT, "type_vocab_size": 2}, {"convert": "classify"}, {}, "no token types"),
    ],
)
def test_what_is_doubtful_is_a_warning(plan, config, args, how, says):
    assert says in plan(config, args, **how).doubts


@pytest.mark.parametrize(
    "args",
    [{"disable-chunked-mm-input": True}, {"language-model-only": True}, {"limit-mm-per-prompt.image": 0}],
)
def test_a_model_for_images_that_is_told_how_gets_no_warning(plan, args):
    assert "image" not in plan({**LLAMA, "vision_config": {"depth": 2}}, args).doubts


def test_an_older_checkpoint_has_its_quantisation_in_a_file_of_its_own(plan):
    beside = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}

    assert plan(LLAMA, tpu="tpu7x-8", beside=beside).env == PYTORCH


@pytest.mark.parametrize(
    ("args", "added"),
    [
        ({}, {"additional-config": BY_DATA}),
        ({"additional-config": {"a": 1}}, {"additional-config": {"a": 1, **BY_DATA}}),
        (
            {"additional-config.a": 1},
            {
                "additional-config.a": 1,
                "additional-config.sharding.sharding_strategy.enable_dp_attention": True,
            },
        ),
    ],
)
def test_latent_attention_keeps_the_users_own_additional_config(plan, args, added):
    planned = plan(SMALL_LATENT, args, tpu="v6e-4")

    assert {name: value for name, value in planned.args.items() if name.startswith("additional")} == added
    assert planned.args["tensor-parallel-size"] == 4
    assert plan(SMALL_LATENT, env={"VLLM_MLA_DISABLE": "1"}).env == {}


@pytest.mark.parametrize(
    ("config", "beside", "convert", "env"),
    [
        (BERT, POOLED, "embed", {}),
        ({**BERT, "architectures": ["BertForSequenceClassification"]}, {}, "classify", {}),
        (QWEN3, POOLED, "embed", {}),
        (LLAMA, POOLED, "embed", PYTORCH),
        ({**LLAMA, "architectures": ["ChatGLMModel"]}, {}, None, {}),
    ],
)
def test_a_pooling_model_is_told_its_task(plan, config, beside, convert, env):
    planned = plan(config, beside=beside)

    assert (planned.args.get("convert"), planned.env) == (convert, env)


@pytest.mark.parametrize(
    ("config", "args", "dtype"),
    [
        (LLAMA, {}, None),
        ({**LLAMA, "torch_dtype": "float32"}, {}, None),
        ({**LLAMA, "torch_dtype": "float16"}, {"dtype": "auto"}, "bfloat16"),
        (BERT, {}, "bfloat16"),
        (LLAMA, {"dtype": "float32"}, "float32"),
    ],
)
def test_float16_is_never_left_to_be_chosen(plan, config, args, dtype):
    assert plan(config, args).args.get("dtype") == dtype


@pytest.mark.parametrize(
    ("config", "beside", "longest"),
    [
        (BERT, {**POOLED, "sentence_bert_config.json": {"max_seq_length": 256}}, 256),
        ({**BERT, "max_position_embeddings": 514}, {"tokenizer_config.json": {"model_max_length": 512}}, 512),
        (BERT, {"tokenizer_config.json": {"model_max_length": 10**30}}, 512),
        (MISTRAL, {**POOLED, "sentence_bert_config.json": {"max_seq_length": 1024}}, 1024),
    ],
)
def test_an_embedding_model_keeps_its_own_context(plan, config, beside, longest):
    planned = plan(config, beside=beside)

    assert "max-model-len" not in planned.args
    assert f"({longest:,} tokens x" in planned.shown
    assert (
        f"the {longest:,} of" in plan(config, {"max-model-len": longest + 1}, beside=beside, code=2).refusals
    )


def test_the_task_follows_the_architecture_that_overrides_the_models(plan):
    def convert(config, architecture, **args):
        return plan(config, {"hf-overrides": {"architectures": [architecture]}, **args}).args["convert"]

    assert convert(QWEN3, "Qwen3ForSequenceClassification") == "classify"
    assert convert(BERT, "GteNewModel", convert="auto") == "embed"


def test_the_default_context_is_within_every_limit_of_the_config(plan):
    assert (
        plan({**LLAMA, "max_position_embeddings": 1024.0, "hidden_size": 10**400}).args["max-model-len"]
        == 1024
    )
    assert plan({**LLAMA, "seq_length": 2048}).args["max-model-len"] == 2048
    assert plan({**LLAMA, "model_max_length": 1024}).args["max-model-len"] == 1024
    assert (
        plan({**MISTRAL, "sliding_window": 512}, {"disable-sliding-window": True}).args["max-model-len"]
        == 512
    )


def test_only_an_older_vllm_lengthens_the_context_by_yarn(plan):
    config = {**LLAMA, "rope_scaling": {"rope_type": "yarn", "factor": 4}}

    assert "YaRN" in plan(config, {"max-model-len": 16384}).doubts
    assert "YaRN" not in plan(config, {"max-model-len": 16384}, install={"version": "0.28.0"}).doubts


def test_no_default_overrides_a_config_file(plan, world):
    def with_file(text, **how):
        (world.folder / "flags.yaml").write_text(text)
        return plan(LLAMA, {"config": "./flags.yaml"}, tpu="v6e-4", install={"files": "flags.yaml"}, **how)

    ours = {"tensor-parallel-size", "max-model-len"}
    assert ours & set(with_file("tensor_parallel_size: 2\nmax-model-len: 1024").args) == set()
    assert ours & set(with_file("\ufeffmax-model-len: 1024\r\n").args) == {"tensor-parallel-size"}
    assert with_file("enable-lora: true").env == PYTORCH
    assert "needs 8 devices" in with_file("tensor-parallel-size: 8", code=2).refusals
    assert "tensor-parallel-size" not in with_file("tensor-parallel: 2").args
    assert "context: 2,048 tokens" in with_file("max_model_len: 1024\nmax-model-len: 2048").shown
    for text, says in {
        "- 1": "flags.yaml, the file of --config",
        "max-modle-len: 1024": "Did you mean --max-model-len",
        "swap-space: 16": "there is no --swap-space",
        "revision: v2": "Move it to serve.revision",
        "uds: /tmp/vllm.sock": "cannot reach the server",
    }.items():
        assert says in with_file(text, code=2).refusals
    doubts = with_file("api-key: open-sesame\nload-format: mistral").doubts
    assert ("VLLM_API_KEY" in doubts, "Mistral's own" in doubts, "sesame" in doubts) == (True, True, False)

    unread = plan(LLAMA, {"config": "/etc/flags.yaml"}, tpu="v6e-4")
    assert ours & set(unread.args) == set()
    assert "chooses no parallelism" in unread.doubts
    assert "unused" not in unread.doubts


def test_no_default_multiplies_a_sharding_strategy(plan):
    def with_experts(count, **how):
        strategy = {"sharding": {"sharding_strategy": {"expert_parallelism": count}}}
        return plan(LLAMA, {"additional-config": strategy}, tpu="v6e-8", **how)

    assert "tensor-parallel-size" not in with_experts(8).args
    assert "unused" not in with_experts(8).doubts
    assert "needs 16 devices" in with_experts(16, code=2).refusals


def test_a_slice_gets_tensor_parallelism_or_else_a_pipeline_on_the_older_executor(plan):
    whole = plan(LLAMA, tpu="v6e-16")
    assert (whole.args["tensor-parallel-size"], whole.args.get("pipeline-parallel-size"), whole.env) == (
        16,
        None,
        {},
    )
    assert plan(LLAMA, tpu="v5p-16").args["tensor-parallel-size"] == 8

    piped = plan({**LLAMA, "num_attention_heads": 28, "num_key_value_heads": 4}, tpu="v6e-16")
    assert (piped.args["tensor-parallel-size"], piped.args["pipeline-parallel-size"]) == (4, 4)
    assert (piped.env, piped.args["async-scheduling"]) == ({"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0"}, False)
    assert "unproven" in piped.doubts


def test_replicas_stay_on_their_own_share_of_the_chips(plan):
    planned = plan(LLAMA, {"data-parallel-size": 2}, tpu="v6e-4", serve={"chips": 2})

    assert planned.env == {"TPU_MULTIPROCESS_DP": "0"}


def test_experts_that_are_requantised_are_counted_at_their_new_size(plan):
    large = {**LATENT, "n_routed_experts": 384}

    assert "does not fit" in plan(large, tpu="tpu7x-8", size=1029 * BILLION, code=2).refusals
    halved = plan(large, tpu="tpu7x-8", size=1029 * BILLION, env={"MOE_REQUANTIZE_WEIGHT_DTYPE": "fp4"})
    assert "fit: 501.58 GiB of weights" in halved.shown
    assert halved.args["max-model-len"] == 8192


def test_narrow_experts_are_padded_on_each_device(plan, world):
    planned = plan(shapes.NARROW_EXPERTS, tpu="v5e-4", size=51.6 * BILLION)

    assert "may not fit a v5litepod-4: 60.95 GiB of weights" in planned.doubts
    assert planned.args["max-model-len"] == 8192
    assert world("init", "acme/model").json["recipe"]["tpu"]["type"] == "v5litepod-8"


@pytest.mark.parametrize(
    ("config", "size", "tpu_type"),
    [
        (LATENT, 688.6, "tpu7x-8"),
        (shapes.FOUR_BIT_EXPERTS, 65.25, "tpu7x-8"),
        (quantised(QWEN3, "fp8"), 4, "v6e-1"),
        (quantised(QWEN3, "awq", bits=4), 4, "v5litepod-1"),
    ],
)
def test_init_chooses_a_generation_that_runs_the_format(world, hub, config, size, tpu_type):
    made = world("init", shapes.publish(hub, config, size=size * BILLION)).json

    assert made["recipe"]["tpu"]["type"] == tpu_type
    assert world("plan", made["path"]).json["recipe"] == made["recipe"]


def test_init_gives_the_fix_for_what_is_really_wrong(world, hub):
    large = shapes.publish(hub, LATENT, size=688.6 * BILLION)
    assert "--context" not in world("init", large, "--type=v6e-32", code=2).err

    four_bits = shapes.publish(hub, shapes.FOUR_BIT_EXPERTS, size=65 * BILLION)
    assert "recommends mxfp4 weights for tpu7x" in world("init", four_bits, "--type=v5e-8").err

    refused = world("init", shapes.publish(hub, quantised(LLAMA, "gptq")), code=2).err
    assert "unquantised" in refused
    assert "--context" not in refused


@pytest.mark.parametrize(
    ("launcher", "before_the_path"),
    [
        ("python3 -m vllm.entrypoints.openai.api_server", "--model"),
        ("python3 -m vllm.entrypoints.openai.api_server --model", "--model"),
        ("""sh -c 'exec python -m vllm.entrypoints.openai.api_server "$@"' sh""", "--model"),
        ("""sh -c 'exec python -m vllm.entrypoints.openai.api_server --model "$@"' sh""", "sh"),
        ("bash /opt/api_server/run.sh", "/opt/api_server/run.sh"),
        ("numactl -N0 vllm serve", "serve"),
    ],
)
def test_each_launcher_gets_the_model_in_the_way_that_it_takes(world, launcher, before_the_path):
    serve = {"launcher": launcher, "args": ["--model=/data/tuned", "--max-model-len=4096"]}
    world.recipe.write_text(json.dumps({"tpu": {"type": "v6e-8"}, "serve": serve}))
    (argv,) = world("plan", world.recipe).json["commands"]

    assert argv[argv.index("/data/tuned") - 1] == before_the_path
    assert argv.count("--model") <= 1
