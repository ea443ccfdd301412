"""The engine for each value of `serve.engine`."""

from tpuctl.engines.base import Engine
from tpuctl.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {"vllm": Vllm()}
