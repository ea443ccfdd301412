"""`cost`, and the totals of `status` and `down`. A v6e-1 in us-east5 is $2.70 an hour, and $1.40 as spot."""

import csv
import json

import pytest

from tpuctl.cli.cost import _as_csv
from tpuctl.cloud.google_cloud import GoogleCloud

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


def test_an_earlier_tpu_keeps_its_own_type_and_deadline(world, google):
    world.up("tpu.capacity=spot", "limits.lifetime=2h")
    google.preempt()
    world.wait(3 * DAY)
    before = dollars(world)
    world.up("tpu.capacity=spot", "limits.lifetime=2h", "tpu.type=v6e-8")

    assert dollars(world) == pytest.approx(before, abs=0.5)


def test_an_idle_deletion_that_google_has_forgotten_is_not_counted_until_today(world, google, monkeypatch):
    world.up("limits.idle=30m")
    world.wait(HOUR)
    google.cloud.delete(google.resources[0], force=True)
    world.wait(20 * DAY)
    monkeypatch.setattr(GoogleCloud, "deletion_of", lambda *_: None)

    assert 1 < dollars(world) < 2.8


def test_a_machine_that_attaches_counts_from_the_first_boot(world, google):
    world.up("tpu.capacity=spot", "limits.lifetime=48h")
    world.wait(10 * HOUR)
    google.preempt()
    world.wait(60)
    world("up", "demo")
    world("attach", "demo", machine="two")

    assert world("status", machine="two").json["cost"]["so_far"] == pytest.approx(dollars(world), abs=0.3)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_record_of_the_first_release_is_counted(world, google, replaced):
    world.up("tpu.capacity=spot")
    world.wait(10 * HOUR)
    if replaced:
        google.preempt()
        world.wait(60)
        world("up", "demo")
    path = world.folder / "ann/deployments" / world("down", "--force").json["id"] / "record.json"
    stored = json.loads(path.read_text())
    for attempt in stored["resources"]:
        del attempt["granted_at"], attempt["end"]
    path.write_text(json.dumps(stored))
    world.wait(DAY)

    assert dollars(world) == pytest.approx(14, abs=0.3)


def test_an_archive_that_cannot_be_written_stops_nothing_and_loses_nothing(world):
    world.up()
    world.wait(HOUR)
    spent = world("down", "--force").json["spent"]
    world.wait(40 * DAY)
    (world.folder / "ann/archive").write_text("")
    world.up()

    assert dollars(world) >= spent > 2
