"""`estimate`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import paragraphs, table


def positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 1e-6 <= value <= 1e9):
        raise typer.BadParameter("give a number from 0.000001 to a billion.")
    return value


InputTokens = Annotated[
    int | None,
    typer.Option(min=1, max=1_000_000, help="Of a prompt. Default: the recipe's `bench`, or 1,024."),
]
OutputTokens = Annotated[
    int | None,
    typer.Option(min=1, max=1_000_000, help="Of an answer. Default: the recipe's `bench`, or 128."),
]
Results = Annotated[
    list[Path] | None,
    typer.Option(
        "--results", help="Learn from this saved benchmark or folder. Default: all that you have saved."
    ),
]
_ROWS = {
    "Output tokens a second": "output_throughput",
    "Requests a second": "request_throughput",
    "Time per output token, ms": "tpot_ms",
    "$ per million output tokens": "dollars_per_million_output_tokens",
    "$ per million tokens": "dollars_per_million_tokens",
}
_KEEPS_UP = {
    "yes": "It keeps up with that rate.",
    "probably": "It probably keeps up with that rate, but not at the low end.",
    "unlikely": "It keeps up with that rate only at the high end.",
    "no": "It cannot keep up with that rate.",
}


@with_session
def estimate(
    session: Session,
    recipe: options.RecipeArgument,
    input_tokens: InputTokens = None,
    output_tokens: OutputTokens = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=1_000_000, help="Requests under way. Default: as many as it has room for."),
    ] = None,
    rate: Annotated[float | None, typer.Option(callback=positive, help="Requests a second.")] = None,
    model: options.Model = None,
    results: Results = None,
    zone: options.Zone = None,
    sets: options.Sets = None,
) -> None:
    """Estimate a recipe's speed and cost, with no TPU and no account."""
    from tpuctl.app import estimating, recipes
    from tpuctl.recipe.loader import Overrides
    from tpuctl.sizing.steps import Load

    session.nothing_bills_yet = True
    loaded = recipes.load(recipe, Overrides(sets or [], zone=zone), skip_checks=False)
    bench = loaded.bench
    load = Load(input_tokens or bench.input_tokens[0], output_tokens or bench.output_tokens)
    concurrency = concurrency or (None if rate else bench.concurrency)
    found = estimating.estimate(session, loaded, model, load, concurrency, rate, results or [])
    for warning in found["warnings"]:
        session.warn(warning)
    session.result(found, _as_text(found, is_a_service=bool(loaded.service)))


def _as_text(found: dict[str, Any], is_a_service: bool) -> str:
    from tpuctl.bench.tables import number

    load = (
        f"{found['rate']:g} requests a second"
        if found["rate"]
        else f"{found['under_way']:,.0f} requests under way"
    )
    head = [
        f"An estimate, not a measurement: {found['model']} on "
        f"{'one replica, ' if is_a_service else ''}a {found['accelerator']}, "
        f"with {load} of {found['input_tokens']:,} tokens in and {found['output_tokens']:,} out."
    ]
    rows = [["", "LOW", "TYPICAL", "HIGH"]]
    rows += [[title, *map(number, found[key].values())] for title, key in _ROWS.items() if found[key]]
    price = found["price"]
    notes = [f"It is bound by {found['bound']}. {_KEEPS_UP.get(found['keeps_up'], '')}"]
    if price["per_hour"] is None:
        notes.append(f"The price for {price['capacity']} is unknown. Your prices.yaml can give it.")
    else:
        dated = f" ({price['as_of']})" if price["as_of"] else ""
        notes.append(f"At ${price['per_hour']:,.2f} an hour, {price['capacity']} in {price['zone']}{dated}.")
    own = f", and refined by {found['own_runs']} of your own runs" if found["own_runs"] else ""
    notes.append(f"It is fitted to results published up to {found['fitted_to_results_of']}{own}.")
    if found["unlike"]:
        notes.append(f"This is unlike all of those, so it may be further off: {'; '.join(found['unlike'])}.")
    notes.append("It says nothing of the time to the first token. `tpuctl bench` measures that.")
    return "\n\n".join([paragraphs(head), table(rows), paragraphs(notes)])
