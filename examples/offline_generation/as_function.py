"""The same, as a function that runs on a TPU when it is called.

python as_function.py
"""

from typing import Any

from generate import PROMPTS, generate

import tpuctl


@tpuctl.remote(tpu="v5e-4", env=["HF_TOKEN"])
def complete(prompts: list[str], **options: Any) -> list[str]:
    return generate(prompts, **options)


if __name__ == "__main__":
    for prompt, text in zip(PROMPTS, complete(PROMPTS), strict=True):
        print(f"{prompt}{text}\n")
