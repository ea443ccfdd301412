"""How far real servers stay below a chip's peaks. `python -m benchmarks.estimates --write` fits these."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Constants(NamedTuple):
    # Shares of a peak.
    weight_reading: float
    multiplying: float
    cache_reading: float
    attending: float
    linking: float
    # Microseconds in each step.
    for_a_layer: float
    for_a_layer_of_experts: float  # more
    for_a_sequence_in_a_layer: float
    expert_work: float  # how many times over an expert's multiplications count


IDEAL = Constants(1, 1, 1, 1, 1, 0, 0, 0, 1)
SPREAD = 1.9  # an estimate's range reaches this many times to each side


class Fitted(NamedTuple):
    constants: Constants
    results_of: str  # the month of the latest result


@functools.cache
def fitted() -> Fitted:
    stored = json.loads(FILE.read_bytes())
    return Fitted(Constants(**stored["constants"]), stored["results_of"])
