"""`smoke` checks what the recipe turns on, and nothing that it does not."""

import base64
import json
from xml.etree import ElementTree

import pytest

from tests.support.fake_vms import serve
from tests.support.weights import model_files

CALL = {"function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"
REASONING = "--reasoning-parser qwen3"


@pytest.fixture
def smoke(world, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)

    def run(args, message, **config):
        def answer(spec, path, body):
            if body and "messages" in body and "capital" not in json.dumps(body):
                asked.append(body)
                return 200, json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})
            return serve(spec, path, body)

        asked = []
        world.vms.serve = answer
        hub.publish("acme/m", model_files(**config))
        world.recipe.write_text(f"tpu: {{type: v6e-1}}\nserve: {{model: acme/m, args: '{args}'}}")
        world("smoke", world.recipe, "-o", world.folder / "out", code=None)
        cases = ElementTree.parse(world.folder / "out" / "junit.xml").iter("testcase")
        outcomes = {case.get("name"): next((part.tag for part in case), "pass") for case in cases}
        return dict(list(outcomes.items())[6:-1]), asked

    return run


@pytest.mark.parametrize(
    ("args", "message", "cases"),
    [
        ("", {}, {}),
        (TOOLS, {"tool_calls": [CALL]}, {"Tool call": "pass"}),
        (TOOLS, {"content": '<tool_call>{"name": "get_weather"}'}, {"Tool call": "failure"}),
        (
            TOOLS,
            {"tool_calls": [{"function": {"name": "get_weather", "arguments": "{"}}]},
            {"Tool call": "failure"},
        ),
        (TOOLS, {"content": "It is sunny."}, {"Tool call": "skipped"}),
        (REASONING, {"reasoning": "Hm.", "content": "9.8"}, {"Reasoning": "pass"}),
        (REASONING, {"content": "Hm.</think>9.8"}, {"Reasoning": "failure"}),
        (REASONING, {"reasoning": "9.8", "content": None}, {"Reasoning": "failure"}),
    ],
)
def test_parsers(smoke, args, message, cases):
    assert smoke(args, message)[0] == cases


def test_a_model_that_sees_gets_an_image_unless_that_is_turned_off(smoke):
    cases, asked = smoke("", {"content": "Red."}, vision_config={"depth": 1})
    url = asked[-1]["messages"][0]["content"][0]["image_url"]["url"]

    assert cases == {"Image": "pass"}
    assert base64.b64decode(url.partition(",")[2]).startswith(b"\x89PNG")
    assert smoke("--language-model-only", {}, vision_config={"depth": 1})[0] == {}
