"""`init`: a first recipe for a model."""

from pathlib import Path
from typing import Annotated

import typer

from tpuctl.cli import output_file
from tpuctl.cli.session import Session, with_session


@with_session
def init(
    session: Session,
    model: Annotated[
        str, typer.Argument(help="A Hub id or URL, a folder such as ./my-finetune, or a gs:// folder.")
    ] = "Qwen/Qwen2-7B-Instruct",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write, or - for stdout. Default: NAME.yaml."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", help="The recipe's name. Default: the model's.")
    ] = None,
    context: Annotated[
        int | None, typer.Option("--context", min=1, help="The context length that must fit, in tokens.")
    ] = None,
    tpu_type: Annotated[
        str | None, typer.Option("--type", help="This TPU, in place of the cheapest.")
    ] = None,
    zone: Annotated[str | None, typer.Option("--zone", help="This zone, in place of the cheapest.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented recipe for a model, on the cheapest TPU that fits it."""
    from tpuctl.app import first_recipe

    session.nothing_bills_yet = True
    folder = output.absolute().parent if output else Path.cwd()
    first = first_recipe.write(session, model, folder, name, context, tpu_type, zone)
    for warning in first.warnings:
        session.warn(warning)
    path = None if str(output) == "-" else output or Path(f"{first.recipe.name}.yaml")
    if path:
        output_file.save(path, first.text, force)
        price = "price unknown" if first.per_hour is None else f"about ${first.per_hour:.2f} an hour"
        session.line(f"{first.recipe.tpu.type}, {price}. Next: tpuctl plan {path}")
    document = {
        "path": path and str(path),
        "text": first.text,
        "recipe": first.recipe.to_json(),
        "warnings": first.warnings,
    }
    session.result(document, str(path) if path else first.text.rstrip("\n"))
