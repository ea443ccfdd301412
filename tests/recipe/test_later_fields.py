"""A stored recipe may have been written by a later release, with fields that this one does not know."""

import pytest
import yaml

from tpuctl.errors import RecipeError, TpuctlError
from tpuctl.recipe.diff import changes
from tpuctl.recipe.loader import Overrides, from_text, reload
from tpuctl.recipe.writer import as_typed

RECIPE = """
name: demo
tpu: {type: v6e-4, zone: us-east5-b, disks: {name: data, mode: read-only}}
install: {method: source, sources: {repo: "https://example.com/vllm"}, files: "/a:b"}
serve: [{model: a/one}, {model: a/two}]
secrets: [HF_TOKEN, {name: KEY, from: MY_KEY}]
service: {expose: {allow: 203.0.113.7}}
"""
SECTIONS = [
    (),
    ("tpu",),
    ("tpu", "disks", 0),
    ("install",),
    ("install", "setup"),
    ("install", "sources", 0),
    ("install", "files", 0),
    ("serve", 1),
    ("secrets", 1),
    ("limits",),
    ("ssh",),
    ("cache",),
    ("bench",),
    ("bench", "targets"),
    ("service",),
    ("service", "replicas"),
    ("service", "expose"),
    ("service", "controller"),
]
in_every_section = pytest.mark.parametrize("place", SECTIONS, ids=str)


def section(recipe, place):
    for key in place:
        recipe = recipe[key]
    return recipe


def stored_with(place, value):
    stored = from_text(RECIPE).to_json()
    section(stored, place)["novelty"] = value
    return stored


@in_every_section
@pytest.mark.parametrize("value", [120, None, {"deep": ["${KEPT}"]}], ids=str)
def test_a_later_field_is_stored_and_exported_again(place, value):
    stored = stored_with(place, value)
    assert reload(stored).to_json() == stored
    assert section(as_typed(reload(stored)), place)["novelty"] == value

    changed = reload(stored, Overrides(["serve.1.args.max-num-seqs=64"])).to_json()
    stored["serve"][1]["args"] = {"max-num-seqs": 64}
    assert changed == stored


@in_every_section
def test_a_later_field_is_not_a_change(place):
    assert changes(stored_with(place, 1), from_text(RECIPE).to_json()) == []


@in_every_section
def test_a_users_file_may_not_have_one(place):
    typed = as_typed(reload(stored_with(place, 1)))
    with pytest.raises(RecipeError, match="novelty: is not a field"):
        from_text(yaml.safe_dump(typed))


@pytest.mark.parametrize("assignment", ["tpu.novelty=2", "tpu.novelty.part=2", "tpu.capcity=spot"])
def test_set_takes_only_known_fields(assignment):
    with pytest.raises(TpuctlError, match=assignment.partition("=")[0]):
        reload(stored_with(("tpu",), 1), Overrides([assignment]))


def test_a_later_field_outlives_a_copy():
    recipe = reload(stored_with(("tpu",), 1))
    placed = recipe.model_copy(update={"tpu": recipe.tpu.model_copy(update={"project": "elsewhere"})})
    assert placed.to_json()["tpu"]["novelty"] == 1


def test_an_existing_tpu_may_have_later_fields():
    stored = from_text("{name: mine, tpu: {existing: mine}}").to_json()
    stored["tpu"]["novelty"] = stored["limits"]["novelty"] = 1
    assert reload(stored).to_json() == stored
