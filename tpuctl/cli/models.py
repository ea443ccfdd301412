"""`models`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import table
from tpuctl.errors import UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment

app = typer.Typer(help="List, load and unload the models and adapters of a running deployment.")
Words = Annotated[
    list[str],
    typer.Argument(metavar="[NAME] MODEL", help="The deployment, if there are several, and the model."),
]


@app.command("list")
@with_session
def list_models(session: Session, name: options.Name = None) -> None:
    """Show each model, with its chips and whether it answers."""
    from tpuctl.app import models

    deployment = _one_tpu(session, name)
    _show(session, deployment, models.list_models(deployment))


@app.command()
@with_session
def load(
    session: Session,
    words: Words,
    served_as: Annotated[
        str | None, typer.Option("--as", "--name", help="The served name. Default: MODEL.")
    ] = None,
    chips: Annotated[int | None, typer.Option(help="Default: the fewest that hold it.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A field of its `serve` entry, as in args.max-model-len=4096."
        ),
    ] = None,
    skip_checks: options.SkipChecks = False,
    adapter_of: Annotated[
        str | None, typer.Option(metavar="MODEL", help="It is a LoRA adapter for the model of this name.")
    ] = None,
) -> None:
    """Serve one more model or LoRA adapter, written as in a recipe, or a model that was unloaded."""
    from tpuctl.app import models, recipes

    deployment, model = _choose(session, words)
    model = recipes.source_of(model)
    if adapter_of or models.is_an_adapter(deployment, model, revision):
        if chips or sets:
            raise UsageError("An adapter has its model's chips and flags.", "Leave out --chips and --set.")
        source = f"{model}@{revision}" if revision else model
        _show(
            session,
            deployment,
            models.load_adapter(session, deployment, source, served_as, adapter_of, skip_checks),
        )
        return
    flags = {"name": served_as, "chips": chips, "revision": revision}
    changes = [f"{key}={value}" for key, value in flags.items() if value is not None]
    changes += [assignment.removeprefix("serve.") for assignment in sets or []]
    _show(session, deployment, models.load(session, deployment, model, changes, skip_checks))


@app.command()
@with_session
def unload(
    session: Session,
    words: Words,
    timeout: Annotated[str, typer.Option(help="How long its running requests may take.")] = "10m",
) -> None:
    """Take no more requests for a model or an adapter, and let those that are running end."""
    from tpuctl.app import models
    from tpuctl.recipe.values import parse_duration

    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}.") from None
    deployment, model = _choose(session, words)
    _show(session, deployment, models.unload(deployment, model, seconds))


def _choose(session: Session, words: list[str]) -> tuple["Deployment", str]:
    if len(words) > 2:
        raise UsageError("Give one model at a time.", "Example: tpuctl models load Qwen/Qwen3-4B")
    return _one_tpu(session, words[0] if len(words) == 2 else None), words[-1]


def _one_tpu(session: Session, name: str | None) -> "Deployment":
    deployment = session.deployment(name)
    deployment.require_one_tpu("`models`", "Change `serve` in its recipe, and run `up` to roll that out.")
    return deployment


def _show(session: Session, deployment: "Deployment", found: list[dict[str, Any]]) -> None:
    from tpuctl.deployment.summary import summarise

    record = deployment.record
    rows = []
    for one in found:
        chips = ",".join(map(str, one["chip_ids"] or ["all"]))
        source = "models load" if one["loaded"] else "recipe"
        rows.append(
            [one["name"], one["state"], chips, "adapter" if one["adapter_of"] else one["engine"], source]
        )
    document = {**record.identity(), "url": summarise(deployment).url}
    text = table([["MODEL", "STATE", "CHIPS", "ENGINE", "FROM"], *rows]) if rows else "No model is loaded."
    session.result({**document, "models": found}, text)
