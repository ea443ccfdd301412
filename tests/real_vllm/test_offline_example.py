"""The example of offline generation, as a script and as a function, on the real vLLM."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.tools import REPOSITORY

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]
ENGINE = {
    "tensor_parallel_size": 1,
    "max_model_len": 256,
    "dtype": "float32",
    "async_scheduling": False,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
}


def test_both_forms(project):
    cli, example = project.cli, project.cli.folder / "example"
    shutil.copytree(REPOSITORY / "examples" / "offline_generation", example)
    with (example / "requirements.txt").open("a") as listed:
        listed.write("../wheels/chipless-1-py3-none-any.whl\n")
    (model,) = map(str, (project.home / ".tpuctl" / "models").glob("*/"))
    cli("stop")
    try:
        options = ["--model", model, "--temperature", "0", "--engine", json.dumps(ENGINE)]
        script = cli("run", example / "generate.py", "--on", "demo", "--", *options)
        call = (
            "import as_function, tpuctl; here = tpuctl.remote(on='demo')(as_function.complete.local); "
            f"print('value:', here(as_function.PROMPTS, model={model!r}, temperature=0, **{ENGINE!r}))"
        )
        env = {**os.environ, **cli.env}
        function = subprocess.run(
            [sys.executable, "-c", call], cwd=example, env=env, capture_output=True, text=True
        )
    finally:
        cli("restart")

    assert "The capital of France is Paris" in script.out
    assert "value: [' Paris" in function.stdout, function.stderr[-3000:]
    assert "Environment" not in function.stderr, "the script's is reused"
