"""A batch's figures, as a line of progress and as its result."""

from collections import deque
from dataclasses import asdict, replace
from typing import Any

from tpuctl.batching.results import Tally
from tpuctl.clock import span

_WINDOW_SECONDS = 60


class Meter:
    """Says how far a batch is, with the speed of its last minute."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._samples: deque[tuple[float, Tally]] = deque()

    def describe(self, tally: Tally, dollars: float | None, now: float) -> str:
        samples = self._samples
        if len(samples) == 1 and samples[0][1] == tally:  # the wait for the first answer does not count
            samples.clear()
        samples.append((now, replace(tally)))
        while len(samples) > 2 and samples[0][0] < now - _WINDOW_SECONDS:
            samples.popleft()
        since, before = samples[0]
        parts = [f"{tally.written:,} of {self._total:,}"]
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if (rows := tally.written - before.written) and now > since:
            tokens = tally.input_tokens + tally.output_tokens - before.input_tokens - before.output_tokens
            parts.append(f"{tokens / (now - since):,.0f} tokens/s")
            parts.append(f"{span((self._total - tally.written) * (now - since) / rows)} left")
        if dollars is not None:
            parts.append(f"${dollars:,.2f}")
        return ", ".join(parts)


def figures(total: int, tally: Tally, dollars: float | None) -> dict[str, Any]:
    def per_million(tokens: int) -> float | None:
        return round(dollars / tokens * 1e6, 6) if tokens and dollars is not None else None

    cost = {
        "currency": "USD",
        "total": None if dollars is None else round(dollars, 6),
        "per_million_tokens": per_million(tally.input_tokens + tally.output_tokens),
        "per_million_output_tokens": per_million(tally.output_tokens),
    }
    return {"total": total, **asdict(tally), "cost": cost}


def as_text(document: dict[str, Any]) -> str:
    cost = document["cost"]
    lines = [f"{document['succeeded']:,} of {document['total']:,} rows are answered in {document['output']}"]
    if document["failed"]:
        lines.append(f"{document['failed']:,} failed, and are in {document['errors']}")
    lines.append(f"Tokens: {document['input_tokens']:,} in, {document['output_tokens']:,} out")
    if document["sandbox"]:
        lines.append("Cost: none in the sandbox. `tpuctl cost --sandbox` has what it would have been.")
    elif cost["total"] is None:
        lines.append("Cost: unknown, since it ran without a price. --price gives a new batch one.")
    else:
        rates = [(cost["per_million_tokens"], "tokens"), (cost["per_million_output_tokens"], "output tokens")]
        each = "".join(f", ${rate:,.3f} per million {what}" for rate, what in rates if rate is not None)
        lines.append(f"Cost: about ${cost['total']:,.2f}{each}")
    return "\n".join(lines)
