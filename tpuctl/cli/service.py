"""`scale` and `rollback`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.state.service_report import Report

_Detach = Annotated[bool, typer.Option("--detach", help="Return at once. The controller carries on.")]


@with_session
def scale(
    session: Session,
    words: Annotated[
        list[str], typer.Argument(metavar="[NAME] N", help="A number of replicas, or a range such as 0-4.")
    ],
    detach: _Detach = False,
) -> None:
    """Set a service's number of replicas, or the range in which it follows the load."""
    from pydantic import ValidationError

    from tpuctl.recipe.service import Replicas
    from tpuctl.service import rollout

    example = "Examples: tpuctl scale my-service 3, or tpuctl scale my-service 0-4"
    if len(words) > 2:
        raise UsageError("Give one number or range.", example)
    try:
        replicas = Replicas.model_validate(words[-1])
    except ValidationError as error:
        raise UsageError(f"N: {error.errors()[0]['msg'].removeprefix('Value error, ')}.", example) from None
    deployment = session.deployment(words[0] if len(words) == 2 else None)
    _show(session, deployment, rollout.scale(deployment, replicas, detach), detach)


@with_session
def rollback(session: Session, name: options.Name = None, detach: _Detach = False) -> None:
    """Take a service back to the revision that served before, one replica at a time."""
    from tpuctl.service import rollout

    deployment = session.deployment(name)
    _show(session, deployment, rollout.roll_back(deployment, detach), detach)


def _show(session: Session, deployment: "Deployment", report: "Report", is_detached: bool) -> None:
    from tpuctl.deployment.summary import add_service, summarise

    summary = summarise(deployment)
    add_service(summary, deployment, report)
    if is_detached:
        session.say("The controller carries on. Follow it with: tpuctl status <id> --watch")
    else:
        session.say(f"{summary.name} has {report.ready} ready, of revision {report.serving}.")
    session.result(summary.to_json(), None)
