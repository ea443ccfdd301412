"""`extend` and `attach`."""

from typing import Annotated

import typer

from tpuctl import paths
from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import UsageError


@with_session
def extend(
    session: Session,
    words: Annotated[
        list[str], typer.Argument(metavar="[NAME] DURATION", help="How much to add, such as 2h.")
    ],
) -> None:
    """Move a deployment's deadline, and print the new one."""
    from tpuctl.app import extending
    from tpuctl.deployment.summary import summarise
    from tpuctl.recipe.values import parse_duration

    try:
        if len(words) > 2:
            raise ValueError("quote a duration that has a space")
        seconds = parse_duration(words[-1])
    except ValueError as error:
        raise UsageError(f"DURATION: {error}.", "Example: tpuctl extend 2h") from None
    deployment = session.deployment(words[0] if len(words) == 2 else None)
    extending.extend(deployment, seconds)
    summary = summarise(deployment)
    session.result(summary.to_json(), summary.expires_at)


@with_session
def attach(
    session: Session,
    name: Annotated[
        str, typer.Argument(help="The deployment's name or id, as `list --all-owners` shows it.")
    ],
    project: options.Project = None,
    zone: options.SearchZone = None,
    via: Annotated[str | None, typer.Option(help="As ssh.via. Default: that of your defaults.yaml.")] = None,
    sandbox: options.InSandbox = False,
) -> None:
    """Use a deployment that another machine or a teammate made."""
    from tpuctl.deployment import attach as attaching
    from tpuctl.deployment.status import status
    from tpuctl.plan.placement import no_project
    from tpuctl.recipe.loader import default_ssh

    known = session.context.store.named(name)
    target = known.target if known and not (project or sandbox) else session.wiring.target(project, sandbox)
    if not target:
        raise no_project()
    session.sandbox = target.sandbox
    summary = status(
        attaching.attach(session.context, target, name, zone, default_ssh(paths.defaults_file(), via))
    )
    next_command = "tunnel" if summary.models else "ssh"
    session.say(
        f"Attached to {summary.name}, which is {summary.state}. Try: tpuctl {next_command} {summary.id}"
    )
    session.result(summary.to_json(), None)
