"""Arguments and options that mean the same on every command."""

from typing import Annotated

import typer


def _deployment_names(incomplete: str) -> list[str]:
    from tpuctl import paths
    from tpuctl.state.store import Store

    records = Store(paths.home(), lambda _: None).live()
    return [record.name for record in records if record.name.startswith(incomplete)]


def _recipe_names(incomplete: str) -> list[str]:
    import glob
    import os

    from tpuctl.recipe.shipped import shipped_recipes

    paths = [f"{path}/" if os.path.isdir(path) else path for path in glob.glob(f"{glob.escape(incomplete)}*")]
    shipped = [name for name in shipped_recipes() if name.startswith(incomplete)]
    return shipped + sorted(path for path in paths if path.endswith(("/", ".yaml", ".yml", ".json")))


Name = Annotated[
    str | None,
    typer.Argument(
        help="A deployment's name or id. Not needed when there is one.",
        autocompletion=_deployment_names,
        show_default=False,
    ),
]
RecipeArgument = Annotated[
    str, typer.Argument(help="A recipe's path, or a shipped recipe's name.", autocompletion=_recipe_names)
]
RecipeOrName = Annotated[
    str,
    typer.Argument(
        help="A recipe's path, a shipped recipe's name, or a deployment, for the recipe that it last ran.",
        autocompletion=_recipe_names,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Do not ask.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show tracebacks.")]
NewName = Annotated[
    str | None, typer.Option("--name", help="Name the deployment. Default: the recipe's name.")
]
Project = Annotated[str | None, typer.Option("--project", help="Google Cloud project. Default: gcloud's.")]
Zone = Annotated[str | None, typer.Option("--zone", help="Zone, in place of the recipe's.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change the recipe, as in serve.args.max-num-seqs=64."),
]
InSandbox = Annotated[bool, typer.Option("--sandbox", help="Use a local stand-in for Google Cloud.")]
RunSetup = Annotated[
    bool, typer.Option("--run-setup", help="With --sandbox: run the recipe's own commands on this machine.")
]
LocalPort = Annotated[
    int | None,
    typer.Option(
        "--local-port", min=1, max=65535, help="The tunnel's port. Default: 8000, or the next free one."
    ),
]
AllOwners = Annotated[bool, typer.Option("--all-owners", help="Everyone's in the project, not only yours.")]
SearchZone = Annotated[str | None, typer.Option("--zone", help="Look only in this zone.")]
SkipChecks = Annotated[
    bool, typer.Option("--skip-checks", help="Only warn of a check that fails, and do not check the project.")
]
Worker = Annotated[str, typer.Option("--worker", metavar="N|all", help="On a slice: which host, from 0.")]
Model = Annotated[
    str | None, typer.Option("--model", help="Of several, by its served name. Default: the first.")
]


def as_a_setting(path: str | None) -> str | None:
    """Return a file's name so that `--set` does not take it for a list or a mapping."""
    return f"./{path}" if path and path.startswith(("[", "{")) else path
