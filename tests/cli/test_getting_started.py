"""`init`, `doctor` and `schema`."""

import jsonschema
import pytest
import yaml

from tests.support.in_process import World
from tests.support.tools import REPOSITORY
from tpuctl.recipe import reference
from tpuctl.recipe.shipped import shipped_recipes


@pytest.fixture
def world(google, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.chdir(tmp_path)
    return World(google, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("args", "tpu_type", "secrets"),
    [
        (["gpt2"], "v5litepod-1", []),
        (["https://huggingface.co/Qwen/Qwen2-7B-Instruct"], "v6e-1", []),
        (["meta-llama/Llama-3.1-8B", "--context=131072"], "v5litepod-4", ["HF_TOKEN"]),
        (["Qwen/Qwen3-32B"], "v5litepod-8", []),
        (["gpt2", "--zone=us-east5-b"], "v6e-1", []),
        (["gpt2", "--type=V6E-4"], "v6e-4", []),
    ],
)
def test_init_writes_a_recipe_that_passes_on_the_cheapest_tpu(world, hub, args, tpu_type, secrets):
    made = world("init", *args).json
    assert hub.seen == []
    hub._answer = lambda *_: (403, {}, b"")

    assert world("plan", made["path"]).json["recipe"] == made["recipe"]
    assert (made["recipe"]["tpu"]["type"], made["recipe"]["secrets"]) == (tpu_type, secrets)
    jsonschema.validate(yaml.safe_load(made["text"]), world("schema").json)


def test_init_reads_other_models_from_the_hub(world, hub):
    hub.publish("acme/medium", parameters=40 * 10**9)
    hub.publish("acme/huge", parameters=4000 * 10**9)
    hub.publish("acme/odd", {"params.json": b"{}"})

    assert world("init", "acme/medium").json["recipe"]["tpu"]["type"] == "v6e-4"
    assert "No TPU up to" in world("init", "acme/huge", code=2).err
    assert "has no model" in world("init", "acme/typo", code=3).err
    assert "--type" in world("init", "acme/odd", code=1).err
    assert world("init", "acme/odd", "--type=v6e-1").json["path"] == "odd.yaml"
    assert sorted(path.name for path in world.folder.glob("*.yaml")) == [
        "demo.yaml",
        "medium.yaml",
        "odd.yaml",
    ]


def test_init_replaces_a_file_only_when_told_to(world):
    before = world.recipe.read_text()
    world("init", "gpt2", "-o", world.recipe, code=2)
    assert world.recipe.read_text() == before

    world("init", "gpt2", "-o", world.recipe, "--force")
    assert "gpt2" in world.recipe.read_text()


def test_doctor_gives_a_command_for_each_thing_that_is_missing(cli):
    result = cli("doctor", code=2)

    assert all(
        fix in result.out for fix in ("gcloud config set project", "gcloud auth login", "hf auth login")
    )
    assert str(cli.home / "defaults.yaml") in result.out


def test_doctor_on_a_project(world, google):
    def verdicts(**how):
        return {c["name"]: c["hint"] or c["status"] for c in world("doctor", **how).json["checks"]}

    assert verdicts()["api"] == "pass"
    world.up()
    google.preempt()
    assert "tpuctl gc" in verdicts()["leftovers"]
    google.fault("forbidden")
    assert "user:ann@example.com --role roles/tpu.admin" in verdicts(code=3)["permission"]
    google.clear_faults()
    google.fault("api-disabled")
    assert "gcloud services enable" in verdicts(code=3)["api"]


@pytest.mark.parametrize("text", ["tpu: {netwrk: x}", "tpu: [", "limits: {idle: 5}"])
def test_doctor_reads_defaults_yaml(world, text):
    defaults = world.folder / "ann" / "defaults.yaml"
    defaults.parent.mkdir()
    defaults.write_text(text)

    assert f"{defaults}:" in world("doctor", code=2).json["error"]["message"]


def test_the_schema_takes_what_people_type_and_marks_mistakes(world):
    schema = world("schema").json
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    typed = [yaml.safe_load(path.read_text()) for path in shipped_recipes().values()]
    typed += [{"tpu": {"type": "v5e-4", "zones": "a", "capacity": ["spot"]}, "serve": [{"args": "--seed 1"}]}]

    assert [error.message for recipe in typed for error in validator.iter_errors(recipe)] == []
    for mistake in ({"tpu": {}}, {"serv": {}}, {"limits": {"idle": 5}}, {"install": {"method": "conda"}}):
        assert not validator.is_valid({"tpu": {"type": "v6e-1"}, **mistake})


def test_the_manuals_page_of_fields_is_the_generated_one():
    assert (REPOSITORY / "docs/recipe-fields.md").read_text() == reference.page(), "run `make docs`"
