import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tpuctl.recipe import tree
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import normalise_args, render_args


def rendered(text):
    return render_args(normalise_args(tree.parse(text, "test")))


@pytest.mark.parametrize(
    "text",
    [
        "{max_model_len: 4096, --enforce-eager: true, -tp: 4}",
        "{max-model-len: '4096', enforce-eager: , tensor_parallel_size: 4}",
        "[--max-model-len, 4096, --enforce-eager, --tensor-parallel-size=4]",
        "[--max-model-len 4096, --enforce-eager, -tp 4]",
        "|\n  --max_model_len=4096 \\\n  --enforce-eager \\ \n  -tp 4 \\\n",
        "--max_model_len=4096 \\\n  --enforce-eager \\\n  -tp 4",
    ],
)
def test_every_form_gives_one_command_line(text):
    assert rendered(text) == ["--max-model-len", "4096", "--enforce-eager", "--tensor-parallel-size", "4"]


@pytest.mark.parametrize(
    ("text", "argv"),
    [
        ("{caching: false}", ["--no-caching"]),
        ("{caching: no}", ["--no-caching"]),
        ("--caching=False", ["--no-caching"]),
        ("{no-caching: false}", ["--caching"]),
        ("{limit: {image: 0, on: true, name: '1'}}", ["--limit", '{"image": 0, "on": true, "name": "1"}']),
        ("""--limit '{"a":1}'""", ["--limit", '{"a": 1}']),
        ("{config.use_x: false}", ["--config.use_x", "false"]),
        ("{modules: [a=b, c=d]}", ["--modules", "a=b", "c=d"]),
        ("--length -1", ["--length=-1"]),
        ("{note: '--host=0.0.0.0'}", ["--note=--host=0.0.0.0"]),
        ("{note: ''}", ["--note", ""]),
    ],
)
def test_values(text, argv):
    assert rendered(text) == argv


@pytest.mark.parametrize(
    "args",
    [
        "--host 0.0.0.0",
        "--hos=0.0.0.0",
        "--host ::",
        "--host",
        {"host": ""},
        {"host.x": "0.0.0.0"},
        "--uds /tmp/s",
        "--api_key k",
        "--hf-tok t",
        {"modules": ["a", "--host", "0.0.0.0"]},
        "vllm serve a/b",
        "--seed 1 --seed 2",
        "--note 'open",
        "-tp 0",
    ],
)
def test_refused(args):
    with pytest.raises(ValidationError):
        Server(model="a/b", args=args)


@given(
    st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), st.sampled_from(["x", "--"])
)
def test_any_text_is_one_value_to_a_parser(text, start):
    parser = argparse.ArgumentParser()
    parser.add_argument("--note")
    value = f"{start}a{text}"

    assert parser.parse_args(render_args(normalise_args({"note": value}))).note == value
