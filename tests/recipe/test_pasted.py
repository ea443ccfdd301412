"""Spellings that users paste or guess."""

import pytest

from tpuctl.app.checks import check_offline
from tpuctl.errors import RecipeError
from tpuctl.recipe.diff import Change
from tpuctl.recipe.loader import Overrides, load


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
