"""`size` as a command: by estimate, and measuring on the fake VMs with a benchmark that is made up."""

import json
from pathlib import Path

import pytest

from tpuctl.agent.limits import settings_in
from tpuctl.app.benchmark import Benchmark
from tpuctl.bench.result import Run
from tpuctl.cloud.google_cloud import GoogleCloud
from tpuctl.errors import RecipeError
from tpuctl.recipe.loader import from_text

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
LOAD = ["--input-tokens=1024", "--output-tokens=256", "--target=p95_ttft=500ms"]


def test_it_ranks_by_cost_and_writes_a_service_that_validates(world):
    found = world("size", LLAMA, "--rate=20", *LOAD).json
    dollars = [one["dollars_per_month"] for one in found["candidates"]]
    best = found["candidates"][0]
    assert dollars == sorted(dollars) and {one["basis"] for one in found["candidates"]} == {"estimate"}
    assert best["replicas"] * best["estimated_rate"]["typical"] >= 20
    assert "need 15.21 GiB" in {one["candidate"]: one["reason"] for one in found["ruled_out"]}["v5litepod-1"]
    recipe = world("validate", found["path"]).json["recipe"]
    assert (recipe["tpu"]["type"], recipe["service"]["replicas"]["max"]) == (best["type"], best["replicas"])
    assert not {"quantization", "kv-cache-dtype", "dtype"} & recipe["serve"][0]["args"].keys()
    assert world.google.seen == []

    small = world("size", LLAMA, "--rate=1", *LOAD).json
    assert "service" not in small["recipe"]
    assert (small["path"] != found["path"], Path(found["path"]).read_text()) == (True, found["text"])
    world("size", LLAMA, "--rate=1", "-o", found["path"], code=2)


def test_a_recipe_keeps_all_but_what_is_searched_and_set_fixes_a_flag(world):
    args = {"max-model-len": 4096, "max-num-seqs": 2, "tensor-parallel-size": 4, "kv-cache-dtype": "fp8"}
    recipe = {
        "tpu": {"type": "v6e-4", "zone": "europe-west4-a", "capacity": "spot", "labels": {"team": "a"}},
        "serve": {"model": LLAMA, "name": "m", "args": args},
        "limits": {"idle": "1h"},
    }
    world.recipe.write_text(json.dumps(recipe))
    flags = ["--rate=40", "--type=v6e", "--set=serve.args.max-num-batched-tokens=2048"]
    found = world("size", world.recipe, *flags, *LOAD).json
    written = from_text(found["text"])
    chosen = written.serve[0].args
    assert (written.tpu.zones, written.tpu.capacity, written.tpu.labels) == (
        ["europe-west4-a"],
        ["spot"],
        {"team": "a"},
    )
    assert (chosen["max-model-len"], chosen["kv-cache-dtype"], chosen["max-num-seqs"] > 2) == (
        4096,
        "fp8",
        True,
    )
    assert {one["args"]["max-num-batched-tokens"] for one in found["candidates"]} == {2048}
    assert {one["type"].partition("-")[0] for one in found["candidates"]} == {"v6e"}


@pytest.mark.parametrize(
    ("flags", "why"),
    [(["--rate=1", "--target=p95_tpot=0.2ms"], "Even at"), (["--rate=100000"], "at most 32")],
)
def test_nothing_meets_this_is_an_answer(world, flags, why):
    found = world("size", LLAMA, *flags).json
    assert (found["recipe"], found["candidates"], list(world.folder.glob("*sized*"))) == (None, [], [])
    assert found["verdict"].startswith("Nothing meets this") and why in found["nearest_miss"]["reason"]


def test_the_lengths_come_from_a_file_of_chats(world):
    chats = [
        {"messages": [{"role": "user", "content": "x" * size}, {"role": "assistant", "content": "y" * 400}]}
        for size in (400, 400, 15_200)
    ]
    (world.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    found = world("size", LLAMA, "--rate=1", "--prompts=chats.jsonl").json
    assert (found["goal"]["input_tokens"], found["goal"]["output_tokens"]) == (1333, 100)
    assert found["recipe"]["serve"][0]["args"]["max-model-len"] == 8192


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--measure"], "--budget"),
        (["--measure", "--budget=0.5", "--force"], "does not pay for one trial"),
        (["--measure", "--budget=50"], "no terminal"),
        (["--target=p95_ttft=500"], "unit"),
        (["--target=p200_ttft=1s"], "not a target"),
        (["--type=v6e-3"], "no v6e-3"),
        (["--input-tokens=200000"], "context"),
    ],
)
def test_bad_input_buys_nothing(world, flags, cause):
    error = world("size", LLAMA, "--rate=20", *flags, code=2).json["error"]
    assert (cause in error["message"], error["billing"], world.google.creates) == (True, False, [])


class Measuring:
    """Each v6e-1 bears 7.5 requests a second, and a run takes two minutes."""

    def __init__(self, world, hub, patch):
        hub.publish(LLAMA)
        self.world = world
        self.runs = []
        self.before_a_run = lambda: None
        world.recipe.write_text(
            f"tpu: {{type: v6e-1}}\nserve: {{model: {LLAMA}}}\n"
            "install: {method: none, check_devices: false}"
        )
        patch.setattr(Benchmark, "run", lambda benchmark, skip_checks: self._run(benchmark))

    def __call__(self, *flags, **how):
        search = [
            "--rate=20",
            "--type=v6e-1",
            "--measure",
            "--budget=10",
            "--starts=3",
            "--force",
            "-o",
            "out",
        ]
        return self.world("size", self.world.recipe, *LOAD, *search, *flags, **how)

    def _run(self, benchmark):
        self.before_a_run()
        self.world.wait(120)
        (rate,) = benchmark._settings.rates
        is_gone = not any(one.state == "ACTIVE" for one in self.world.google.resources)
        figures = {"failed": int(is_gone), "request_throughput": min(float(rate), 10), "mean_e2el_ms": 4000}
        missed = ["p95_ttft_ms is too high"] if float(rate) > 7.5 or is_gone else []
        benchmark._result.runs.append(
            Run(input_tokens=1024, output_tokens=256, rate=rate, figures=figures, missed_targets=missed)
        )
        self.runs.append(rate)


@pytest.fixture
def measuring(world, hub, monkeypatch):
    return Measuring(world, hub, monkeypatch)


def test_a_search_leases_within_its_budget_and_leaves_a_locked_recipe_and_no_tpu(world, measuring):
    limits = []
    measuring.before_a_run = lambda: limits.append(settings_in(world.google.resources[-1].metadata))
    found = measuring().json
    assert all(2.70 * one["lifetime"] / 3600 < 10 and one["idle"] for one in limits)
    assert (found["confirmed"], found["candidates"][0]["basis"], world.google.resources) == (
        True,
        "measured",
        [],
    )
    assert 7.5 / 1.05 <= found["candidates"][0]["measured_rate"] <= 7.5
    assert 2.70 * len(measuring.runs) * 120 / 3600 <= found["spent"] <= 10
    recipe = world("validate", found["path"]).json["recipe"]
    assert (recipe["name"], recipe["service"]["replicas"]["min"], recipe["limits"]["lifetime"]) == (
        "demo",
        3,
        None,
    )
    assert len(recipe["serve"][0]["revision"]) == 40

    runs = len(measuring.runs)
    assert (measuring().json["spent"], len(measuring.runs)) == (found["spent"], runs)
    assert "another model, software, load or target" in measuring("--rate=21", code=2).err


def test_a_preemption_is_not_held_against_the_candidate(world, measuring):
    measuring.before_a_run = lambda: len(measuring.runs) == 2 and world.google.preempt()
    found = measuring().json
    assert (len(measuring.runs), world.google.resources) == (
        sum(one["runs"] for one in found["trials"]) + 1,
        [],
    )
    assert found["trials"][0]["rate"] > 7


@pytest.mark.parametrize("hours_later", [0, 24])
def test_a_killed_search_goes_on_and_counts_what_its_tpu_cost_meanwhile(world, measuring, hours_later):
    def kill_at_the_third_run():
        world.effects_left = 0 if len(measuring.runs) == 2 else world.effects_left

    measuring.before_a_run = kill_at_the_third_run
    measuring(code=None)
    measuring.before_a_run = lambda: None
    (tpu,) = world.google.resources
    world.wait(hours_later * 3600)
    if hours_later:
        world.google.cloud.delete(tpu, force=True)  # as its watchdog has
        world.wait(60)
    found = measuring().json
    assert (measuring.runs.count("inf"), world.google.resources) == (
        sum(not one["confirms"] for one in found["trials"]),
        [],
    )
    assert (5.4 < found["spent"] <= 10) if hours_later else len(world.google.creates) == 1


def test_a_server_that_does_not_start_is_a_result_and_no_capacity_is_said(world, measuring):
    world.vms.fail("server", log="RESOURCE_EXHAUSTED: no room")
    found = measuring().json
    assert (found["recipe"], world.google.resources) == (None, [])
    assert found["trials"] and all(one["error"] for one in found["trials"])

    world.google.fault("quota")
    found = measuring("-o", "other").json
    assert (found["spent"], found["ruled_out"][-1]["candidate"], world.google.resources) == (0, "v6e-1", [])


def test_a_server_that_needed_longer_is_tried_again_within_the_same_budget(world, measuring):
    world.vms.fail("server", log="RESOURCE_EXHAUSTED: no room")
    before = measuring().json
    assert measuring("--set=ssh.user=other").json["spent"] == before["spent"]
    creates = len(world.google.creates)
    measuring("--set=limits.ready=3h")
    assert len(world.google.creates) > creates


def test_googles_refusal_of_a_create_is_not_held_against_a_candidate(world, measuring, monkeypatch):
    def refuse(*_):
        raise RecipeError("FLEX_START provisioning model is not supported.")

    with monkeypatch.context() as patch:
        patch.setattr(GoogleCloud, "create", refuse)
        found = measuring().json
    assert (found["trials"], "FLEX_START" in found["ruled_out"][-1]["reason"]) == ([], True)
    assert measuring().json["confirmed"]


def test_the_context_has_room_for_the_longest_answer(world):
    chats = [
        {"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y" * size}]}
        for size in (*[40] * 50, 24_000)
    ]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    found = world("size", LLAMA, "--rate=1", "--prompts=chats.jsonl").json
    assert found["recipe"]["serve"][0]["args"]["max-model-len"] == 8192


@pytest.mark.parametrize(
    "given", ["serve.args=--max-num-seqs 8", "serve.args={max_num_seqs: 8}", "serve.args.max-num-seq=8"]
)
def test_a_flag_stays_however_it_was_set(world, given):
    found = world("size", LLAMA, "--rate=2", f"--set={given}").json
    assert {one["args"]["max-num-seqs"] for one in found["candidates"]} == {8}


@pytest.mark.parametrize("given", ["serve.args.max-nun-seqs=8", "service.replicas.max=2"])
def test_a_setting_that_it_cannot_keep_is_refused(world, given):
    world("size", LLAMA, "--rate=2", f"--set={given}", code=2)
    assert not list(world.folder.glob("*sized*"))


def test_a_files_name_is_not_read_as_a_list(world):
    Path("[v2].txt").write_text("Why is the sky blue?\n")
    assert world("size", LLAMA, "--rate=2", "--prompts=[v2].txt").json["goal"]["input_tokens"] == 5
