"""Embeddings, what the sandbox cannot do, and a restart under load."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.support.tools import eventually
from tpuctl.sandbox.overlay import EMBEDDER

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def test_an_embedding_model_gives_the_vectors_that_transformers_gives(cli):
    up = cli("up", cli.recipe({"tpu": {"type": "v5e-1"}, "serve": {"model": EMBEDDER}}), "--sandbox")
    client = openai.OpenAI(base_url=up.out.strip(), api_key="none", max_retries=0)
    texts = ["a", "A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    one, cat, kitten, rates = (
        each.embedding for each in client.embeddings.create(model=EMBEDDER, input=texts).data
    )

    assert one[:4] == pytest.approx([-0.0364, 0.0347, -0.0460, 0.0343], abs=0.001)
    assert sum(map(float.__mul__, cat, kitten)) > 0.4 > sum(map(float.__mul__, cat, rates))
    assert "/v1/embeddings" in up.err
    assert "tpuctl chat" not in up.err
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        client.embeddings.create(model=EMBEDDER, input="word " * 600)


def test_it_refuses_what_it_cannot_do_and_a_restart_lets_a_request_finish(cli):
    url = cli(
        "up", cli.recipe({"tpu": {"type": "v5e-1"}, "serve": {"model": "gpt2"}}), "--sandbox"
    ).out.strip()
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    for asked in (
        {"tools": [TOOL], "tool_choice": "required"},
        {"tools": [TOOL]},
        {"extra_body": {"logprobs": 0}},
        {"logit_bias": {"5": 100}},
        {"n": 2},
        {"response_format": {"type": "json_object"}},
        {"extra_body": {"structured_outputs": {"choice": ["a"]}}},
        {"messages": [{"role": "user", "content": [IMAGE]}]},
    ):
        with pytest.raises(openai.BadRequestError, match="The sandbox cannot"):
            client.chat.completions.create(**{"model": "gpt2", "messages": HELLO, **asked})
    client.chat.completions.create(
        model="gpt2", messages=HELLO, tools=[TOOL], tool_choice="none", max_tokens=1
    )

    def is_closed():
        try:
            return not requests.get(f"{url}/models")
        except requests.ConnectionError:
            return True

    pause = cli.folder / "pause"
    pause.touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.completions.create, model="gpt2", prompt=f"pause {pause}", max_tokens=2)
        eventually(
            lambda: requests.get(url.removesuffix("v1") + "metrics").text.splitlines()[0].endswith("1.0")
        )
        restart = pool.submit(cli, "restart")
        eventually(is_closed)
        pause.unlink()
        assert answer.result().choices[0].text == " la la"
        restart.result()
    assert not is_closed()
