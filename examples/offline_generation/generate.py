"""Text from vLLM's offline `LLM` class, as a script.

tpuctl run generate.py --tpu v5e-4 --env HF_TOKEN
"""

import argparse
import json
import os
from typing import Any

MODEL = "meta-llama/Llama-3.1-8B"
PROMPTS = ["The capital of France is", "A good way to learn a language is", "The deepest part of the ocean"]


def generate(prompts: list[str], model: str = MODEL, temperature: float = 0.8, **engine: Any) -> list[str]:
    os.environ.setdefault("JAX_PLATFORMS", "tpu,cpu")  # loading uses the CPU too
    from vllm import LLM, SamplingParams  # here, since only the VM has it

    llm = LLM(model=model, **{"tensor_parallel_size": 4, "max_model_len": 2048, **engine})
    answers = llm.generate(prompts, SamplingParams(temperature=temperature, top_p=0.95, max_tokens=32))
    return [answer.outputs[0].text for answer in answers]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON")
    options = parser.parse_args()
    texts = generate(PROMPTS, options.model, options.temperature, **options.engine)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        print(f"{prompt}{text}\n")
