"""The facts of the models that tpuctl can estimate without the Hub."""

import functools
from pathlib import Path
from typing import Any

import yaml

from tpuctl.preflight.known_models import known_facts
from tpuctl.preflight.model_facts import ModelFacts, read_facts


def listed_facts(model: str) -> ModelFacts | None:
    if not (entry := _entries().get(model.lower())):
        return known_facts(model)
    parameters = round(entry["billions"] * 1e9)
    config = {**entry["config"], "torch_dtype": "bfloat16"}
    if model.lower().endswith("-fp8"):
        return read_facts({**config, "quantization_config": {"quant_method": "fp8"}}, parameters, parameters)
    return read_facts(config, parameters, None)


@functools.cache
def _entries() -> dict[str, Any]:
    entries = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return {name.lower(): entry for entry in entries for name in entry["names"]}
