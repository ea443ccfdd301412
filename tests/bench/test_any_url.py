"""`bench --url` and `bench compare`."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from tests.support.in_process import World
from tests.support.openai_server import OpenAiServer

SMALL = ["--requests=4", "--set=bench.input_tokens=20", "--output-tokens=3"]


@pytest.fixture
def server():
    with contextlib.closing(OpenAiServer()) as server:
        yield server


@pytest.fixture
def world(google, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return World(google, tmp_path, monkeypatch)


@pytest.fixture
def bench(world, server):
    return lambda *args, **how: world("bench", "--url", server.url, *SMALL, *args, **how).json


def test_a_sweep_with_targets_and_a_price(bench, server):
    server.first_token_after = 0.05
    result = bench("--rates=200,inf", "--input-tokens=20,40", "--target=ttft=1ms", "--price=3")

    assert [(run["input_tokens"], run["rate"]) for run in result["runs"]] == [
        (20, 200),
        (20, "inf"),
        (40, 200),
        (40, "inf"),
    ]
    assert [len(body["prompt"].split()) for body in server.streamed()] == [20] * 8 + [40] * 8, (
        "warm-ups do not count"
    )
    figures = result["runs"][0]["figures"]
    assert (figures["completed"], figures["accepted"], figures["total_output_tokens"]) == (4, 0, 12)
    assert figures["median_ttft_ms"] >= 50, "neither the headers nor a comment is a token"
    assert result["runs"][0]["cost_alone"]["dollars"] == pytest.approx(figures["duration"] * 3 / 3600)
    assert "start-up and idle time" in result["costs"]["left_out"]
    assert json.loads(Path(result.pop("files")["json"]).read_text()) == result


@pytest.mark.parametrize("owner", ["vllm", "someone"])
@pytest.mark.parametrize("own", [False, True])
def test_no_request_can_hit_the_prefix_cache_of_another_run(bench, server, owner, own):
    server.owner = owner
    Path("p.txt").write_text("first prompt\nsecond prompt\n")
    for _ in range(2):
        bench(*(["--prompts=p.txt"] if own else []))

    assert len({(body.get("cache_salt"), body["prompt"]) for body in server.streamed()}) == 8
    assert all(
        ("cache_salt" in body, "ignore_eos" in body) == (owner == "vllm", not own)
        for body in server.streamed()
    )
    assert not own or all(body["prompt"].endswith(" prompt") for body in server.streamed())


def test_failures_are_counted_and_shown_and_the_key_is_not(bench, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-SECRET-key")
    server.refuse = lambda _, body: body.get("stream") and len(server.streamed()) % 2 and 503
    result = bench("--concurrency=1")
    page = Path(result["files"]["html"]).read_text()

    assert (result["runs"][0]["figures"]["failed"], list(result["runs"][0]["errors"].values())) == (2, [2])
    assert "2 failed with HTTP 503" in page
    assert server.posts[0][2]["Authorization"] == "Bearer a-SECRET-key"
    assert "SECRET" not in page + json.dumps(result)
    assert not re.search(r"<b>|<script|src=|href=|url\(", page), "it is self-contained, and text stays text"
    assert bench("--concurrency=1", "--set=bench.at_most.failed=0", code=1)["error"]["kind"] == "check"


@pytest.mark.parametrize(
    ("ending", "says"), [([], "cut short"), (['{"error": "engine died"}'], "engine died")]
)
def test_a_broken_stream_is_a_failure(bench, server, ending, says):
    server.usage, server.ending = False, ending

    assert says in next(iter(bench(code=5)["runs"][0]["errors"]))


def test_token_counts_are_not_the_end_of_a_stream(bench, server):
    server.ending = []

    assert list(bench(code=5)["runs"][0]["errors"]) == ["The stream was cut short."]


def test_token_counts_that_are_not_finite_are_no_counts(bench, server):
    server.usage = False
    server.ending = ['{"usage": {"prompt_tokens": NaN, "completion_tokens": Infinity}}', "[DONE]"]
    result = bench()

    assert result["runs"][0]["errors"] == {}
    assert any("no token counts" in note for note in result["notes"])


def test_a_plainer_server(bench, server):
    server.usage = False
    server.refuse = lambda path, body: 404 if "chat" not in path else "ignore_eos" in body and 422
    result = bench()

    assert result["runs"][0]["figures"]["total_output_tokens"] == 12
    assert all(words in " ".join(result["notes"]) for words in ("only chat", "ignore_eos", "no token counts"))


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--input-tokens=5000"], "context is 2000"),
        (["--rates=0"], "not a rate"),
        (["--target=ttft=500"], "with its unit"),
        (["--sweep=seed=1,2"], "needs a deployment"),
        (["--set=bench.at_least.output_thruput=1"], "did you mean output_throughput"),
        (["--sweep=seed"], "has no value"),
        (["--prompts=demo.yaml", "--input-tokens=9"], "their own lengths"),
        (["--prompts=missing.txt"], "Cannot read"),
        (["--output=demo.yaml/x"], "Cannot make"),
        (["--url=http://me:pw@127.0.0.1"], "no password"),
    ],
)
def test_what_cannot_work_is_refused_before_any_load(bench, server, args, says):
    assert says in bench(*args, code=2)["error"]["message"]
    assert server.streamed() == []


def test_the_length_of_random_prompts_is_no_difference_between_runs_of_your_own(bench, world):
    Path("own.jsonl").write_text('{"prompt": "The sea is"}\n')
    bench("-o", "a.json", "--prompts=own.jsonl")
    bench("-o", "b.json", "--prompts=own.jsonl", "--set=bench.input_tokens=9")

    assert world("bench", "compare", "a.json", "b.json").json["warnings"] == []


def test_compare(bench, world, server):
    bench("-o", "a.json", "--label=tpu")
    bench("-o", "b.json", "--label=same")
    server.word = " lo"
    bench("-o", "c.json", "--label=gpu", "--requests=5")
    compared = world("bench", "compare", "a.json", "b.json", "c.json", "-o", "all.html").json

    assert [(a["label"], a["identical"], a["common_prefix"]) for a in compared["agreement"]] == [
        ("same", 8, 1),
        ("gpu", 0, pytest.approx(2 / 96)),
    ]
    assert "differ in requests" in compared["warnings"][0]
    assert Path("all.html").read_text().count("<circle") == 3 * 4
    assert "not a saved benchmark" in world("bench", "compare", "demo.yaml", code=2).err
    Path("b.json").write_text('{"format": 2}')
    assert "newer tpuctl" in world("bench", "compare", "b.json", code=2).err


@pytest.mark.parametrize("typed", ["p99.9_ttft=1ms", "ttft_p99.9=1ms", "TTFT:p99.9<1ms", "p99.9_ttft_ms=1"])
def test_any_percentile_is_a_target_for_the_run_and_only_a_threshold_fails_it(bench, server, typed):
    server.first_token_after = 0.01
    (run,) = bench("--target", typed)["runs"]
    assert run["figures"]["p95_ttft_ms"] <= run["figures"]["p99.9_ttft_ms"]
    assert (run["figures"]["accepted"], run["missed_targets"][0].split()[0]) == (4, "p99.9_ttft_ms")
    assert "p62.5_e2el_ms is" in bench("--set=bench.at_most.p62.5_e2el_ms=1", code=1)["error"]["message"]


def test_max_rate_is_the_highest_that_met_the_targets_or_exit_1(bench, server):
    server.first_token_after = 0.02
    result = bench("--max-rate", "--target=p95_ttft=60s")
    met = [run["rate"] for run in result["runs"][1:] if not run["missed_targets"]]
    assert result["variants"][0]["max_rate"]["rate"] == max(met)
    assert "No rate meets" in bench("--max-rate", "--target=p95_ttft=1ms", code=1)["error"]["message"]
    bench("--max-rate", "--rates=1", code=2)


def test_chats_go_to_the_chat_route_without_the_answers_that_the_file_has(bench, server):
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    asked = [system, {"role": "user", "content": "Hello"}]
    lines = [{"messages": [*asked, {"role": "assistant", "content": "Hi"}]}, {"body": {"messages": asked}}]
    Path("mixed.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"prompt": "Once"}])))
    result = bench("--prompts=mixed.jsonl", "--requests=3")

    sent = sorted(
        (path, body.get("messages"))
        for path, body, _ in server.posts
        if body.get("stream") and "messages" not in body
    )
    chats = [
        (path, body["messages"])
        for path, body, _ in server.posts
        if body.get("stream") and "messages" in body
    ]
    assert (sent, len(chats), len(result["variants"][0]["greedy"])) == ([("/v1/completions", None)], 2, 2)
    for path, (first, *rest) in chats:  # behind a tag, since this server takes no cache salt
        assert (path, first["content"][1:], rest) == ("/v1/chat/completions", system["content"], asked[1:])
    for bad in ([], "Hello", [{"content": "no role"}], [{"role": "assistant", "content": "Hi"}]):
        Path("bad.jsonl").write_text(json.dumps({"messages": bad}))
        assert "bad.jsonl:1" in bench("--prompts=bad.jsonl", code=2)["error"]["message"]
