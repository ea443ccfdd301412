"""Which files of a local folder are sent, and which commands take the folder as it is now."""

import json
import shutil

import pytest

from tests.support.weights import adapter_files, model_files, safetensors, save
from tpuctl.app.batch_keeper import served_by
from tpuctl.deployment.serving.sender import Sender
from tpuctl.plan.host_plan import weights_step
from tpuctl.plan.resolved import Resolved

RETRAINED = {"model.safetensors": safetensors({"model.embed_tokens.weight": [100, 512]}, seed=5)}
USERS_OWN = {
    **dict.fromkeys(["train.json", "patients.xlsx", "notes.txt", "train.py", "train_config.json"], b"[]"),
    **adapter_files(),
    **{f"other/{name}": data for name, data in adapter_files().items()},
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-00001-of-00002.safetensors"}}',
}


@pytest.fixture(autouse=True)
def tuned(world, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.chdir(world.folder)
    world.recipe.write_text(
        "tpu: {type: v6e-1}\ninstall: {method: none}\nserve: {model: ./tuned, args: {enable-lora: true}}"
    )
    save(world.folder / "legal", adapter_files())
    return save(world.folder / "tuned", model_files())


def sent(world, name="tuned"):
    return next(files for key, files in world.deployment().record.folder_pins.items() if key.endswith(name))


def test_only_what_vllm_reads_leaves_the_machine(world, tuned):
    save(tuned, {**USERS_OWN, "merges.txt": b"a b", "preprocessor_config.json": b"{}"})
    assert "Not sent: adapter_config.json" in str(world("plan", world.recipe).json["checks"])
    world.up()
    assert sent(world).keys() == {*model_files(), "merges.txt", "preprocessor_config.json"}


def test_a_models_own_code_comes_with_what_it_imports_and_opens(world, tuned):
    code = {
        "modeling_x.py": b"from .layers import A\nfrom . import first, helper",
        "layers.py": b"open(here / 'table.csv')",
        "helper.py": b"",
        "table.csv": b"1",
    }
    save(tuned, {**model_files(auto_map={"AutoModel": "modeling_x.X"}), **code, "train.py": b"'train.json'"})
    save(tuned, {"train.json": b"[]"})
    world.up()
    assert sent(world).keys() == {*model_files(), *code}


def test_a_needed_file_with_a_token_in_it_is_refused(world, tuned):
    save(tuned, {"tokenizer_config.json": json.dumps({"token": "hf_" + "a" * 34}).encode()})
    assert "seems to hold a key" in world.up(code=2).err
    assert world.google.creates == []


def test_a_change_of_limits_or_an_adapter_leaves_the_weights_as_they_were(world, tuned):
    world.up("limits.budget=10")
    first = sent(world), served_by(world.deployment().record)["tuned"]
    save(tuned, {"model.safetensors": b"being written"})
    world("up", "demo", "--set=limits.budget=100")
    world("models", "load", world.folder / "legal")
    assert sent(world) == first[0]

    save(tuned, RETRAINED)
    assert "tuned has changed: model.safetensors" in world("restart").err
    assert served_by(world.deployment().record)["tuned"] != first[1]

    shutil.rmtree(tuned)
    assert "the version that was sent before stays" in world.up().err


def test_no_folder_is_read_because_a_teammate_named_it(world):
    world.up()
    world("attach", "demo", user="bob")
    world("models", "load", "./legal", user="bob")
    save(world.folder / "legal", adapter_files(rank=4))
    world("restart")
    bobs = sent(world, "legal")
    world.up()
    assert sent(world, "legal") == bobs
    assert bobs["adapter_model.safetensors"][0] == len(adapter_files()["adapter_model.safetensors"])

    world("down", "--force")
    assert "on another machine" in world("up", "demo", code=2).err


def test_a_retrained_adapter_is_never_taken_for_the_earlier_one(world):
    world.up()
    world("models", "load", "./legal", "--as=v1")
    first = sent(world, "legal")
    save(world.folder / "legal", adapter_files(rank=4))
    assert "has changed since it was loaded as v1" in world("models", "load", "./legal", code=2).err

    world("models", "unload", "v1")
    world("models", "load", "./legal")
    assert sent(world, "legal") != first


def test_an_adapter_from_the_hub_is_locked_until_it_is_unloaded(world, hub):
    world.up()
    for rank in (8, 4):
        commit = hub.publish("acme/sql", adapter_files(rank))
        world("models", "load", "acme/sql")
        assert world("export").json["recipe"]["serve"][0]["adapters"] == {"sql": f"acme/sql@{commit}"}
        world("models", "unload", "sql")


def test_an_adapter_whose_folder_has_gone_does_not_keep_its_model_down(world, google):
    world.up("tpu.capacity=spot")
    world("models", "load", "./legal")
    shutil.rmtree(world.folder / "legal")
    google.preempt()
    world.wait(60)

    *_, command = world.up("tpu.capacity=spot", code=2).json["error"]["hint"].partition(": tpuctl ")
    assert world(*command.split()).json["models"] == ["tuned"]


def test_what_would_fail_only_later_is_warned_of(world):
    sets = ["--set=serve.args.tokenizer=./tok", "--set=tpu.capacity=spot", "--set=tpu.on_preempt=recreate"]
    warnings = " ".join(world("plan", world.recipe, *sets).json["warnings"])
    assert "Send it with install.files" in warnings
    assert "cache.bucket would keep a copy" in warnings


def test_folders_take_turns_so_that_none_gives_up_waiting(world, monkeypatch):
    world.up("serve.adapters.legal=./legal")
    deployment = world.deployment()
    resolved = Resolved.of_record(deployment.record, deployment.record.effective)
    steps = list(map(weights_step, resolved.recipe.models_and_adapters))
    turns = []
    monkeypatch.setattr(Sender, "_send_to_all", lambda _, entry, *__: turns.append(entry.served_name))
    sender = Sender(deployment, resolved, hosts=None)
    for _ in range(3):
        sender.send_some(
            dict.fromkeys(steps, ({"status": "running", "awaits": {"a": 1}},)), dict.fromkeys(steps)
        )
    assert turns == ["tuned", "legal", "tuned"]
