"""The parsers that `init` writes, and those that `plan` refuses."""

import json

import pytest

from tests.support.weights import model_files, save
from tpuctl.preflight import flags, parsers

CALLS = "{% if tools %}<tool_call>{% endif %}"
PROMPT = "{% if add_generation_prompt %}assistant"


@pytest.fixture(autouse=True)
def here(world, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    monkeypatch.chdir(world.folder)


def parsers_of(made):
    args = made.json["recipe"]["serve"][0]["args"]
    assert args.get("enable-auto-tool-choice", False) == ("tool-call-parser" in args)
    return args.get("tool-call-parser"), args.get("reasoning-parser")


@pytest.mark.parametrize(
    ("architecture", "template", "wanted"),
    [
        ("Qwen3", f"{CALLS}{PROMPT}{{% if enable_thinking is false %}}", ("hermes", "qwen3")),
        ("Qwen3", f"{CALLS}<think>{PROMPT}", ("hermes", None)),
        ("Qwen3Moe", f"{CALLS}{PROMPT}<think>", ("hermes", "qwen3")),
        ("Qwen3Moe", f"{CALLS}<function=f><parameter=p>{PROMPT}", ("qwen3_xml", None)),
        ("Qwen2", CALLS + PROMPT, ("hermes", None)),
        ("Qwen2", PROMPT, (None, None)),
        ("Llama", "Environment: ipython" + PROMPT, ("llama3_json", None)),
        ("Llama", CALLS + PROMPT, ("hermes", None)),
        ("Llama", "<\uff5cAssistant\uff5c>{{ content.split('</think>') }}", (None, "deepseek_r1")),
        ("Mistral", "[TOOL_CALLS]", ("mistral", None)),
        ("GptOss", PROMPT, ("openai", "openai_gptoss")),
    ],
)
def test_init_goes_by_the_template_of_a_fine_tune(world, hub, architecture, template, wanted):
    files = model_files(architectures=[f"{architecture}ForCausalLM"], model_type="x")
    save(world.folder / "tuned", {**files, "chat_template.jinja": template.encode()})
    hub.publish(
        "acme/tuned", {**files, "tokenizer_config.json": json.dumps({"chat_template": template}).encode()}
    )

    assert (
        parsers_of(world("init", "./tuned", "-o", "-")) == parsers_of(world("init", "acme/tuned")) == wanted
    )


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("Qwen/Qwen3-4B", ("hermes", "qwen3")),
        ("meta-llama/Llama-3.1-8B-Instruct", ("llama3_json", None)),
        ("meta-llama/Llama-3.1-8B", (None, None)),
        ("Qwen/Qwen2-7B-Instruct", (None, None)),
    ],
)
def test_init_goes_by_the_name_where_it_reads_no_template(world, model, wanted):
    assert parsers_of(world("init", model)) == wanted


@pytest.mark.parametrize("version", flags.known_versions())
def test_every_vllm_has_each_parser_that_init_writes(version):
    known = parsers.known(version)
    assert {rule[-1] for rule in parsers._TOOL_PARSERS} <= set(known[parsers.TOOLS])
    assert {rule[-1] for rule in parsers._REASONING_PARSERS} <= set(known[parsers.REASONING])


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        ("--enable-auto-tool-choice --tool-call-parser hermez", 2, "Did you mean hermes?"),
        ("--reasoning-parser deepseek-r1", 2, "Did you mean deepseek_r1?"),
        ("--lora-modules a=/a", 2, "only with --enable-lora"),
        ("--tool-call-parser hermes", 0, "does nothing without --enable-auto-tool-choice"),
        ("--enable-auto-tool-choice --tool-call-parser mine --tool-parser-plugin /p.py", 0, "mine"),
    ],
)
def test_plan_checks_the_parsers(world, hub, args, code, said):
    hub._answer = lambda *_: (503, {}, b"")
    assert said in json.dumps(world("plan", "qwen2-v6e", f"--set=serve.args={args}", code=code).json)
