"""The real vllm-tpu, installed by tpuctl over OpenSSH, and serving on the CPU."""

import json
import re
from pathlib import Path

import openai
import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.batches import entries, write_rows
from tests.support.manifests import EXPORTABLE, export, vllm_command
from tests.support.project import steps_of
from tests.support.real_vllm import ARGS, HBM_GIB
from tests.support.tools import REPOSITORY, eventually, running
from tpuctl.engines.vllm import PINNED_VERSION, Vllm
from tpuctl.preflight import flags, memory, sizing
from tpuctl.preflight.known_models import known_facts
from tpuctl.preflight.model_access import check_access, hub_endpoint
from tpuctl.recipe.loader import Overrides, load
from tpuctl.recipe.server_args import normalise_args
from tpuctl.recipe.shipped import shipped_recipes
from tpuctl.sandbox.overlay import MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]
HERE = Path(__file__).parent
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(project):
    return openai.OpenAI(base_url=project.up.json["url"], api_key="unused", max_retries=0)


def test_the_pinned_version_is_installed_and_real_jax_is_seen_to_have_no_tpu(project):
    assert "JAX sees no TPU, only: cpu" in project.refused.error["message"]
    assert "Install" in steps_of(project.up, "unchanged")
    frozen = next(project.cli.home.glob("deployments/*/requirements.txt")).read_text().split()
    assert f"vllm-tpu=={PINNED_VERSION}" in frozen
    assert not [package for package in frozen if package.startswith("libtpu")]


def test_the_phases_are_read_from_the_real_log(project):
    assert "Server: loading weights" in project.up.err
    assert "Server: compiling" in project.up.err
    assert "Paris" in project.up.err


def test_it_answers_through_the_tunnel_whole_and_streamed(project, client):
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 20}
    whole = client.chat.completions.create(**ask).choices[0].message.content
    pieces = [
        chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**ask, stream=True)
    ]

    assert whole == "".join(pieces) == "The capital of France is Paris."
    assert project.cli("chat", "-m", QUESTION[0]["content"], "--temperature", "0").out == f"{whole}\n"


def test_a_batch_gives_what_openais_types_parse(project):
    folder = project.cli.folder
    ask = {"temperature": 0, "max_tokens": 10}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"}
    rows = [
        {**request, "body": {"model": "smol", "messages": QUESTION, **ask}},
        {"prompt": "One, two, three,", **ask},
        {"prompt": "a " * 20_000, **ask},
    ]
    source = write_rows(folder / "in.jsonl", rows)

    done = project.cli("batch", source, "-o", "out.jsonl", "--ordered", "--json", code=1).json

    chat, completion = (entry["response"]["body"] for entry in entries(folder / "out.jsonl"))
    assert ChatCompletion.model_validate(chat).choices[0].message.content == "The capital of France is Paris."
    assert Completion.model_validate(completion).usage.completion_tokens == 10
    assert [entry["response"]["status_code"] for entry in entries(folder / "out.errors.jsonl")] == [400]
    assert done["output_tokens"] == chat["usage"]["completion_tokens"] + 10


def test_the_watchdog_can_read_the_real_metrics(project):
    project.cli(
        "up",
        project.cli.folder / "demo.yaml",
        "--set",
        "install.check_devices=false",
        "--set",
        "limits.idle=2m",
    )

    assert eventually(lambda: project.cli("status", "--json").json["idle_seconds"]) > 0
    project.cli("up", project.cli.folder / "demo.yaml", "--set", "install.check_devices=false")


def test_the_api_listens_on_loopback_only(project):
    listening = [c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]

    assert [address.ip for address in listening if address.port == project.port] == ["127.0.0.1"]


@pytest.mark.parametrize("version", flags.known_versions())
def test_the_list_of_flags_and_the_shipped_command_lines_agree_with_the_real_parser(
    project, run_with_vllm, version
):
    servers = {name: load(name, Overrides()).serve[0] for name in shipped_recipes()}
    lines = {
        name: Vllm().command(server, "/models/m", {"tensor-parallel-size": 1})
        for name, server in servers.items()
    }
    exported = {f"gke {name}": vllm_command(export(name).objects) for name in EXPORTABLE}
    output = run_with_vllm(version, HERE / "parse_command_lines.py", stdin=json.dumps(lines | exported))
    parsed = json.loads(output.partition("parsed:")[2])

    assert {parsed[name]["host"] for name in lines} == {"127.0.0.1"}
    assert {(parsed[name]["host"], parsed[name]["shutdown_timeout"]) for name in exported} == {
        ("0.0.0.0", 600)
    }
    assert parsed["qwen2-v6e"]["gpu_memory_utilization"] == 0.98
    assert parsed["llama3-instruct-v6e"]["served_model_name"] == ["tpu-llama"]

    run_with_vllm(version, HERE / "list_flags.py", "flags.txt", "parsers.txt")
    for kind in ("flags", "parsers"):
        listed = REPOSITORY / f"tpuctl/preflight/vllm_{kind}" / f"{version}.txt"
        assert (project.home / f"{kind}.txt").read_text() == listed.read_text()


def test_the_kv_cache_is_as_large_as_the_sums_say(project):
    reported = int(re.search(r"KV cache size: ([\d,]+) tokens", project.cli("logs").out)[1].replace(",", ""))
    facts = check_access(MODEL, None, None, hub_endpoint()).facts
    expected = memory.budget(facts, normalise_args(ARGS), HBM_GIB).tokens
    print(f"KV cache: {reported} tokens by vLLM, {expected} by tpuctl")

    assert expected == pytest.approx(reported, rel=0.05)


def test_the_real_parser_saves_a_working_server(project):
    engine = the_engine(project)
    error = project.cli("restart", "--set", "serve.args.dtype=float64", "--json", code=2).error

    assert "argument --dtype: invalid choice" in error["message"]
    assert the_engine(project) == engine
    assert project.cli("status", "--json").json["state"] == "ready"


def test_real_failures_are_diagnosed(project):
    def failure(*sets, code=5):
        return project.cli(
            "restart", *(f"--set=serve.args.{one}" for one in sets), "--skip-checks", "--json", code=code
        ).error

    the_engine(project).kill()
    assert (
        eventually(lambda: project.cli("status", "--json").json["diagnosis"], seconds=120)["cause"]
        == "engine_died"
    )

    assert "did you mean --max-num-seqs" in failure("max-nun-seqs=4")["hint"]
    assert failure("max-nun-seqs=", "tensor-parallel-size=2")["cause"] == "bad_parallelism"

    # In bfloat16 too, the sums must give vLLM's own maximum.
    args = {"dtype": "bfloat16", "gpu-memory-utilization": 0.5}
    error = failure(
        "tensor-parallel-size=", "max-model-len=8000", *(f"{name}={value}" for name, value in args.items())
    )
    reported = int(re.search(r"max-model-len=(\d+)", error["hint"])[1])
    expected = sizing.longest_context(memory.budget(known_facts(MODEL), args, HBM_GIB), margin=1)
    print(f"Longest context: {reported} tokens by vLLM, {expected} by tpuctl")
    assert (error["cause"], expected) == ("context_too_long", pytest.approx(reported, rel=0.05))

    again = project.cli(
        "up", project.cli.folder / "demo.yaml", "--set", "install.check_devices=false", "--json"
    )
    assert again.json["state"] == "ready"
    assert "the installed vLLM takes them" in project.cli("restart", "--set", "serve.args.seed=1").err


def the_engine(project):
    (engine,) = running(project.machines.processes(project.node), "EngineCor")
    return engine
