"""`up`, `restart` and `stop`."""

import functools
import termios
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuctl.cli import options, planning, prompts
from tpuctl.cli.expose import show_exposure
from tpuctl.cli.session import Session, with_session
from tpuctl.display.text import phase_times
from tpuctl.errors import TpuctlError, UsageError

if TYPE_CHECKING:
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.deployment.failure import Verdict
    from tpuctl.state.record import Phase

_SILENCE_SECONDS = 30 * 60


class OnFailure(StrEnum):
    ask = "ask"
    delete = "delete"
    keep = "keep"


@with_session
def up(
    session: Session,
    recipe: options.RecipeOrName,
    name: options.NewName = None,
    project: options.Project = None,
    zone: options.Zone = None,
    sets: options.Sets = None,
    sandbox: options.InSandbox = False,
    run_setup: options.RunSetup = False,
    no_tunnel: Annotated[bool, typer.Option("--no-tunnel", help="Start no tunnel.")] = False,
    local_port: options.LocalPort = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once queued, and carry on in the background.")
    ] = False,
    on_failure: Annotated[
        OnFailure | None,
        typer.Option(help="For a TPU that has never been ready. Default: ask on a terminal, else delete."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="The same as `tpuctl plan`.")] = False,
    skip_checks: options.SkipChecks = False,
) -> None:
    """Get a TPU, serve the recipe's model, and print the URL. Run it again to resume or apply changes."""
    from tpuctl.app import recipes
    from tpuctl.app import up as use_case
    from tpuctl.deployment.summary import summarise
    from tpuctl.recipe.loader import Overrides

    overrides = Overrides(sets or [], name, project, zone)
    if dry_run:
        planning.show_plan(session, recipe, overrides, sandbox, skip_checks)
        return
    session.sandbox = sandbox
    # Until the recipe is loaded, any recorded deployment may be the one that is meant.
    session.nothing_bills_yet = not (session.context.store.live() or session.context.store.unreadable())
    if run_setup and not sandbox:
        raise UsageError("--run-setup is for the sandbox. On a real TPU a recipe's commands always run.")
    if no_tunnel and local_port:
        raise UsageError("--no-tunnel and --local-port contradict each other.", "Leave one of them out.")
    asks = on_failure in (None, OnFailure.ask) and prompts.can_ask()
    chosen = use_case.Options(
        on_failure="keep" if on_failure is OnFailure.keep else "delete",
        ask=functools.partial(_ask_whether_to_delete, session) if asks else None,
        with_tunnel=not no_tunnel,
        local_port=local_port,
        detach=detach,
    )
    if record := recipes.deployment_meant_by(recipe, session.context.store):
        session.sandbox = sandbox or record.sandbox
        deployment, phases = use_case.up_again(session, record, overrides, chosen, skip_checks, run_setup)
    else:
        requested = recipes.load(recipe, overrides, skip_checks)
        deployment, phases = use_case.up(session, requested, chosen, skip_checks, run_setup)
    if not detach:
        _show_ready(session, deployment, phases)
        return
    session.say(f"Carrying on in the background. Follow it with: tpuctl status {deployment.record.id}")
    _show_result(session, deployment, summarise(deployment).to_json(), None)


@with_session
def restart(
    session: Session,
    name: options.Name = None,
    sets: options.Sets = None,
    skip_checks: options.SkipChecks = False,
    drain: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long requests under way may take. Default: 2m. 0 cuts them."
        ),
    ] = None,
) -> None:
    """Start the server anew on the same TPU, or replace a service's replicas, with any --set changes."""
    from tpuctl.app import up as use_case
    from tpuctl.recipe.values import parse_patience

    try:
        seconds = None if drain is None else parse_patience(drain)
    except ValueError as error:
        raise UsageError(f"--drain: {error}.") from None
    deployment = session.deployment(name)
    _show_ready(session, deployment, use_case.restart(session, deployment, sets or [], skip_checks, seconds))


@with_session
def stop(session: Session, name: options.Name = None) -> None:
    """Stop the server and keep the TPU, which goes on billing."""
    from tpuctl.deployment.serving.serve import stop_servers
    from tpuctl.deployment.summary import summarise

    deployment = session.deployment(name)
    stop_servers(deployment)
    session.say(
        "The TPU is still billing. `tpuctl restart <id>` serves again, "
        "and `tpuctl down <id> --force` deletes it."
    )
    session.result(summarise(deployment).to_json(), None)


def _ask_whether_to_delete(session: Session, deployment: "Deployment", error: TpuctlError) -> "Verdict":
    session.show(error)
    if deployment.record.borrowed_tpu:  # keeping it costs nothing extra, and `up` resumes
        return "keep"
    kept = "the service, it bills and tries again" if deployment.record.service else "the TPU, it bills"
    session.say(f"If you keep {kept}, and `tpuctl up <id>` resumes on it. 30 minutes' silence deletes it.")
    try:
        prompts.discard_typed_ahead()
        delete = prompts.confirm(f"Delete {deployment.record.name}?", default=True, timeout=_SILENCE_SECONDS)
    except (KeyboardInterrupt, OSError, termios.error):  # nobody is left to answer
        delete = True
    return "delete" if delete else "keep"


def _show_ready(session: Session, deployment: "Deployment", phases: list["Phase"]) -> None:
    from tpuctl.deployment.serving import clients
    from tpuctl.deployment.status import status
    from tpuctl.deployment.summary import summarise

    record = deployment.record
    summary = status(deployment) if record.service else summarise(deployment)
    advice = f"Try: tpuctl ssh {record.id}"
    if record.servers:
        summary.healthy = summary.healthy if record.service else True
        advice = f"Try: tpuctl {'chat' if summary.url else 'tunnel'} {record.id}"
        if summary.url and (route := clients.pooling_route(record)):
            advice = f"It generates no text. POST to {summary.url.removesuffix('/v1')}{route}"
    if phases:
        session.say(phase_times(phases))
    session.say(f"{record.name} is ready. {advice}")
    if record.borrowed_tpu:
        session.say(f"`tpuctl down {record.id} --force` takes tpuctl off the TPU, and never deletes it.")
    elif record.enforced_by == "none":
        unlimited = (
            "No limit holds"
            if record.deadline or record.idle_limit or record.budget
            else "It has no time limit"
        )
        session.say(f"{unlimited}, so it is deleted only by: tpuctl down {record.id} --force")
    document = {**summary.to_json(), "phases": [phase.model_dump(mode="json") for phase in phases]}
    _show_result(session, deployment, document, summary.url)


def _show_result(
    session: Session, deployment: "Deployment", document: dict[str, Any], url: str | None
) -> None:
    """Print the tunnel's URL or, for a service that has just been exposed, what its clients need."""
    if session.new_api_key:
        show_exposure(session, deployment, document, session.new_api_key)
    else:
        session.result(document, url)
