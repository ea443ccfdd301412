"""The Python API's own edge: events, errors and Ctrl-C."""

import contextlib
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

import tpuctl
from tests.support.batch_server import BatchServer
from tests.support.batches import entries, prompts, write_rows
from tpuctl.deployment.hosts import logs
from tpuctl.events import ignore

MODEL = ["serve.model=/models/m"]


def interrupt_at(kind, events):
    def on_event(event):
        events.append(event)
        if (event.kind, event.status) == (kind, "done"):
            raise KeyboardInterrupt

    return on_event


@pytest.mark.parametrize("kind", ["checks", "tpu", "limits", "first-completion", "tunnel"])
def test_ctrl_c_deletes_the_tpu_and_stays_ctrl_c(world, google, kind):
    with pytest.raises(KeyboardInterrupt):
        tpuctl.up(world.recipe, sets=MODEL, on_event=interrupt_at(kind, []))

    assert (google.resources, world.daemons.running) == ([], [])


@pytest.mark.parametrize("when", ["starting", "in use"])
def test_it_stays_ctrl_c_when_the_delete_fails_and_says_what_bills(world, google, when):
    events = []

    def break_the_api():
        google.fault("server-error")
        raise KeyboardInterrupt

    def on_event(event):
        events.append(event)
        if (when, event.kind, event.status) == ("starting", "limits", "done"):
            break_the_api()

    with pytest.raises(KeyboardInterrupt) as caught, tpuctl.up(world.recipe, on_event=on_event):
        break_the_api()

    assert "May still be billing" in caught.value.__notes__[-1]
    assert events[-1].kind == "warning"
    assert "May still be billing" in events[-1].text


def test_ctrl_c_in_the_block_leaves_the_logs_two_seconds(world, monkeypatch):
    allowed = []
    monkeypatch.setattr(logs, "save", lambda _, seconds: allowed.append(seconds))
    with pytest.raises(KeyboardInterrupt), tpuctl.up(world.recipe, on_event=ignore):
        raise KeyboardInterrupt

    assert allowed == [2]


def test_ctrl_c_while_a_failures_logs_are_saved_is_not_lost(world, google, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    world.vms.fail("install")
    monkeypatch.setattr(logs, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tpuctl.up(world.recipe, on_event=ignore)
    assert google.resources == []


def test_ctrl_c_leaves_a_tpu_that_cannot_be_deleted_yet_to_the_reaper(world, google):
    moments = []

    def on_event(event):
        if event.stage == "provisioning" and not moments:
            moments.append(google.clock.seconds)
            raise KeyboardInterrupt

    google.fault("slow-provisioning")
    with pytest.raises(KeyboardInterrupt):
        tpuctl.up(world.recipe, on_event=on_event)

    assert google.clock.seconds - moments[0] < 10
    assert "reaper" in [daemon.role for daemon in world.daemons.spawned]


def test_an_exit_from_the_callers_signal_handler_stays_one(world, google):
    def on_event(event):
        if (event.kind, event.status) == ("limits", "done"):
            sys.exit(3)

    with pytest.raises(SystemExit, match="3"):
        tpuctl.up(world.recipe, on_event=on_event)
    assert google.resources == []


def test_a_ctrl_c_that_the_caller_has_caught_is_not_raised_again(world, google):
    deployment = tpuctl.up(world.recipe, on_event=ignore)
    google.fault("server-error")
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(tpuctl.Error, match="not confirmed"):
            deployment.down()


@pytest.mark.parametrize(
    ("fault", "sets"),
    [(None, ["tpu.type=v6e-3"]), (None, [*MODEL, "serve.args.tensor-parallel-size=8"]), ("quota", [])],
)
def test_an_error_says_whether_anything_bills_as_the_command_does(world, google, fault, sets):
    if fault:
        google.fault(fault)
    printed = world.up(*sets, code=None).json["error"]
    with pytest.raises(tpuctl.Error) as caught:
        tpuctl.up(world.recipe, sets=sets, on_event=ignore)

    assert (caught.value.kind, caught.value.billing) == (printed["kind"], printed["billing"])
    assert caught.value.billing is False


def test_a_callback_gets_every_event_and_nothing_is_printed(world, capfd):
    events = []
    world.vms.succeed("weights", seconds=30)
    with tpuctl.up(world.recipe, sets=MODEL, on_event=events.append) as deployment:
        pass

    done = [event.kind for event in events if event.status == "done" and event.kind != "setup"]
    assert done == ["checks", "tpu", "ssh", "limits", "server", "first-completion", "tunnel", "delete"]
    set_up = [event.stage for event in events if (event.kind, event.status) == ("setup", "done")]
    assert sorted(set_up) == ["devices", "install", "weights"]
    first = next(index for index, event in enumerate(events) if event.kind == "tpu")
    assert {event.deployment for event in events[first:]} == {deployment.id}
    assert "provisioning" in {event.stage for event in events if event.kind == "tpu"}
    assert capfd.readouterr() == ("", "")


def test_without_one_progress_goes_to_stderr(world, capfd):
    tpuctl.up(world.recipe).down()

    out, err = capfd.readouterr()
    assert (out, "TPU: done" in err, "confirmed gone" in err) == ("", True, True)


def test_a_callback_that_fails_stops_nothing(world, google, caplog):
    with tpuctl.up(world.recipe, on_event=lambda event: 1 / 0):
        assert len(google.resources) == 1

    assert google.resources == []
    assert "ZeroDivisionError" in caplog.text


def test_it_loads_no_command_line_code():
    script = """
import contextlib, sys, tpuctl
with contextlib.suppress(tpuctl.Error):
    tpuctl.up("no-such-recipe")
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "tpuctl.app.lease" in loaded
    assert [name for name in loaded if name.startswith(("tpuctl.cli", "typer"))] == []


def test_a_connected_deployment_is_used_and_outlives_its_block(world, google):
    before = world.up(*MODEL, "limits.lifetime=1h").json
    world.daemons.end_all()

    with tpuctl.connect("demo", on_event=ignore) as demo:
        assert demo.url and repr(demo).startswith(f"<Deployment demo ({before['id']}), models=")
        assert demo.status()["state"] == "ready"
        assert demo.logs(tail=5).splitlines() == world("logs", "-n5").json["lines"]
        deadline = demo.extend(timedelta(hours=2))
        assert deadline - datetime.fromisoformat(before["expires_at"]) == timedelta(hours=2)
        demo.restart(sets=["serve.name=other"])
        assert demo.models == ["other"]
        with pytest.raises(tpuctl.Error, match="duration"):
            demo.extend("soon")

    assert len(google.resources) == 1
    demo.down()
    assert google.resources == []
    with pytest.raises(tpuctl.Error):
        tpuctl.connect("demo")


def test_a_batch_is_answered_and_batch_stays_a_function(world, tmp_path):
    write_rows(tmp_path / "in.jsonl", prompts(5))
    with contextlib.closing(BatchServer().start()) as server:
        first, again = (
            tpuctl.batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", url=server.url, on_event=ignore)
            for _ in range(2)
        )

    assert first == again
    assert (first.total, first.succeeded, len(entries(tmp_path / "out.jsonl"))) == (5, 5, 5)
