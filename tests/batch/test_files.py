"""What `batch` reads and writes, on a stand-in server."""

import gzip
import json
from pathlib import Path

import pytest
from aiohttp import web
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.support.batches import entries, ids, prompts, write_rows
from tpuctl.batching import rows

IN, OUT, ERRORS = Path("in.jsonl"), Path("out.jsonl"), Path("out.errors.jsonl")
CHAT = {"messages": [{"role": "user", "content": "Grüß \u2028 😀"}], "seed": 2**70, "x": {"y": [None, 0.1]}}


def refuse(server, prompt, status=400):
    def intercept(request, body):
        if body.get("prompt") == prompt:
            message = f"too long for {request.headers.get('Authorization')}"
            return web.json_response({"error": {"message": message}}, status=status)
        return None

    server.intercept = intercept


def test_bodies_pass_unchanged_and_the_answers_are_openais(batch, server):
    request = {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "m", **CHAT},
    }
    write_rows(IN, [request, CHAT, {"prompt": "p", "custom_id": 7}, {"input": ["x"]}])

    done = batch("--ordered", "--price", "36")

    assert sorted(server.posts, key=str) == sorted(
        [
            ("/v1/chat/completions", {"model": "m", **CHAT}),
            ("/v1/chat/completions", {**CHAT, "model": "m"}),
            ("/v1/completions", {"prompt": "p", "model": "m"}),
            ("/v1/embeddings", {"input": ["x"], "model": "m"}),
        ],
        key=str,
    )
    written = entries(OUT)
    assert [entry["custom_id"] for entry in written] == ["a", "2", "7", "4"]
    for entry, kind in zip(
        written, [ChatCompletion, ChatCompletion, Completion, CreateEmbeddingResponse], strict=True
    ):
        assert entry["id"].startswith("batch_req_") and entry["error"] is None
        assert entry["response"]["status_code"] == 200 and entry["response"]["request_id"]
        kind.model_validate(entry["response"]["body"])
    counts = [done.json[key] for key in ("total", "succeeded", "failed", "input_tokens", "output_tokens")]
    assert counts == [4, 4, 0, 12, 6]
    cost = done.json["cost"]
    assert cost["total"] > 0 and cost["per_million_tokens"] == pytest.approx(cost["total"] / 18e-6, rel=0.01)
    assert not ERRORS.exists()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: (text + "\n \n\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
    ],
)
def test_the_same_rows_saved_another_way_are_the_same_input(batch, server, saved):
    text = write_rows(IN, prompts(3)).read_text()
    batch()
    OUT.write_text(OUT.read_text().splitlines(keepends=True)[0])
    IN.write_bytes(saved(text))

    batch()

    assert (ids(OUT), len(server.posts)) == ([1, 2, 3], 5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "it is not JSON"),
        ("[", "whole on a line of its own"),
        ('"text"', "one JSON object"),
        ('{"text": "a"}', "none of `messages`"),
        ('{"prompt": "a", "input": "b"}', "both `prompt` and `input`"),
        ('{"prompt": "a", "stream": true}', "`stream` must be off"),
        ('{"prompt": "a", "temperature": NaN}', "NaN"),
        ('{"prompt": "a", "model": 1}', "`model` must be"),
        ('{"prompt": "a", "custom_id": ["a"]}', "`custom_id` must be"),
        ('{"prompt": "a", "custom_id": "1"}', "that of line 1 too"),
        ('{"url": "/admin", "body": {"prompt": "a"}}', "`url` must be one of"),
        ('{"url": "/v1/chat/completions", "body": {"prompt": "a"}}', "needs `messages`"),
        ('{"method": "GET", "body": {"prompt": "a"}}', "must be POST"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(batch, server, line, cause):
    IN.write_text(f'{{"prompt": "fine"}}\n\n{line}\n')

    error = batch(code=2).error

    assert error["message"].startswith("in.jsonl:3: ") and cause in error["message"]
    assert (server.posts, [path.name for path in Path().iterdir()]) == ([], ["in.jsonl"])


def test_a_line_has_a_limit_and_many_problems_are_counted(batch, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE", 2_000_000)
    write_rows(IN, [{"prompt": "a"}, {"prompt": "a" * 2_000_000}])
    assert "in.jsonl:2: the line has over 2,000,000 characters" in batch(code=2).err

    IN.write_text("no\n" * 25)
    assert "15 more lines are wrong" in batch(code=2).err
    IN.write_text("\n")
    assert "has no requests" in batch(code=2).err
    IN.write_bytes(gzip.compress(b'{"prompt": "a"}\n')[:-6])
    assert "cut short" in batch(code=2).err


def test_a_refused_row_goes_to_the_error_file_until_it_is_retried(batch, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-secret-key-1")
    write_rows(IN, prompts(3))
    refuse(server, "row 2")

    done = batch(code=1)

    assert (done.json["succeeded"], done.json["failed"]) == (2, 1)
    assert "The first is '2': 400 too long for Bearer ***" in done.error["message"]
    assert [(entry["response"]["status_code"], entry["error"]) for entry in entries(ERRORS)] == [(400, None)]
    assert "a-secret-key-1" not in ERRORS.read_text()

    refuse(server, None)
    assert (batch(code=1).json["failed"], len(server.posts)) == (1, 3)
    assert batch("--retry-failed").json["input_tokens"] == 9
    assert (ids(OUT), ids(ERRORS), len(server.posts)) == ([1, 2, 3], [], 4)


def test_a_changed_input_or_model_is_refused_and_the_output_stays(batch, server):
    write_rows(IN, prompts(3))
    server.models = {"m": {"root": "/a/first"}}
    batch()
    before = OUT.read_bytes()

    assert "is from m, and this is other" in batch("--model", "other", code=2).err
    server.models = {"m": {"root": "/a/second"}}
    assert "is from first, and this is second" in batch(code=2).err
    server.models = {"m": {"owned_by": "tpuctl-sandbox"}}
    assert "the sandbox's stand-in" in batch(code=2).err
    server.models = {"m": {"root": "/b/first"}}
    batch()
    write_rows(IN, prompts(3, max_tokens=1))
    assert "in.jsonl has changed" in batch(code=2).err
    assert (OUT.read_bytes(), len(server.posts)) == (before, 3)

    OUT.unlink()
    assert batch().json["succeeded"] == 3


def test_an_input_that_changes_under_a_running_batch_stops_it(batch, server):
    padding = "x" * 300_000  # so that the end is not read ahead
    write_rows(IN, prompts(20, user=padding))
    changed = IN.read_bytes().replace(b"row 20", b"row 21")

    def change(request, body):
        with IN.open("r+b") as file:
            file.write(changed)

    server.intercept = change

    assert "in.jsonl:20: the file has changed" in batch("--concurrency", "1", code=2).err
    assert "row 21" not in OUT.read_text()


def test_an_output_that_is_emptied_under_a_running_batch_is_no_success(batch, server):
    write_rows(IN, prompts(5))
    server.intercept = lambda _, body: OUT.write_text("") or None if body["prompt"] == "row 5" else None

    assert "has moved or changed" in batch("--concurrency", "1", code=1).err
    server.intercept = lambda *_: None
    batch()
    assert ids(OUT) == [1, 2, 3, 4, 5]


def test_a_mistyped_model_can_be_corrected(batch, server):
    write_rows(IN, prompts(2))
    server.intercept = lambda _, body: web.json_response({}, status=404) if body["model"] != "m" else None

    assert "2 rows are for typo" in batch("--model", "typo", code=1).err
    assert batch("--retry-failed").json["succeeded"] == 2


def test_no_file_of_the_users_is_written_over(batch):
    write_rows(IN, prompts(1))
    for mine in (OUT, ERRORS):
        mine.write_text("mine")
        assert "It is left as it is" in batch(code=2).err
        assert mine.read_text() == "mine"
        mine.unlink()

    assert "is the input" in batch(output="./in.jsonl", code=2).err
    assert "is the input" in batch("--errors", "in.jsonl", code=2).err
    assert "the same file" in batch("--errors", "out.jsonl", code=2).err
    assert "not an ordinary file" in batch(output="/dev/null", code=2).err

    batch()
    for added in ("my note", OUT.read_text()):
        OUT.write_text(OUT.read_text().splitlines(keepends=True)[0] + added)
        assert "out.jsonl:2: this is not the one result" in batch(code=2).err


def test_rows_that_name_no_model_need_one_to_be_clear(batch, server):
    write_rows(IN, [{"prompt": "a"}, {"prompt": "b", "model": "gpt-4o"}])
    server.models = {"m": {}, "n": {}}

    assert "--model" in batch(code=2).error["hint"]
    batch("--model", "n")
    assert [body["model"] for _, body in server.posts] == ["n", "n"]


def test_a_wrong_key_stops_the_batch_and_fails_no_row(batch, server):
    write_rows(IN, prompts(5))
    refuse(server, "row 3", status=401)

    stopped = batch("--concurrency", "1", code=3)

    assert "2 of 5 rows are written" in stopped.error["message"]
    assert (stopped.json["succeeded"], ids(OUT), ids(ERRORS)) == (2, [1, 2], [])


def test_a_proxys_page_a_dropped_connection_and_an_aborted_answer_are_not_answers(batch, server):
    write_rows(IN, prompts(4))
    tricks = {
        "row 1": lambda request: web.Response(text="<html>Sign in</html>"),
        "row 2": lambda request: request.transport.abort() or web.Response(),
        "row 4": lambda request: web.json_response({"choices": [{"text": "cut", "finish_reason": "abort"}]}),
        "row 3": lambda request: web.Response(status=429, headers={"Retry-After": "0"}),
    }
    server.intercept = lambda request, body: tricks.pop(body["prompt"], lambda _: None)(request)

    batch()

    texts = [json.loads(entry["response"]["body"]["choices"][0]["text"]) for entry in entries(OUT)]
    assert (sorted(texts), len(server.posts)) == (["row 1", "row 2", "row 3", "row 4"], 8)
