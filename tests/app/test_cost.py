"""`cost`, and the totals of `status` and `down`. A v6e-1 in us-east5 is $2.70 an hour, and $1.40 as spot."""

import csv

import pytest

from tpuctl.cli.cost import _as_csv

HOUR = 3600
DAY = 24 * HOUR


def dollars(world, *flags):
    return world("cost", *flags).json["total"]["dollars"]


def test_days_and_labels_add_up_to_what_down_said_even_months_later(world):
    world.up("tpu.labels.team=search")
    world.wait(2 * DAY)
    assert world("status").json["cost"]["so_far"] == pytest.approx(48 * 2.70, abs=0.2)
    down = world("down", "--force")
    spent = down.json["spent"]
    assert f"has cost about ${spent:,.2f} in all" in down.err

    world.wait(90 * DAY)
    world.up("tpu.capacity=spot")
    world.wait(HOUR)
    by_label = world("cost", "--by=label:team").json["rows"]
    assert {row["label:team"]: row["dollars"] for row in by_label} == {
        "search": spent,
        "": pytest.approx(1.40, abs=0.1),
    }
    days = world("cost", "--by=day").json["rows"]
    assert days[1]["dollars"] == pytest.approx(24 * 2.70, abs=0.01)
    assert sum(row["dollars"] for row in days) == pytest.approx(dollars(world), abs=0.03)
    assert dollars(world, "--since", days[-1]["day"]) == days[-1]["dollars"]
    assert len(world("cost", "demo").json["rows"]) == 2


def test_the_time_without_a_tpu_is_free(world, google):
    world.up("tpu.capacity=spot")
    world.wait(HOUR)
    google.preempt()
    world.wait(60)
    world("status")
    world.wait(10 * HOUR)
    world("up", "demo")
    world.wait(HOUR)

    assert dollars(world) == world("status").json["cost"]["so_far"] == pytest.approx(2 * 1.40, abs=0.2)


def test_a_tpu_that_ended_with_the_laptop_off_is_counted_to_its_deadline(world, google):
    world.up("tpu.capacity=spot", "limits.lifetime=2h")
    google.preempt()
    world.wait(3 * DAY)

    assert dollars(world) <= 2 * 1.40 + 0.1


def test_an_unknown_price_is_said_and_not_taken_for_nothing(world):
    world.up("tpu.capacity=reserved")
    world.wait(HOUR)
    found = world("cost")

    assert found.json["total"]["unpriced_hours"] >= 1 and "no known price" in found.err
    assert world("down", "--force").json["spent"] is None


def test_bad_groups_are_refused_and_a_label_is_no_formula(world):
    assert "label:KEY" in world("cost", "--by=label", code=2).err
    document = {"rows": [{"label:a": "-1-2", "dollars": 1.5}], "sandbox": True, "basis": "estimate"}
    rows = list(csv.reader(_as_csv(document, ["label:a", "dollars"]).splitlines()))
    assert rows[1] == ["'-1-2", "1.5", "sandbox, estimate"]
