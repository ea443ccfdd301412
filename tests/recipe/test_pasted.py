"""Spellings that users paste or guess."""

import re

import pytest

from tpuctl.app.checks import check_offline
from tpuctl.errors import RecipeError
from tpuctl.recipe.diff import Change
from tpuctl.recipe.loader import Overrides, from_text, load, reload


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("v6e1", "v6e-1"), ("v5e8", "v5litepod-8"), ("v6e-2x2", "v6e-4"), ("v5e-2x4", "v5litepod-8")],
)
def test_a_type_is_read_without_its_dash_or_by_its_topology(typed, meant):
    assert load("llama3-v6e", Overrides([f"tpu.type={typed}"])).tpu.type == meant


def test_a_flag_in_the_place_of_a_field_is_shown_its_place():
    with pytest.raises(RecipeError, match=r"serve\.args\.max-num-seqs"):
        load("qwen2-v6e", Overrides(["max-num-seqs=64"]))


def test_a_changed_duration_is_shown_as_one():
    assert str(Change("limits.lifetime", 14400, 960)) == "limits.lifetime: 4h -> 16m"


@pytest.mark.parametrize(
    ("flags", "lacking"),
    [
        ("--enable-auto-tool-choice", "--tool-call-parser"),
        ("--lora-modules a=team/adapter", "--enable-lora"),
        ("--enable-auto-tool-choice --tool-call-parser hermes", None),
    ],
)
def test_a_flag_without_the_one_that_it_needs_is_caught(flags, lacking):
    _, checks = check_offline(load("qwen2-v6e", Overrides([f"serve.args={flags}"])))
    problems = [check.message for check in checks if check.name == "backend"]
    assert [lacking in message for message in problems] == [True] * bool(lacking)


def recipe_of(text, *sets):
    recipe = from_text(f"name: a\ntpu: {{type: v6e-1}}\n{text}")
    return reload(recipe.to_json(), Overrides(sets))


@pytest.mark.parametrize(
    "text",
    [
        "env: [A=1, 'B=x=y z']\nserve: {model: a/b, args: --seed 1}",
        "env: [{name: A, value: '1'}, {name: B, value: x=y z}]\nserve: {model: a/b, args: --seed 1}",
        "serve:\n  args: A=1 B='x=y z' vllm serve a/b --seed 1",
        "env: {A: 1}\nserve:\n  args: export B='x=y z' && nohup vllm serve a/b --seed 1 &",
        "serve:\n  args: A=1 B='x=y z' python3 -m vllm.entrypoints.openai.api_server --model a/b --seed 1",
    ],
)
def test_a_launch_file_reads_as_a_recipe_does(text):
    assert recipe_of(text) == recipe_of("env: {A: 1, B: x=y z}\nserve: {model: a/b, args: {seed: 1}}")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("env: [HOME_DIR]", "NAME=value"),
        ("env: [A=1, A=2]", "twice"),
        ("env: {A: 2}\nserve: {args: A=1 vllm serve a/b}", "belongs under `env`"),
        ("serve: {args: HF_TOKEN=abc vllm serve a/b}", "is a secret"),
    ],
)
def test_what_a_launch_file_leaves_unclear_is_refused(text, said):
    with pytest.raises(RecipeError, match=said):
        recipe_of(text)


@pytest.mark.parametrize("typed", ["tpu7x-2", "tpu7x-1x1x1", "tpu7x-standard-1t"])
def test_one_chip_of_tpu7x_with_a_larger_boot_disk(world, typed):
    plan = world(
        "plan", world.recipe, f"--set=tpu.type={typed}", "--set=tpu.boot_disk=1TB", "--skip-checks"
    ).json
    body = plan["requests"][0]["body"]

    assert body["machineType"].endswith("tpu7x-standard-1t")
    assert body["disks"][0]["initializeParams"]["diskSizeGb"] == "1024"
    assert "api: compute" in world.up("tpu.boot_disk=200", code=2).err


def test_a_shorter_context_is_never_longer_than_the_model_allows():
    _, checks = check_offline(load("qwen2-v6e", Overrides(["serve.args.max-model-len=1000000"])))
    suggested = re.findall(r"max-model-len=(\d+)", " ".join(check.text for check in checks))
    assert set(suggested) == {"32768"}


def test_a_mistyped_command_does_not_end_with_the_bill(world):
    world.up()
    mistyped = world("models", "unload", "nothing", code=2)
    assert (mistyped.json["error"]["billing"], "billing" in mistyped.err) == (True, False)
