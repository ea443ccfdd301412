"""The sandbox's `vllm bench serve`: its options and its result file, over tpuctl's own client."""

import argparse
import json
import os
from pathlib import Path

from tpuctl.bench import client, prompt_file, workload
from tpuctl.client.endpoint import Http
from tpuctl.client.request_form import RequestForm
from tpuctl.recipe.bench import Bench


def main() -> None:
    parser = argparse.ArgumentParser(prog="vllm bench serve", allow_abbrev=False)
    for flag in ("base-url", "model", "result-dir", "result-filename"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--num-prompts", dest="requests")
    parser.add_argument("--random-input-len", dest="input_tokens")
    parser.add_argument("--random-output-len", "--custom-output-len", dest="output_tokens")
    parser.add_argument("--request-rate", dest="rates")
    parser.add_argument("--max-concurrency", dest="concurrency")
    parser.add_argument("--dataset-path", dest="prompts")
    parser.add_argument("--seed")
    options, _ = parser.parse_known_args()
    settings = Bench.model_validate(
        {key: value for key, value in vars(options).items() if key in Bench.model_fields}
    )
    (point,) = workload.points(settings, prompt_file.read_prompts(settings))
    print("This is the sandbox's stand-in for vllm bench serve.", flush=True)
    http = Http(f"{options.base_url}/v1", os.environ.get("OPENAI_API_KEY"))
    measured = client.run(
        http, RequestForm(options.model), point, lambda done: print(done.replace(" of ", "/"), flush=True)
    )
    columns = {
        "errors": "error",
        "ttfts": "ttft",
        "itls": "itls",
        "input_lens": "input_tokens",
        "output_lens": "output_tokens",
    }
    result = {key: [getattr(sample, field) for sample in measured.samples] for key, field in columns.items()}
    Path(options.result_dir, options.result_filename).write_text(
        json.dumps({**result, "duration": measured.duration})
    )


if __name__ == "__main__":
    main()
