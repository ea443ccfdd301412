"""Fitting the estimates' constants to published results, and their errors with each source left out in turn.

`python -m benchmarks.estimates [--write]`. The figures in published_results.csv belong to those who
published them, at the address in each row. A row is `old` if its vLLM is from before October 2025, and a
`threshold` is a floor in upstream's CI, which is never fitted.
"""

import csv
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import Figure
from tpuctl.recipe.server_args import Args
from tpuctl.sizing import constants
from tpuctl.sizing.constants import SPREAD, Constants
from tpuctl.sizing.scheduling import BATCHED_TOKENS, SEQUENCES, Server
from tpuctl.sizing.shapes import listed_facts
from tpuctl.sizing.steps import Engine, Load

RESULTS_OF = "2026-09"
# Round values near what is usual. The data says little about some constants, and these then hold.
_PRIOR = np.log(Constants(0.8, 0.5, 0.5, 0.35, 0.5, 100, 100, 0.5, 2))
_PRIOR_SPREAD = 0.5  # of a constant's logarithm
_NOISE = 0.3  # of a result's logarithm. Errors beyond it weigh less
_SHARES = 5  # the first constants, which cannot pass 1


@dataclass(frozen=True)
class Row:
    source: str
    kind: str
    engine: Engine
    load: Load
    clients: float
    throughput: float  # output tokens a second
    tpot: float | None

    def errors(self, tried: Constants) -> tuple[float, float]:
        """Return the logarithms of estimate over result, for throughput and TPOT."""
        speed = Server(self.engine, self.load, tried).with_clients(self.clients)
        tpot = math.log(speed.tpot / self.tpot) if self.tpot else math.nan
        return math.log(speed.rate * self.load.output_tokens / self.throughput), tpot


def read_rows() -> list[Row]:
    with Path(__file__).with_name("published_results.csv").open() as file:
        return [_row(fields) for fields in csv.DictReader(file)]


def _row(fields: dict[str, str]) -> Row:
    facts = listed_facts(fields["model"])
    assert facts, fields["model"]
    flags = {
        "tensor-parallel-size": "tp",
        "data-parallel-size": "dp",
        SEQUENCES: "max_num_seqs",
        BATCHED_TOKENS: "max_num_batched_tokens",
        "gpu-memory-utilization": "utilisation",
    }
    args: Args = {flag: json.loads(fields[column]) for flag, column in flags.items() if fields[column]}
    args |= {"kv-cache-dtype": fields["kv_cache"], "enable-expert-parallel": bool(fields["expert_parallel"])}
    if fields["weights"] == "fp8":
        args["quantization"] = "fp8"
    if ranks := fields["attention_dp"]:
        strategy = {"enable_dp_attention": True, "attn_dp_size": int(ranks)}
        args["additional-config"] = {"sharding": {"sharding_strategy": dict(strategy)}}
    mean_share = (1 + float(fields["shortest_share"] or 1)) / 2
    load = Load(int(fields["input_tokens"]) * mean_share, int(fields["output_tokens"]) * mean_share)
    return Row(
        fields["source"],
        fields["kind"],
        Engine(facts, fields["tpu"].partition("-")[0].replace("v5e", "v5litepod"), args),
        load,
        clients=min(float(fields[column] or math.inf) for column in ("concurrency", "requests")),
        throughput=float(fields["output_tokens_a_second"] or 0)
        or float(fields["requests_a_second"]) * load.output_tokens,
        tpot=float(fields["tpot_ms"]) / 1000 if fields["tpot_ms"] else None,
    )


def fit(rows: Sequence[Row]) -> Constants:
    """Fit by damped Gauss-Newton steps. A source's rows are alike, and so count less each."""
    sizes = Counter(row.source for row in rows)
    weights = np.repeat([sizes[row.source] ** -0.25 / _NOISE for row in rows], 2)

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.nan_to_num([row.errors(Constants(*np.exp(logs))) for row in rows]).ravel()

    logs = _PRIOR.copy()
    nudges = np.eye(len(logs)) * 0.01
    for _ in range(25):
        found = errors(logs)
        slopes = np.array([(errors(logs + nudge) - found) / 0.01 for nudge in nudges]).T
        robust = weights / (1 + (found / _NOISE) ** 2) ** 0.25
        system = np.vstack([slopes * robust[:, None], np.eye(len(logs)) / _PRIOR_SPREAD])
        aims = np.concatenate([-found * robust, (_PRIOR - logs) / _PRIOR_SPREAD])
        logs += np.linalg.lstsq(system, aims)[0] / 2
        logs[:_SHARES] = np.minimum(logs[:_SHARES], 0)
    return Constants(*(float(f"{value:.3g}") for value in np.exp(logs)))


def left_out(rows: Sequence[Row]) -> list[tuple[Row, tuple[float, float]]]:
    """Return each row's errors under constants that were fitted to the other sources' current rows."""
    current = [row for row in rows if row.kind == "current"]
    sources = {row.source for row in rows}
    fits = {source: fit([row for row in current if row.source != source]) for source in sources}
    return [(row, row.errors(fits[row.source])) for row in rows]


def _summary(errors: Sequence[float]) -> tuple[int, float, float, float]:
    """Return the count, the median and 90th percentile of the error, and the share in the range."""
    ratios = np.exp([error for error in errors if not math.isnan(error)])
    if not len(ratios):
        return 0, math.nan, math.nan, math.nan
    median, ninetieth = np.percentile(abs(ratios - 1) * 100, [50, 90])
    return len(ratios), median, ninetieth, 100 * np.mean(abs(np.log(ratios)) <= math.log(SPREAD))


def figures() -> Iterator[Figure]:
    found = left_out([row for row in read_rows() if row.kind == "current"])
    count, median, _, inside = _summary([errors[0] for _, errors in found])
    yield Figure(
        "Estimates, median error of throughput", median, " %", at_most=35, detail=f"{count} current rows"
    )
    detail = f"the range is {SPREAD**2:.1f}x wide"
    yield Figure("Estimates, rows inside their range", inside, " %", at_least=80, detail=detail)


def main() -> None:
    rows = read_rows()
    found = left_out(rows)
    groups = {
        "Current software": [pair for pair in found if pair[0].kind == "current"],
        "All": [pair for pair in found if pair[0].kind != "threshold"],
        **{
            f"  {source}, {kind}": [
                pair for pair in found if (pair[0].source, pair[0].kind) == (source, kind)
            ]
            for source, kind in dict.fromkeys((row.source, row.kind) for row in rows)
        },
    }
    print(
        f"{'':22}{'Throughput':^34}{'TPOT':^34}\n{'':22}{'rows  median    90th  in range':>34}"
        + f"{'rows  median    90th  in range':>34}"
    )
    for title, pairs in groups.items():
        columns = [_summary([errors[index] for _, errors in pairs]) for index in (0, 1)]
        print(
            f"{title:22}" + "".join("{:8}{:7.0f}%{:7.0f}%{:9.0f}%".format(*one) for one in columns if one[0])
        )
    fitted = fit([row for row in rows if row.kind == "current"])
    print(fitted)
    if "--write" in sys.argv:
        stored = {"results_of": RESULTS_OF, "constants": fitted._asdict()}
        constants.FILE.write_text(json.dumps(stored, indent=2) + "\n")


if __name__ == "__main__":
    main()
