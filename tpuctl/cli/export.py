"""`export`."""

from enum import StrEnum
from typing import Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import UsageError


class Format(StrEnum):
    recipe = "recipe"
    gke = "gke"


@with_session
def export(
    session: Session,
    name: options.Name = None,
    form: Annotated[
        Format, typer.Option("--format", help="A locked recipe, or Kubernetes manifests.")
    ] = Format.recipe,
    recipe: Annotated[
        str | None, typer.Option(help="For gke: this recipe, in place of a deployment.")
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="For gke: your own image, with all that the recipe installs.")
    ] = None,
    sets: options.Sets = None,
    skip_checks: options.SkipChecks = False,
) -> None:
    """Print a locked recipe that replays the deployment, or manifests that run the same on GKE."""
    if recipe and name:
        raise UsageError("--recipe takes the place of NAME.")
    if form is Format.gke:
        _for_gke(session, name, recipe, image, sets or [], skip_checks)
    elif recipe or image or sets:
        raise UsageError("--recipe, --image and --set are for manifests.", "Add --format gke.")
    else:
        _locked_recipe(session, name)


def _locked_recipe(session: Session, name: str | None) -> None:
    from tpuctl.deployment import export as exporting

    deployment = session.deployment(name)
    record = deployment.record
    text = exporting.as_text(deployment)
    if not record.ready_at:
        session.warn(f"{record.name} has never been ready, so only what is resolved so far is locked.")
    session.result(
        {**record.identity(), "recipe": exporting.locked_recipe(deployment), "text": text}, text.rstrip("\n")
    )


def _for_gke(
    session: Session,
    name: str | None,
    reference: str | None,
    image: str | None,
    sets: list[str],
    skip_checks: bool,
) -> None:
    from tpuctl.app import gke_export, recipes
    from tpuctl.deployment.export import locked_recipe
    from tpuctl.gke.text import BILLING
    from tpuctl.recipe.loader import Overrides, from_flags, reload

    if image is not None:
        from_flags(
            {
                "": ("tpu.type", "v6e-1"),
                " ": ("install.method", "docker"),
                "--image": ("install.image", image),
            },
            Overrides(),
        )
    record = None
    if reference:
        session.nothing_bills_yet = True
        recipe = recipes.load(reference, Overrides(sets), skip_checks)
    else:
        deployment = session.deployment(name)
        record = deployment.record
        recipe = reload(locked_recipe(deployment), Overrides(sets))
    exported = gke_export.export(recipe, record, image, skip_checks)
    for warning in [*exported.warnings, BILLING]:
        session.warn(warning)
    document = {"text": exported.text, "manifests": exported.objects, "warnings": exported.warnings}
    session.result(
        {**(record.identity() if record else {"name": recipe.name}), **document}, exported.text.rstrip("\n")
    )
