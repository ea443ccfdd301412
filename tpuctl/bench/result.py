"""A saved benchmark. Its format is kept: later releases read it, and add to it only."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from tpuctl import masking
from tpuctl.bench.figures import Figures
from tpuctl.errors import UsageError
from tpuctl.state.record import Phase, Stored

FORMAT = 1
SANDBOX_NOTICE = "Sandbox figures: a small model on this machine's CPU. They are not a TPU's."
Source = Literal["vm", "client", "url"]


class Spend(Stored):
    seconds: float
    dollars: float
    dollars_per_million_output_tokens: float | None
    dollars_per_million_tokens: float | None
    accepted_requests_per_dollar: float | None


class Run(Stored):
    serve_args: dict[str, str] = {}  # those that were swept
    input_tokens: int | None
    output_tokens: int
    rate: float | Literal["inf"]
    concurrency: int | None = None
    warmup_seconds: float = 0
    figures: Figures
    reported: dict[str, Any] | None = None  # the summary of `vllm bench serve` itself
    errors: dict[str, int] = {}
    prefix_cache_hit_rate: float | None = None
    cost_alone: Spend | None = None
    cost_with_overhead: Spend | None = None
    missed: list[str] = []  # thresholds
    missed_targets: list[str] = []  # or why else the server cannot be said to bear this rate

    @property
    def series(self) -> str:
        prompts = f"{self.input_tokens} in" if self.input_tokens else "own prompts"
        return ", ".join([*(f"{flag}={value}" for flag, value in self.serve_args.items()), prompts])

    @property
    def title(self) -> str:
        rate = "all at once" if self.rate == "inf" else f"{self.rate:g}/s"
        return f"{self.series}, {rate}"


class MaxRate(Stored):
    rate: float | None  # the highest that met the targets
    missed_at: float | None  # the lowest that did not


class Variant(Stored):
    """One combination of swept server flags, and how the server did with it."""

    serve_args: dict[str, str] = {}
    command: list[str] | None = None
    startup_seconds: float | None = None  # None: it was running already
    error: str | None = None
    greedy: dict[str, str] = {}  # answers by prompt
    max_rate: MaxRate | None = None

    @property
    def title(self) -> str:
        return ", ".join(f"{flag}={value}" for flag, value in self.serve_args.items())


class Costs(Stored):
    currency: str = "USD"
    per_hour: float | None = None
    startup_seconds: float | None = None
    idle_seconds: float | None = None
    left_out: list[str] = []


class Result(Stored):
    format: int = FORMAT
    label: str
    created_at: datetime
    sandbox: bool
    source: Source
    settings: dict[str, Any]
    provenance: dict[str, Any] = {}
    startup: list[Phase] = []
    costs: Costs = Costs()
    variants: list[Variant] = []
    runs: list[Run] = []
    notes: list[str] = []

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def masked(self) -> "Result":
        """Return a copy with no secrets, to be saved."""
        return Result.model_validate(masking.masked_data(self.model_dump()))


def load(path: Path) -> Result:
    hint = "Give the .json files that `tpuctl bench` saved."
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} was written by a newer tpuctl.", "Upgrade tpuctl.")
        return Result.model_validate(stored)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", hint) from None
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{path} is not a saved benchmark.", hint) from None
