"""A checkpoint's copy on this machine, a job's inputs, and the options that name them."""

import contextlib
import errno
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpuctl
from tests.support.checkpoints import OnTheVm, calls, read, write
from tests.support.in_process import Killed
from tests.support.storage import FakeStorage
from tpuctl.agent import inputs as inputs_on_the_vm
from tpuctl.jobs import checkpoint_fetch, inputs
from tpuctl.jobs.checkpoint_folder import CheckpointFolder

OWN = ("--tpu=v6e-1", "--zone=us-east5-a", "--skip-checks")
ODD_NAMES = [os.fsdecode(b"caf\xe9"), "x" * 255, "-a b\n$c/..d"]


@pytest.fixture
def here(script, monkeypatch):
    """The script's folder, as the current one. A call to the VM carries 1,000 bytes."""
    monkeypatch.chdir(script.parent)
    monkeypatch.setattr(inputs, "BATCH_BYTES", 1000)
    return script.parent


@pytest.fixture
def start(world, here):
    def start(*flags):
        started = world("run", "script.py", "--on=demo", "--detach", *flags)
        return SimpleNamespace(id=started.json["id"], err=started.err, vm=OnTheVm(world.vms.all[0]))

    world.up()
    return start


def bytes_fetched(world):
    return sum(length for call in calls(world, "read_checkpoint") for _, _, length in call["pieces"])


def bytes_sent(world):
    return sum(
        len(piece[4].rstrip("=")) * 3 // 4 for call in calls(world, "put_inputs") for piece in call["pieces"]
    )


def kill_at_call(world, operation, number):
    def intercept(name, _, answer):
        if name == operation and len(calls(world, operation)) == number:
            world.effects_left = 0
        return answer()

    world.vms.intercept = intercept


def test_a_second_run_goes_on_and_fetches_only_what_changed(world, start, here):
    first = start("--checkpoint=ckpt")
    files = {"old": "1", "twin": "1", "big": "b" * 2500, **dict.fromkeys(ODD_NAMES, "")}
    write(first.vm.checkpoint, files)
    (first.vm.checkpoint / "latest").symlink_to("big")
    (first.vm.checkpoint / "empty").mkdir()
    first.vm.save("1", {})
    world("jobs", "wait")
    second = start("--checkpoint=ckpt")

    assert "goes on from the checkpoint" in second.err and list(second.vm.spec["manifest"]) == ["script.py"]
    assert read(second.vm.checkpoint) == read(here / "ckpt") == {**files, "latest": files["big"]}
    assert (second.vm.checkpoint / "latest").is_symlink() and (second.vm.checkpoint / "empty").is_dir()
    assert (second.vm.checkpoint / "big").stat().st_mtime_ns == (here / "ckpt/big").stat().st_mtime_ns
    second.vm.save("2", {"old": None, "new": "22"})
    saved = read(second.vm.checkpoint)
    world("jobs", "wait")
    assert (read(here / "ckpt"), bytes_fetched(world)) == (saved, 2503)
    assert sorted(os.listdir(here)) == [".ckpt.tpuctl", ".git", "ckpt", "script.py"]
    assert sorted(read(here / ".ckpt.tpuctl")) == [".gitignore", "ledger.json", "lock"]


@pytest.mark.parametrize("names", [["host-0/a", "meta"], ["host-0/a"], ["host-0/a", "host-1/a"]])
def test_one_hosts_state_is_never_split(world, start, names):
    files = dict.fromkeys(names, "1")
    start("--checkpoint=ckpt").vm.save("1", files)
    world("jobs", "wait")
    assert read(start("--checkpoint=ckpt").vm.checkpoint) == files


def test_a_users_own_files_are_the_start_and_are_never_lost(world, start, here):
    write(here / "ckpt", {"weights": "mine"})
    for number, edited in ((1, {"weights": "mine"}), (2, {"weights": "edited"})):
        job = start("--checkpoint=ckpt")
        assert read(job.vm.checkpoint)["weights"] == edited["weights"]
        job.vm.save(str(number), {"weights": "trained", "other": "x"})
        assert f"ckpt.before-{number}" in world("jobs", "wait").err
        assert read(here / f"ckpt.before-{number}") == edited
        write(here / "ckpt", {"weights": "edited"})
    assert list(job.vm.spec["manifest"]) == ["script.py"]


def test_a_private_folder_stays_private(world, start, here):
    (here / "ckpt").mkdir(mode=0o700)
    start("--checkpoint=ckpt").vm.save("1", {"a": "1"})
    world("jobs", "wait")
    assert (read(here / "ckpt"), (here / "ckpt").stat().st_mode & 0o777) == ({"a": "1"}, 0o700)


def test_a_fetch_that_is_killed_goes_on_where_it_stopped(world, start, here):
    start("--checkpoint=ckpt").vm.save("1", {"big": "b" * 5000})
    kill_at_call(world, "read_checkpoint", 3)
    world("jobs", "wait", code=None)
    assert not (here / "ckpt").exists()

    world("jobs", "wait")
    assert (read(here / "ckpt"), bytes_fetched(world)) == ({"big": "b" * 5000}, 5000)


def test_a_kill_at_any_point_of_a_replacement_leaves_one_state(tmp_path, monkeypatch):
    def replace(folder, state):
        write(folder.parts, {f"{state}a": f"{state}a", f"{state}b": f"{state}b"})
        files = {name: (f"{state}{name}", 2, False, int(state)) for name in "ab"}
        tree = {"files": files, "folders": {}, "links": {}}
        folder.replace(state, tree, {path.name: path for path in folder.parts.iterdir()})

    def fatal(function, left):
        def call(*args, **kwargs):
            if next(left, None) is None:
                raise Killed
            return function(*args, **kwargs)

        return call

    found = []
    for effects in itertools.count():
        folder = CheckpointFolder(tmp_path / str(effects) / "ckpt")
        folder.prepare()
        replace(folder, "1")
        write(folder.path, {"notes": "mine"})
        left = iter(range(effects))
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "link", "unlink", "rmdir"):
                patch.setattr(os, name, fatal(getattr(os, name), left))
            replace(folder, "2")
            break
        folder.finish_replacing()
        found.append(folder.state_id)
        assert [read(folder.path)[name] for name in "ab"] == [f"{found[-1]}a", f"{found[-1]}b"]
        assert [path.read_text() for path in folder.path.parent.glob("ckpt*/notes")] == ["mine"]
    assert set(found) == {"1", "2"}


def test_a_full_disk_here_keeps_the_last_copy_and_the_tpu(world, here, monkeypatch):
    write(here / "ckpt", {"a": "1"})
    world("run", "script.py", *OWN, "--checkpoint=ckpt", "--detach")
    OnTheVm(world.vms.all[0]).save("2", {"a": "2"})

    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_fetch, "sync", refuse)
        assert "No space left" in world("jobs", "wait", code=255).json["error"]["message"]
    assert read(here / "ckpt") == {"a": "1"} and world.google.resources
    world("jobs", "wait")
    assert read(here / "ckpt") == {"a": "2"} and not world.google.resources


def test_a_last_state_that_the_vm_could_not_set_aside_comes_as_it_is(world, start):
    world.vms.succeed("job", result={"unsaved_checkpoint": "The disk is full."})
    write(start("--checkpoint=ckpt").vm.checkpoint, {"a": "final"})
    assert read(world("jobs", "wait").json["checkpoint"]) == {"a": "final"}


def test_an_output_leaves_the_checkpoint_inside_it_alone(world, start, here):
    vm = start("--checkpoint=ckpt:results/ckpt", "--output=results").vm
    vm.save("1", {"a": "whole"})
    write(vm.work, {"results/ckpt/a": "half", "results/plot": "p"})
    world("jobs", "wait")
    assert (read(here / "results/ckpt"), (here / "results/plot").read_text()) == ({"a": "whole"}, "p")


def test_a_checkpoint_has_one_job_at_a_time(world, start):
    job = start("--checkpoint=ckpt", "--no-tpu").id
    error = world("run", "script.py", "--on=demo", "--checkpoint=ckpt", code=255).json["error"]
    assert f"`tpuctl jobs cancel {job}`" in error["hint"]
    world("jobs", "cancel", job)
    assert start("--checkpoint=ckpt").id != job


def test_an_input_is_sent_once_also_across_a_kill(world, start, here):
    files = {"big": "b" * 5000, "small": "1", **dict.fromkeys(ODD_NAMES, "")}
    write(here / "data", files)
    write(here.parent, {"outside/labels": "2"})
    flags = ["--input=data", "--input=../outside/labels", "--no-tpu"]
    kill_at_call(world, "put_inputs", 3)
    world("run", "script.py", "--on=demo", *flags, code=None)
    vm = start(*flags).vm

    assert (read(vm.work / "data"), (vm.work / "labels").read_text()) == (files, "2")
    assert (bytes_sent(world), list(vm.spec["manifest"])) == (5002, ["script.py"])
    write(here / "data", {"small": "333"})
    assert read(start(*flags).vm.work / "data")["small"] == "333"
    assert (bytes_sent(world), read(vm.work / "data")["small"]) == (5005, "1")


def test_the_vm_keeps_only_the_latest_jobs_inputs(world, start, here):
    for content in ("1", "22"):
        write(here, {"data": content})
        layout = start("--input=data").vm.task.layout
        world("jobs", "wait")
    assert list(read(layout.root / "inputs/sent/files").values()) == ["22"]


def test_an_input_that_changes_or_does_not_fit_ends_the_tpu(world, here, monkeypatch):
    write(here, {"data": "d" * 3000})
    world.vms.intercept = lambda name, _, answer: (
        name == "put_inputs" and write(here, {"data": "e"}),
        answer(),
    )[1]
    run = ["run", "script.py", *OWN, "--input=data"]
    assert "changed while it was being sent" in world(*run, code=255).err
    monkeypatch.setattr(
        inputs_on_the_vm, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=0))
    )
    assert "GB free" in world(*run, code=255).err
    assert not world.google.resources


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--retries=-1"], "whole number"),
        (["--checkpoint-every=1m"], "Add --checkpoint"),
        (["--checkpoint=ckpt", "--checkpoint-every=5"], "has no unit"),
        (["--checkpoint=gs://bucket/run"], "ckpt:gs://bucket/run1"),
        (["--checkpoint=../ckpt"], "inside the script's own"),
        (["--checkpoint="], "inside the script's own"),
        (["--checkpoint=ckpt:gs://"], "is not a bucket"),
        (["--checkpoint=ckpt:."], "replaces its folder"),
        (["--checkpoint=data/a"], "is a file"),
        (["--checkpoint=script.py:elsewhere"], "the job's code"),
        (["--checkpoint=sliced"], "of 2 host"),
        (["--checkpoint=ckpt", "--output=ckpt"], "into the checkpoint"),
        (["--checkpoint=data/ckpt", "--input=data"], "overlap"),
        (["--input=data", "--input=gs://bucket/data"], "overlap"),
        (["--input=../huge"], "are 200 GB"),
        (["--input=nothing"], "no such file"),
        (["--input=."], "the script's own folder"),
        (["--input=gs://bucket/data", "--sandbox"], "no buckets"),
        (["--input=data/a", "--output=data"], "bring the input data/a back"),
    ],
)
def test_refusals_come_before_a_tpu(world, here, monkeypatch, flags, says):
    write(here, {"data/a": "", "sliced/host-0/a": "", "sliced/host-1/a": "", "../huge": ""})
    stat = Path.stat

    def with_a_huge_file(path, **how):
        found = stat(path, **how)
        if path.name != "huge":
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return SimpleNamespace(**{**fields, "st_size": 200 * 10**9})

    monkeypatch.setattr(Path, "stat", with_a_huge_file)
    assert says in world("run", "script.py", *OWN, *flags, code=255).err
    assert not [call for call in world.google.seen if call.method == "POST" and "queued" in call.path]


def test_a_bucket_is_asked_before_a_tpu(world, here, monkeypatch):
    with contextlib.closing(FakeStorage()) as bucket:
        monkeypatch.setenv(*next(iter(bucket.env.items())))
        world.proxy = lambda request, forward: (
            bucket._answer("GET", request.path_url, request.headers, b"")[::2]
            if "/storage/" in request.url
            else forward()
        )
        bucket.objects = {("bucket", "data/deep/a"): b"", ("bucket", "one"): b""}
        run = ["run", "script.py", *OWN]
        assert "no such object" in world(*run, "--input=gs://bucket/dat", code=255).err
        assert not world.vms.started
        assert "could not" not in world(*run, "--input=gs://bucket/data", "--input=gs://bucket/one").err
        bucket.forbidden = True
        assert "gs://bucket/dat could not be checked" in world(*run, "--input=gs://bucket/dat").err


def test_a_remote_function_has_the_same_options(world, here, monkeypatch):
    write(here, {"data": "1", "resumed.py": "def train(): pass"})
    monkeypatch.syspath_prepend(here)
    world.up()
    options = {"input": Path("data"), "checkpoint": Path("ckpt"), "checkpoint_every": 90, "retries": 2}
    tpuctl.remote(on="demo", **options)(__import__("resumed").train).submit()
    vm = OnTheVm(world.vms.all[0])

    assert (vm.spec["checkpoint"]["every"], (vm.work / "data").read_text()) == (90, "1")
    assert world.deployment().record.retrying_jobs == [vm.task.name]
