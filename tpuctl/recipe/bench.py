"""The `bench` section."""

import difflib
import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tpuctl.recipe.section import RecipeSection
from tpuctl.recipe.server_args import normalise_flag
from tpuctl.recipe.tree import is_null
from tpuctl.recipe.values import LocalPath, Text, Words, as_items

LATENCIES = ("ttft", "tpot", "itl", "e2el")
STATISTICS = ("mean", "median", "p90", "p95", "p99")
FIGURES = (
    "completed", "failed", "accepted", "duration", "total_input_tokens", "total_output_tokens",
    "request_throughput", "request_goodput", "output_throughput", "total_token_throughput",
    *(f"{statistic}_{latency}_ms" for latency in LATENCIES for statistic in STATISTICS),
)  # fmt: skip
ACCEPTED_SHARE = 0.95  # of a run's requests, for it to meet the targets for each request
_STATISTIC = r"mean|median|p(?:100|[1-9]?[0-9](?:\.[0-9]{0,3}[1-9])?)"
_OF_A_RUN = rf"({_STATISTIC})_({'|'.join(LATENCIES)})"


def percent_of(statistic: str) -> float:
    return 50 if statistic in ("mean", "median") else float(statistic.removeprefix("p"))


def parse_latency(value: Any) -> float:
    """Return a latency in seconds. A bare number is accepted, since a stored recipe has those."""
    if isinstance(value, int | float):
        return value
    written = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*(ms|s)", str(value).strip().lower())
    if not written or not float(written[1]):
        raise ValueError(f"{value!r} is not a latency with its unit; write it like 500ms or 2s")
    return float(written[1]) / (1000 if written[2] == "ms" else 1)


def _rate(value: Any) -> float | str:
    try:
        rate = float(str(value).lower().replace(".inf", "inf"))
    except ValueError:
        rate = 0
    if not rate > 0:
        raise ValueError(f"{value!r} is not a rate; give requests a second, or inf for all at once")
    return "inf" if math.isinf(rate) else rate


def _known_figures(bounds: dict[str, float]) -> dict[str, float]:
    for name in [name for name in bounds if not (name in FIGURES or re.fullmatch(f"{_OF_A_RUN}_ms", name))]:
        close = difflib.get_close_matches(name, FIGURES, n=1)
        raise ValueError(
            f"{name} is not a figure; "
            + (f"did you mean {close[0]}?" if close else f"use one of {', '.join(FIGURES)}")
        )
    return bounds


def _flags(sweep: dict[str, list[str]]) -> dict[str, list[str]]:
    return {normalise_flag(flag.removeprefix("serve.args."), "")[0]: values for flag, values in sweep.items()}


Count = Annotated[int, Field(ge=1, le=1_000_000)]
Latency = Annotated[float, BeforeValidator(parse_latency)]
Rate = Annotated[float | str, BeforeValidator(_rate)]
Bounds = Annotated[dict[str, Annotated[float, Field(allow_inf_nan=False)]], AfterValidator(_known_figures)]
Values = Annotated[list[Text], BeforeValidator(as_items), Field(min_length=1)]


def _known_percentiles(limits: dict[str, float]) -> dict[str, float]:
    if unknown := [name for name in limits if not re.fullmatch(_OF_A_RUN, name)]:
        raise ValueError(f"{unknown[0]} is not a target; write one like p95_ttft, p99.9_e2el or mean_tpot")
    return limits


class Targets(RecipeSection):
    model_config = ConfigDict(json_schema_extra={"patternProperties": {f"^{_OF_A_RUN}$": {}}})

    ttft: Latency | None = Field(default=None, description="The longest time to the first token.")
    tpot: Latency | None = Field(default=None, description="The longest time for each further token.")
    e2el: Latency | None = Field(default=None, description="The longest time for the whole answer.")
    percentiles: Annotated[dict[str, Latency], AfterValidator(_known_percentiles)] = Field(
        default={},
        exclude_if=lambda limits: not limits,
        description="Targets for a whole run, such as `p95_ttft: 500ms`. They may also stand beside `ttft`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _gather_percentiles(cls, typed: Any) -> Any:
        if not isinstance(typed, dict) or not isinstance(nested := typed.get("percentiles") or {}, dict):
            return typed
        beside = {name: limit for name, limit in typed.items() if re.match(r"(p\d|mean|median)", name)}
        limits = {name: limit for name, limit in {**nested, **beside}.items() if not is_null(limit)}
        return {**{name: typed[name] for name in typed if name not in beside}, "percentiles": limits}

    @property
    def of_each_request(self) -> dict[str, float]:
        return {name: limit for name in ("ttft", "tpot", "e2el") if (limit := getattr(self, name))}

    @property
    def of_a_run(self) -> dict[str, float]:
        """Every target, as a percentile."""
        shares = {f"p{ACCEPTED_SHARE * 100:g}_{name}": limit for name, limit in self.of_each_request.items()}
        return shares | {
            name: min(limit, shares.get(name, limit)) for name, limit in self.percentiles.items()
        }


class Bench(RecipeSection):
    requests: Count | None = Field(
        default=None, description="In each run. Default: 1,000, or one for each of `prompts`."
    )
    input_tokens: Annotated[list[Count], BeforeValidator(as_items), Field(min_length=1)] = Field(
        default=[1024], description="The length of random prompts. A list is swept."
    )
    output_tokens: Count = Field(
        default=128, description="The length of each answer; with `prompts`, the longest."
    )
    rates: Annotated[list[Rate], BeforeValidator(as_items), Field(min_length=1)] = Field(
        default=["inf"], description="Requests a second, or `inf` for all at once. A list is swept."
    )
    max_rate: bool = Field(
        default=False,
        exclude_if=lambda is_on: not is_on,
        description="Search for the highest rate that meets `targets`, in place of `rates`.",
    )
    concurrency: Count | None = Field(default=None, description="The most requests in flight.")
    prompts: LocalPath | None = Field(
        default=None,
        description="Your own: a text file with one on each line, or JSON lines with `prompt` or `messages`.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(
        default=0, description="For random prompts and arrivals."
    )
    warmup: Annotated[int, Field(ge=0)] = Field(
        default=2, description="Requests before each run that do not count."
    )
    probes: Annotated[int, Field(ge=0, le=8)] = Field(
        default=8, description="Greedy answers that are saved for `bench compare`."
    )
    reuse_cache: bool = Field(default=False, description="Let a run hit the prefix cache of earlier ones.")
    targets: Targets = Field(
        default_factory=Targets, description="A request that meets all of these is accepted."
    )
    sweep: Annotated[dict[str, Values], AfterValidator(_flags)] = Field(
        default={}, description="Flags of the server, each with values. It is restarted for each combination."
    )
    at_least: Bounds = Field(default={}, description="Figures, each with the lowest value that passes.")
    at_most: Bounds = Field(default={}, description="Figures, each with the highest value that passes.")
    args: Words = Field(default=[], description="More arguments for `vllm bench serve`.")

    @model_validator(mode="after")
    def _searches_one_workload(self) -> Self:
        if self.max_rate and len(self.input_tokens) > 1 and not self.prompts:
            raise ValueError("the highest rate is searched for at one length; give one `input_tokens`")
        return self
