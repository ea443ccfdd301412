"""A batch that is killed, or whose disk fills, at every kind of write."""

import errno
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.batches import entries, ids, prompts, write_rows
from tests.support.in_process import Killed
from tpuctl.batching import runner

ROWS = 12
AT_ONCE = 3
WRITES = ("write", "fsync", "replace", "unlink", "open", "mkdir")


class Disk:
    """From the chosen write on, nothing in the folder changes. A line that is being written is cut."""

    def __init__(self, patch, folder, chance):
        self.kind = self.error = None
        self.hits = Counter()
        self._folder, self._chance = str(folder), chance
        self._left = 0
        self._has_failed = False
        for kind in (*WRITES, "ftruncate"):
            patch.setattr(os, kind, self._watching(kind, getattr(os, kind)))

    def fail_at(self, kind, count, error):
        self.kind, self._left, self.error, self._has_failed = kind, count, error, False

    def _watching(self, kind, real):
        def call(target, *args, **more):
            if not (self.kind and self._is_ours(target)):
                return real(target, *args, **more)
            if kind == self.kind and not self._has_failed:
                self._left -= 1
                self._has_failed = self._left < 0
                self.hits[kind] += self._has_failed
                if self._has_failed and kind == "write":
                    written = real(target, args[0][: self._chance.randrange(len(args[0]))])
                    if self.error is not Killed:
                        return written
            frees_space = kind in ("unlink", "ftruncate") and self.error is not Killed
            if self._has_failed and not frees_space:
                raise self.error
            return real(target, *args, **more)

        return call

    def _is_ours(self, target):
        if isinstance(target, int):
            return any(
                os.path.samestat(os.fstat(target), path.stat())
                for path in Path(self._folder).rglob("*")
                if path.is_file()
            )
        return os.fspath(target).startswith(self._folder) and not os.fspath(target).endswith("lock")


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", [Killed, OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full"]
)
def test_every_row_is_written_once_whichever_writes_fail(batch, server, tmp_path, monkeypatch, error):
    monkeypatch.setattr(runner, "_FULL_DISK_SECONDS", 0)
    monkeypatch.setattr(runner, "_TICK_SECONDS", 0.005)
    chance = random.Random(1)
    write_rows(Path("in.jsonl"), prompts(ROWS))
    refusal = {"error": {"message": "no"}}
    server.intercept = lambda _, body: (
        web.json_response(refusal, status=400) if "4" in body["prompt"] else None
    )
    disk = Disk(monkeypatch, tmp_path / "results", chance)
    flags = ["--concurrency", str(AT_ONCE), "--ordered"]

    for history, first_kind in enumerate(WRITES * 4):
        output = tmp_path / "results" / f"{history}.jsonl"
        server.posts.clear()
        for kind, count in [
            (first_kind, history // len(WRITES)),
            (chance.choice(WRITES), chance.randrange(4)),
        ]:
            disk.fail_at(kind, count, error)
            batch(*flags, output=str(output), code=None)
            disk.kind = None
        done = batch(*flags, output=str(output), code=1)

        assert [int(entry["custom_id"]) for entry in entries(output)] == [1, 2, 3, *range(5, ROWS + 1)]
        assert ids(output.with_name(f"{history}.errors.jsonl")) == [4]
        assert (done.json["succeeded"], done.json["failed"]) == (ROWS - 1, 1)
        assert len(server.posts) <= ROWS + 2 * AT_ONCE
    assert all(disk.hits[kind] for kind in WRITES)


def test_a_line_that_a_power_cut_has_left_as_zeros_is_sent_again(batch):
    output = Path("out.jsonl")
    write_rows(Path("in.jsonl"), prompts(3))
    batch()
    kept, cut, _ = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(kept + cut[:5] + bytes(400))

    batch()

    assert ids(output) == [1, 2, 3]
