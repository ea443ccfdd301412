import json
import math
import statistics

import pytest

from benchmarks.estimates import fit, read_rows
from tpuctl.preflight.model_facts import read_facts
from tpuctl.sizing.constants import IDEAL, fitted
from tpuctl.sizing.scheduling import Server
from tpuctl.sizing.shapes import listed_facts
from tpuctl.sizing.steps import Engine, Load

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.fixture
def estimate(world):
    world.recipe.write_text(f"{{tpu: {{type: v6e-1}}, serve: {{model: {LLAMA}}}}}")
    return lambda *args, **how: world("estimate", world.recipe, *args, **how).json


def save_benchmark(path, throughput, tpot_ms, **changes):
    figures = {
        "completed": 640,
        "failed": 0,
        "total_input_tokens": 640 * 1024,
        "total_output_tokens": 640 * 128,
        "request_throughput": throughput / 128,
        "mean_e2el_ms": 64 * 128 / throughput * 1000,
        "mean_tpot_ms": tpot_ms,
    }
    result = {
        "format": 1,
        "label": "mine",
        "created_at": "2026-12-01T00:00:00Z",
        "sandbox": False,
        "source": "vm",
        "settings": {},
        "provenance": {"model": LLAMA, "accelerator": "v6e-1"},
        "variants": [{"command": ["vllm", "serve", "/weights", "--port", "8000", "--max-model-len", "8192"]}],
        "runs": [
            {"input_tokens": 1024, "output_tokens": 128, "rate": "inf", "concurrency": 64, "figures": figures}
        ],
    }
    path.write_text(json.dumps({**result, **changes}))


@pytest.mark.slow
def test_the_shipped_constants_are_those_that_the_published_results_give():
    current = [row for row in read_rows() if row.kind == "current"]
    assert fit(current) == pytest.approx(fitted().constants, rel=0.02)
    assert statistics.median(abs(math.exp(row.errors(fitted().constants)[0]) - 1) for row in current) < 0.35


def test_no_published_result_beats_the_speed_that_rules_a_tpu_out():
    assert min(row.errors(IDEAL)[0] for row in read_rows()) > 0


def test_it_gives_ranges_and_asks_neither_google_nor_the_hub(world, estimate, hub):
    hub.close()
    found = estimate("--concurrency=64")
    for key in ("output_throughput", "tpot_ms", "dollars_per_million_output_tokens"):
        low, typical, high = found[key].values()
        assert low < typical < high <= 4 * low
    dollars = 2.70 / 3600 / found["output_throughput"]["typical"] * 1e6
    assert found["dollars_per_million_output_tokens"]["typical"] == pytest.approx(dollars, rel=0.01)
    assert (found["basis"], found["unlike"], world.google.seen) == ("estimate", [], [])
    assert "ttft" not in json.dumps(found)


@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        (["--concurrency=1"], "memory bandwidth"),
        (["--input-tokens=2000", "--output-tokens=8"], "compute"),
        (["--input-tokens=4000", "--output-tokens=2000"], "KV cache"),
    ],
)
def test_what_bounds_it(estimate, flags, bound):
    assert estimate(*flags)["bound"] == bound


def test_a_rate_is_served_or_said_to_be_too_high(estimate):
    light, heavy = estimate("--rate=2"), estimate("--rate=500")
    assert (light["keeps_up"], light["output_throughput"]["typical"]) == ("yes", 256)
    assert (heavy["keeps_up"], heavy["output_throughput"]) == ("no", estimate()["output_throughput"])
    assert light["tpot_ms"]["typical"] < heavy["tpot_ms"]["typical"]


@pytest.mark.parametrize("load", [Load(1, 1), Load(30_000, 1), Load(1, 8000), Load(1024, 256)], ids=str)
@pytest.mark.parametrize("model", [LLAMA, "Qwen/Qwen3-30B-A3B", "google/gemma-4-31B-it"])
def test_more_clients_never_make_a_token_quicker_and_more_ranks_multiply_the_rate(model, load):
    def server(copies):
        args = {"tensor-parallel-size": 4, "data-parallel-size": copies}
        return Server(Engine(listed_facts(model), "v6e", args), load, fitted().constants)

    one, two = server(1), server(2)
    speeds = [one.with_clients(clients) for clients in (0.1, 1, 16, 10_000)]
    assert all(0 < speed.rate < math.inf for speed in speeds)
    assert [speed.tpot for speed in speeds] == sorted(speed.tpot for speed in speeds)
    assert two.with_clients(20_000).rate == pytest.approx(2 * speeds[-1].rate)


def test_the_users_own_benchmarks_refine_it_and_the_sandboxs_do_not(world, estimate):
    before = estimate("--concurrency=64")
    slow = before["output_throughput"]["typical"] / 2, before["tpot_ms"]["typical"] * 2
    save_benchmark(world.folder / "bench-sandbox.json", *slow, sandbox=True)
    save_benchmark(
        world.folder / "bench-other.json", *slow, provenance={"model": "a/b", "accelerator": "v6e-1"}
    )
    (world.folder / "bench-torn.json").write_text("{")
    assert estimate("--concurrency=64") == before

    save_benchmark(world.folder / "bench-mine.json", *slow)
    after = estimate("--concurrency=64")
    assert after["output_throughput"]["typical"] == pytest.approx(slow[0], rel=0.1)
    assert (after["own_runs"], after["basis"]) == (1, "estimate")
    assert after["tpot_ms"]["high"] / after["tpot_ms"]["low"] < 2.1
    assert estimate("--results", world.folder / "bench-sandbox.json")["own_runs"] == 0
    assert "not a saved benchmark" in estimate("--results=bench-torn.json", code=2)["error"]["message"]


def test_it_says_what_is_unlike_the_published_results(estimate):
    found = estimate("--set=tpu.type=v5p-8")
    assert found["unlike"] == ["it runs on a v5p"]
    assert found["output_throughput"]["high"] > 4 * found["output_throughput"]["low"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set=tpu.type=v5e-1"], "does not fit"),
        (["--input-tokens=100000"], "context"),
        (["--set=serve="], "serves no model"),
        (["--set=tpu.type=v3-8"], "no figures"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_cause(estimate, flags, cause):
    assert cause in estimate(*flags, code=2)["error"]["message"]


def test_a_nested_config_gives_the_body():
    text = {
        "num_hidden_layers": 6,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "vocab_size": 100,
        "sliding_window": 8,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    }
    body = read_facts({"text_config": text, "tie_word_embeddings": False}, 10**6, None).body
    assert (body.sliding_layers, body.sparse_layers, body.experts_per_token, body.looked_up) == (
        5,
        6,
        2,
        6400,
    )


def test_types_have_hbm_zones_and_dated_prices(world):
    (one,) = world("types", "v5e-4").json["types"]
    assert (one["type"], one["chips"], one["hbm_gib"]) == ("v5litepod-4", 4, 64)
    assert {"zone": "us-west4-a", "capacity": "spot", "per_hour": 2.32, "as_of": "2026-08"} in one["prices"]
    assert all(each["zones"] and each["prices"] for each in world("types").json["types"])
    world("types", "v6e-3", code=2)
