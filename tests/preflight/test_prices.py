import pytest

from tpuctl.errors import UsageError
from tpuctl.preflight.prices import Prices, describe
from tpuctl.recipe.loader import Overrides, load


def cost(*sets, prices=None):
    return (prices or Prices()).estimate(load("qwen2-v6e", Overrides(sets)))


@pytest.mark.parametrize(
    ("sets", "per_hour", "for_lifetime"),
    [
        ([], 2.7, 10.8),
        (["tpu.type=v6e-4", "tpu.capacity=spot", "limits.lifetime=90m"], 5.6, 8.4),
        (["tpu.type=v5p-8", "limits.lifetime="], 16.8, None),
        (["tpu.zone=southamerica-west1-a"], None, None),
        (["tpu.type=v9z-4"], None, None),
    ],
)
def test_estimates(sets, per_hour, for_lifetime):
    found = cost(*sets)

    assert (found["per_hour"], found["for_lifetime"]) == (per_hour, for_lifetime)
    assert ("unknown" in describe(found).message) == (per_hour is None) == (found["as_of"] is None)


def test_the_users_prices_lie_over_ours(tmp_path):
    own = tmp_path / "prices.yaml"
    own.write_text("v6e: {us-east5: {on-demand: $2, reserved: 1.5, date: 2027-01}}")
    choices = cost("tpu.capacity=[reserved, on-demand, spot]", prices=Prices(own))["choices"]

    assert [(c["per_hour"], c["as_of"]) for c in choices] == [
        (1.5, "2027-01"),
        (2, "2027-01"),
        (1.4, "2026-08"),
    ]


@pytest.mark.parametrize(
    "text", ["[1]", "v6e: 2", "v6e: {us-east5-a: {spot: 1}}", "v6e: {us-east5: {spot: low}}"]
)
def test_a_wrong_table_is_refused_with_its_line(tmp_path, text):
    own = tmp_path / "prices.yaml"
    own.write_text(text)

    with pytest.raises(UsageError, match=r"prices\.yaml:1"):
        Prices(own)
