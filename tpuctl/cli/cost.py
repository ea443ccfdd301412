"""`cost`."""

import csv
import io
from datetime import datetime
from typing import Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import table

_BASIS = "An estimate from list prices, not Google's bill."


@with_session
def cost(
    session: Session,
    name: Annotated[
        str | None, typer.Argument(help="A deployment's name or id. Default: all.", show_default=False)
    ] = None,
    by: Annotated[
        str, typer.Option(metavar="GROUP,GROUP", help="deployment, service, day or label:KEY.")
    ] = "deployment",
    since: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day, in UTC."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    sandbox: options.InSandbox = False,
) -> None:
    """Estimate what was spent, also by deployments that have ended."""
    from tpuctl.app import cost as use_case

    if as_csv:
        session.refuse_json("--csv")
    session.sandbox = sandbox
    groups = list(dict.fromkeys(one.strip() for one in by.split(",")))
    document = use_case.report(session, name, groups, since.date() if since else None)
    columns = use_case.columns(groups)
    if session.sandbox:
        session.say("The sandbox is free. This is what the same time on Google Cloud would have cost.")
    if hours := document["total"]["unpriced_hours"]:
        session.warn(
            f"{hours:,.2f} hours have no known price, and are left out. prices.yaml can give a TPU's."
        )
    session.result(document, (_as_csv if as_csv else _as_table)(document, columns))


def _as_table(document: dict[str, Any], columns: list[str]) -> str:
    names = columns[: columns.index("tpu_hours")]
    rows = [[*(name.upper() for name in names), "TPU HOURS", "DOLLARS"]]
    for row in [*document["rows"], {names[0]: "Total", **document["total"]}]:
        dollars = f"{row['dollars']:,.2f}{' + unknown' if row['unpriced_hours'] else ''}"
        rows.append([*(row.get(name, "") or "-" for name in names), f"{row['tpu_hours']:,.2f}", dollars])
    return f"{table(rows)}\n\n{_BASIS}"


def _as_csv(document: dict[str, Any], columns: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    basis = f"{'sandbox, ' if document['sandbox'] else ''}{document['basis']}"
    writer.writerow([*columns, "basis"])
    writer.writerows([*(_inert(row[name]) for name in columns), basis] for row in document["rows"])
    return text.getvalue().rstrip("\n")


def _inert(cell: object) -> object:
    """A label may start with a dash, which a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("-", "+", "=", "@")) else cell
