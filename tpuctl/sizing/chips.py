"""The peak speeds of each chip.

From docs.cloud.google.com/tpu/docs/tpu7x and jax-ml.github.io/scaling-book/tpus.
"""

from typing import NamedTuple


class Chip(NamedTuple):
    teraflops: float  # in bfloat16
    hbm_gb_a_second: float
    link_gb_a_second: float  # to all other chips together, one way
    doubles_in: str | None  # the 8-bit type whose multiplications run twice as fast


CHIPS = {
    "v4": Chip(275, 1200, 270, None),
    "v5litepod": Chip(197, 810, 200, "int8"),
    "v5p": Chip(459, 2765, 600, "int8"),
    "v6e": Chip(918, 1638, 400, "int8"),
    "tpu7x": Chip(2307, 7380, 600, "fp8"),
}
