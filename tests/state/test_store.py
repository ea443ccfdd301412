import errno
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tpuctl.errors import StateError, UsageError
from tpuctl.state.record import Record
from tpuctl.state.store import Store

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def record(name, deployment_id, **fields):
    fixed = {"owner": "o", "project": "p", "endpoint": "e", "accelerator": "v6e-1", "ssh_user": "u"}
    return Record(
        **{
            "id": deployment_id,
            "name": name,
            "created_at": NOW,
            "recipe": {},
            "effective": {},
            **fixed,
            **fields,
        }
    )


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.add(record("one", "1", local_port=0))
    return store


def test_a_name_or_an_id_chooses_and_neither_is_needed_for_a_single_one(store):
    store.add(record("old", "0", state="deleted"))
    assert store.choose(None).id == store.choose("one").id == store.choose("1").id == "1"

    store.add(record("old", "2"))
    assert store.choose("old").id == "2"
    with pytest.raises(UsageError, match="several"):
        store.choose(None)
    with pytest.raises(StateError):
        store.add(record("one", "3"))


def test_edits_at_the_same_time_lose_nothing(store):
    def count(_):
        with Store(store.root.parent).edit("1") as current:
            current.local_port += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(40)))
    assert store.load("1").local_port == 40


def test_a_full_disk_leaves_the_old_record_whole(store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StateError, match="No space"), store.edit("1") as current:
        current.state = "ready"
    assert store.load("1").state == "queued"
    assert not list(store.folder("1").glob(".record*"))


def test_keys_from_a_later_release_survive_and_a_later_format_is_refused(store):
    path = store.folder("1") / "record.json"
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "later": [1]}))
    with store.edit("1") as current:
        current.state = "ready"
    assert json.loads(path.read_bytes())["later"] == [1]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    path.write_text('{"format": 99}')
    with pytest.raises(StateError, match="newer tpuctl"):
        store.load("1")


def test_a_damaged_record_is_reported_and_hides_no_other(store):
    store.add(record("two", "2"))
    (store.folder("1") / "record.json").write_text("{")
    problems = []

    assert [r.name for r in Store(store.root.parent, problems.append).all()] == ["two"]
    assert "may still exist" in problems[0].message


def test_deleted_records_are_dropped_after_a_month(store):
    store.add(record("old", "2", state="deleted", deleted_at=NOW))
    store.add(record("new", "3", created_at=NOW + timedelta(days=31)))

    assert [r.name for r in store.all()] == ["one", "new"]
