"""Spellings that users paste or guess."""

import pytest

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
