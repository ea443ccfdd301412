"""The real vLLM on a local folder and its adapters, with the parser flags on."""

import contextlib
import json
import random
import struct

import pytest
import requests
from huggingface_hub import snapshot_download

from tests.support.project import Project
from tests.support.real_vllm import ARGS
from tests.support.tools import free_port
from tests.support.weights import header_of, save
from tpuctl.sandbox.overlay import MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]
LAYERS, WIDTH, RANK = 30, 576, 8


def adapter(strength):
    """Return an adapter for SmolLM2 of random numbers. At a strength of 0 it changes nothing."""
    shapes, numbers, draw = {}, [], random.Random(0)
    for layer in range(LAYERS):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        for part, shape, spread in (("A", [RANK, WIDTH], 0.1), ("B", [WIDTH, RANK], strength)):
            shapes[f"{name}.lora_{part}.weight"] = shape
            numbers += [draw.gauss(0, spread) for _ in range(RANK * WIDTH)]
    bfloat16 = b"".join(struct.pack("<f", number)[2:] for number in numbers)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16, "target_modules": ["o_proj"]}
    return {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": header_of(shapes)[0] + bfloat16,
    }


def test_a_folder_is_served_and_its_adapters_come_and_go(cli, vllm_venv):
    snapshot_download(MODEL, local_dir=cli.folder / "my-finetune", allow_patterns=["*.json", "*.safetensors"])
    save(cli.folder / "noise", adapter(0.3))
    save(cli.folder / "nothing", adapter(0))
    tools = "--enable-auto-tool-choice --tool-call-parser hermes"
    serve = {
        "launcher": [f"{vllm_venv}/bin/vllm", "serve"],
        "model": "./my-finetune",
        "adapters": {"noise": "./noise"},
        "args": f"{ARGS.replace('float32', 'bfloat16')} --enforce-eager {tools}",  # LoRA has no float32
    }

    def ask(url, model, **how):
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
        reply = requests.post(f"{url}/completions", json=body, **how)
        return reply.json()["choices"][0]["text"] if reply.ok else reply.status_code

    with contextlib.closing(Project(cli, pythons=("3.10", "3.12"))) as project:
        up = cli("up", project.recipe({"method": "none", "check_devices": False}, serve), "--json").json
        assert up["models"] == ["my-finetune", "noise"]
        assert ask(up["url"], "my-finetune") == " Paris."
        assert ask(up["url"], "noise") not in (" Paris.", 400, 404, 500)

        cli("models", "load", "./nothing")
        cli("models", "unload", "noise")
        assert [ask(up["url"], name) for name in ("nothing", "noise")] == [" Paris.", 404]

        exposed = cli("expose", "--allow=203.0.113.7", f"--port={free_port()}", "--json").json
        how = {"headers": {"Authorization": f"Bearer {exposed['api_key']}"}, "verify": exposed["certificate"]}
        assert ask(exposed["exposed_url"], "nothing", **how) == " Paris."
        body = {"model": "nothing", "lora_name": "nothing"}
        refused = requests.post(f"{exposed['exposed_url']}/unload_lora_adapter", json=body, **how)
        assert refused.status_code == 404
        cli("down", "--force")
