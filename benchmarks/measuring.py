"""Taking turns at two ways of doing one thing, and judging the ratio."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.cli import Cli
from tests.support.tools import eventually, is_listening
from tpuctl.sandbox.vm import OFF_GOOGLE_CLOUD


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def holds(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and self.value >= (self.at_least or 0)

    def __str__(self) -> str:
        target = f"<= {self.at_most}" if self.at_least is None else f">= {self.at_least}"
        target = "" if self.at_most is None and self.at_least is None else target
        verdict = "ok  " if self.holds else "MISS"
        return f"{verdict} {self.work:<58} {self.value:7.2f}{self.unit:<3} {target:<8} {self.detail}"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(rounds: int, *ways: Callable[[], float]) -> list[float]:
    """The median of each, after one round that does not count."""
    taken = [[way() for way in ways] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*taken, strict=True)]


@contextlib.contextmanager
def new_user() -> Iterator[Cli]:
    with tempfile.TemporaryDirectory(prefix="tpuctl-bench-") as folder:
        cli = Cli(Path(folder), **OFF_GOOGLE_CLOUD, CLOUDSDK_CONFIG=f"{folder}/gcloud", HF_TOKEN="")
        cli.env["CLOUDSDK_CORE_DISABLE_USAGE_REPORTING"] = "true"
        cli.env["CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK"] = "true"
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        try:
            yield cli
        finally:
            cli.end_processes()


def start_server(stack: contextlib.ExitStack, port: int, *argv: object) -> int:
    """Return its process id."""
    process = stack.enter_context(subprocess.Popen(list(map(str, argv)), stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    eventually(lambda: is_listening(port))
    return process.pid
