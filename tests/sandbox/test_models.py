"""Several models behind one URL, with the `openai` client."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.tools import eventually

TWO = {"tpu": {"type": "v5e-4"}, "serve": [{"model": "gpt2", "name": name} for name in "ab"]}


def stream(client, model):
    chunks = list(
        client.completions.create(model=model, prompt="Hello", max_tokens=8, temperature=0, stream=True)
    )
    assert chunks[-1].choices[0].finish_reason
    return {chunk.model for chunk in chunks}


def test_two_go_on_answering_while_a_third_comes_and_goes(cli):
    url = cli("up", cli.recipe(TWO), "--sandbox").out.strip()
    client, done = openai.OpenAI(base_url=url, api_key="none", max_retries=0), threading.Event()

    def talk(model):
        answers = []
        while not done.wait(0.2):
            answers += stream(client, model)
        return set(answers)

    with ThreadPoolExecutor() as pool:
        talking = [pool.submit(talk, model) for model in "ab"]
        try:
            cli("models", "load", "gpt2", "--as", "c")
            assert stream(client, "c") == {"c"}
            assert [model.id for model in client.models.list()] == ["a", "b", "c"]
            assert "does not fit" in cli("models", "load", "Qwen/Qwen3-32B", code=2).err
            cli("models", "unload", "c")
        finally:
            done.set()
        assert [one.result() for one in talking] == [{"a"}, {"b"}]
    with pytest.raises(openai.NotFoundError):
        stream(client, "c")

    exposed = cli("expose", "--allow", "203.0.113.0/24", "--json").json
    http = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=exposed["certificate"]))
    outside = openai.OpenAI(base_url=exposed["exposed_url"], api_key=exposed["api_key"], http_client=http)
    assert stream(outside, "b") == {"b"}
    with pytest.raises(openai.AuthenticationError):
        outside.with_options(api_key="wrong").models.list()
    cli("down", "--force")
    eventually(lambda: not cli.processes())
