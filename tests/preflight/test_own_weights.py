"""Folders of the user's own, and adapters: what `plan` and `init` make of them."""

import json
import re

import pytest
import requests
import yaml

from tests.support.storage import FakeStorage
from tests.support.weights import adapter_files, header_of, model_files, safetensors, save
from tpuctl.preflight.model_folder import LocalFolder

WHOLE = model_files()
WEIGHTS = WHOLE["model.safetensors"]
INDEX = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
FAULTS = {
    "holds only an adapter for acme/base": adapter_files(base_model_name_or_path="acme/base"),
    "such as .*/checkpoint-1000": {
        f"checkpoint-{step}/{name}": data for step in (500, 1000, 90) for name, data in WHOLE.items()
    },
    "a DeepSpeed checkpoint": {"global_step5/mp_rank_00_model_states.pt": b"x", "config.json": b"{}"},
    "a sharded PyTorch checkpoint": {"pytorch_model_fsdp_0/__0_0.distcp": b"x", "optimizer.pt": b"x"},
    "a JAX checkpoint": {"100/items/manifest.ocdbt": b"x"},
    "GGUF": {"model-q4.gguf": b"x"},
    "cut short": {**WHOLE, "model.safetensors": WEIGHTS[:-1]},
    "git lfs pull": {**WHOLE, "model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"},
    "byte order mark": {**WHOLE, "config.json": b"\xef\xbb\xbf" + WHOLE["config.json"]},
    "torch.compile": {**WHOLE, "model.safetensors": safetensors({"_orig_mod.lm_head.weight": [2, 2]})},
    "tokenizer.json is only a Git LFS": {
        **WHOLE,
        "tokenizer.json": b"version https://git-lfs.github.com/spec",
    },
    "only 1 of 3 shards": {"config.json": b"{}", "model-00001-of-00003.safetensors": WEIGHTS},
    "lacks model-2.safetensors": {
        **WHOLE,
        "model-1.safetensors": WEIGHTS,
        "model.safetensors.index.json": json.dumps(INDEX).encode(),
    },
}


@pytest.fixture(autouse=True)
def here(world, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.chdir(world.folder)
    world.recipe.write_text("tpu: {type: v6e-1, zone: us-east5-a}\nserve: {model: ./tuned}")


@pytest.fixture
def storage(world, monkeypatch):
    storage = FakeStorage()
    for name, value in storage.env.items():
        monkeypatch.setenv(name, value)
    serving = world._new_provider

    def provider_with_storage():
        provider = serving()
        provider._rest.session.mount(f"http://{storage.address}", requests.adapters.HTTPAdapter())
        return provider

    world._new_provider = provider_with_storage
    yield storage
    storage.close()


def refusal(world, *sets):
    error = world.up(*sets, code=2).json["error"]
    assert world.google.creates == []
    return f"{error['message']} {error['hint']}"


@pytest.mark.parametrize("said", FAULTS)
def test_a_folder_that_cannot_be_served_is_refused_here_and_in_a_bucket(world, storage, said):
    save(world.folder / "tuned", FAULTS[said])
    storage.objects |= {("models", f"tuned/{name}"): data for name, data in FAULTS[said].items()}

    for sets in ([], ["serve.model=gs://models/tuned"]):
        assert re.search(said, refusal(world, *sets))


def test_a_checkpoint_needs_a_tokenizer_and_leaves_its_optimizer_behind(world):
    save(world.folder / "tuned", {**WHOLE, "tokenizer.json": None, "optimizer.pt": b"x"})
    assert "a trainer's checkpoint, and has no tokenizer" in refusal(world)

    plan = world("plan", world.recipe, "--set=serve.args.tokenizer=acme/base").json
    assert any("optimizer's state is left out" in warning for warning in plan["warnings"])


def test_the_headers_decide_the_tpu_and_the_recipe_finds_its_folder_from_anywhere(world, monkeypatch):
    start, size = header_of({"model.layers.0.mlp.up_proj.weight": [40_000, 1_000_000]})
    folder = save(world.folder / "my tuned", {**WHOLE, "model.safetensors": start})
    listed = LocalFolder(str(folder)).sizes | {"model.safetensors": len(start) + size}
    monkeypatch.setattr(LocalFolder, "sizes", listed)  # in place of a file of 80 GB
    (world.folder / "recipes").mkdir()

    for typed in ("./my tuned/", folder):
        made = world("init", typed, "-o", "recipes/r.yaml", "--force").json
        assert yaml.safe_load(made["text"])["serve"]["model"] == "../my tuned"
        assert made["recipe"]["tpu"]["type"] == "v5litepod-8"
    monkeypatch.chdir("/")
    recipe = world.folder / "recipes/r.yaml"
    assert "my tuned" in world("plan", recipe).json["commands"][0]
    assert "does not fit" in world("plan", recipe, "--set=tpu.type=v6e-1", code=2).err


def test_init_reads_a_bucket(world, storage):
    storage.objects |= {("models", f"tuned/{name}"): data for name, data in WHOLE.items()}
    assert world("init", "gs://models/tuned").json["recipe"]["tpu"]["type"] == "v5litepod-1"


def test_set_starts_from_the_current_folder_and_a_bare_name_is_shown_its_spelling(world):
    save(world.folder / "tuned", WHOLE)
    planned = world("plan", "qwen2-v6e", "--set=serve.model=./tuned").json
    assert planned["recipe"]["serve"][0]["model"] == f"file://{world.folder}/tuned"
    assert "write ./tuned" in world("init", "tuned", code=3).err


def test_a_service_needs_a_bucket_for_a_folder(world):
    assert "cache.bucket" in refusal(world, "service.replicas=1")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (adapter_files(width=4096), "4096 wide, and that one is 512"),
        (adapter_files(layer=31), "layer 31, and that model has 2"),
        (adapter_files(use_dora=True), "use_dora"),
        (adapter_files(modules_to_save=["lm_head"]), "merge_and_unload"),
        (adapter_files(peft_type="IA3"), "peft_type IA3"),
        (adapter_files(r="8"), "lacks a valid r"),
        (WHOLE, "is not an adapter"),
    ],
)
def test_an_adapter_is_checked_against_its_model_wherever_it_lies(world, hub, storage, files, said):
    save(world.folder / "tuned", WHOLE)
    save(world.folder / "sql", files)
    hub.publish("acme/sql", files)
    storage.objects |= {("models", f"sql/{name}"): data for name, data in files.items()}

    for source in ("./sql", "acme/sql", "gs://models/sql"):
        assert said in refusal(world, f"serve.adapters.sql={source}")


def test_adapters_bring_their_flags_and_a_stated_rank_must_hold_them(world, hub):
    save(world.folder / "tuned", WHOLE)
    commit = hub.publish("acme/sql", adapter_files(rank=24, base_model_name_or_path="acme/other"))
    adapter = f"serve.adapters.sql.v2=acme/sql@{commit}"

    plan = world("plan", world.recipe, "--set", adapter).json
    line = " ".join(plan["commands"][0])
    assert "--enable-lora --max-lora-rank 32" in line
    assert f"--lora-modules sql.v2=/home/tpuctl/.tpuctl/models/acme--sql-{commit[:12]}" in line
    assert plan["environments"][0]["MODEL_IMPL_TYPE"] == "vllm"
    assert any("was trained on acme/other" in warning for warning in plan["warnings"])
    assert "has rank 24" in refusal(world, adapter, "serve.args.max-lora-rank=16")
    assert "holds only an adapter" in refusal(world, "serve.model=acme/sql")


@pytest.mark.parametrize("more", ["service.replicas=1", "serve.args.api-server-count=2"])
def test_adapters_can_change_at_run_time_only_where_models_load_would_do_it(world, hub, more):
    hub.publish("acme/base", WHOLE)
    sets = ["--set=serve.model=acme/base", "--set=serve.args.enable-lora=true"]
    switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

    assert switch in world("plan", world.recipe, *sets).json["environments"][0]
    assert switch not in world("plan", world.recipe, *sets, "--set", more).json["environments"][0]
    assert switch not in world("export", "--recipe", world.recipe, *sets, "--format=gke").json["text"]
