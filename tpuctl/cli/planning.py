"""`plan`: everything that `up` would check and do, with nothing done."""

import json
import re
import shlex
from typing import TYPE_CHECKING, Any

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import checklist, paragraphs

if TYPE_CHECKING:
    from tpuctl.preflight.check import Check
    from tpuctl.recipe.loader import Overrides


@with_session
def plan(
    session: Session,
    recipe: options.RecipeOrName,
    name: options.NewName = None,
    project: options.Project = None,
    zone: options.Zone = None,
    sets: options.Sets = None,
    sandbox: options.InSandbox = False,
    skip_checks: options.SkipChecks = False,
) -> None:
    """Check a recipe and the project, and print the cost, the requests and the server's command line."""
    from tpuctl.recipe.loader import Overrides

    show_plan(session, recipe, Overrides(sets or [], name, project, zone), sandbox, skip_checks)


def show_plan(
    session: Session, recipe: str, overrides: "Overrides", sandbox: bool, skip_checks: bool
) -> None:
    from tpuctl.app import recipes
    from tpuctl.app.preview import preview
    from tpuctl.preflight.check import refusal

    session.sandbox = sandbox
    session.nothing_bills_yet = True
    if record := recipes.deployment_meant_by(recipe, session.context.store):
        session.sandbox = sandbox or record.sandbox
        requested = recipes.recall(record, overrides)
    else:
        requested = recipes.load(recipe, overrides, skip_checks)
    document, checks = preview(session, requested, skip_checks)
    session.conclude(document, _as_text(document, checks), refusal(checks))


def _as_text(document: dict[str, Any], checks: list["Check"]) -> str:
    where = (
        " These are the figures for Google Cloud; the sandbox costs nothing." if document["sandbox"] else ""
    )
    parts = []
    for request in document["requests"]:
        script = r'("startup-script"(?:,\s+"value")?: ")(?:[^"\\]|\\.)*'
        body = re.sub(script, r"\1(the watchdog; --json shows it)", json.dumps(request["body"], indent=2))
        heading = "Request" if request["round"] == 1 else "If that gets no TPU"
        heading = "The controller then requests each replica, like this one" if request.get("by") else heading
        parts.append(f"{heading}:\n{request['method']} {request['url']}\n{body}")
    if document["requests"]:
        parts.append("The zeros in the ids, and KEY, stand for what `up` makes at random.")
    for env, command in zip(document["environments"], document["commands"], strict=True):
        variables = "".join(f"{name}={shlex.quote(value)} " for name, value in env.items())
        parts.append(f"Server:\n{variables}{shlex.join(command)}")
    # Last, where it is still on the screen.
    head = f"Plan for {document['recipe']['name']}. Nothing has been created.{where}"
    parts += [paragraphs([head]), checklist(checks)]
    return "\n\n".join(parts)
