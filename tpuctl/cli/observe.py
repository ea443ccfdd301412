"""`status`, `list`, `events` and `logs`."""

from collections import Counter
from typing import Annotated, Any

import typer

from tpuctl.cli import options
from tpuctl.cli.session import Session, with_session
from tpuctl.cli.status_text import age, service_tables, status_rows
from tpuctl.display import output
from tpuctl.display.text import folded_table, quoted, wrapped_table
from tpuctl.errors import as_error


@with_session
def status(
    session: Session,
    name: options.Name = None,
    live: Annotated[bool, typer.Option("--watch", "-w", help="A live view, with the server's load.")] = False,
    interval: Annotated[float, typer.Option(min=0.2, help="Seconds between the readings of --watch.")] = 2,
) -> None:
    """Show a deployment's state and its server's health."""
    from tpuctl.deployment.status import status as read_status

    if live:
        from tpuctl.cli.watch import watch

        session.refuse_json("--watch")
        try:
            watch(session, session.deployment(name), interval)
        except KeyboardInterrupt as interrupt:  # the usual way out
            raise typer.Exit(as_error(interrupt).exit_code) from None
        return
    deployment = session.deployment(name)
    summary = read_status(deployment)
    lines = [
        wrapped_table([[key, value] for key, value in status_rows(session, deployment, summary).items()])
    ]
    lines += [f"\n{text}" for text in service_tables(summary)]
    if found := summary.diagnosis:
        lines += ["", *quoted(found["log"]), *filter(None, [found["message"], found["hint"]])]
    session.result(summary.to_json(), "\n".join(lines))


@with_session
def list_deployments(
    session: Session,
    project: options.Project = None,
    sandbox: options.InSandbox = False,
    all_owners: options.AllOwners = False,
) -> None:
    """List your deployments, also those that this machine has no record of."""
    from tpuctl.deployment.core.deployment import Deployment
    from tpuctl.deployment.listing import list_all

    session.sandbox = sandbox
    for record in session.context.store.live():
        session.resume_recovery(Deployment(session.context, record))
    summaries, unreachable = list_all(session.context, session.wiring.targets(project, sandbox), all_owners)
    now = session.context.clock.now()
    rows = []
    for one in summaries:
        state = one.state if one.local else f"{one.detail} (not attached)"
        where = [one.zone or "-", f"{one.project} [sandbox]" if one.sandbox else one.project]
        tpus = one.accelerator if one.replicas is None else _replicas_in_words(one.replicas)
        rows.append([one.name, one.id, state, tpus, *where, age(one, now), one.url or "-"])
    if unreachable:
        session.warn(f"Could not read {', '.join(unreachable)}: what is there is unknown.")
    elif not rows:
        session.say("There are no deployments.")
    document = {"deployments": [summary.to_json() for summary in summaries], "unreachable": unreachable}
    heading = ["NAME", "ID", "STATE", "TPU", "ZONE", "PROJECT", "AGE", "URL"]
    session.result(document, folded_table([heading, *rows], at=4) if rows else None)


def _replicas_in_words(replicas: list[dict[str, Any]]) -> str:
    counts = Counter(replica["accelerator"] for replica in replicas)
    return f"service({','.join(f'{count}x{kind}' for kind, count in counts.items()) or 0})"


@with_session
def events(
    session: Session,
    name: Annotated[
        str | None, typer.Argument(help="A deployment's name or id. Default: all.", show_default=False)
    ] = None,
) -> None:
    """Show what has happened and why, also to a deployment that has ended."""
    from tpuctl.app.events import events as read_events

    found = read_events(session, name)
    rows = [["TIME", "NAME", "EVENT", "WHAT"]]
    for one in found:
        label = f"{one['name']} ({one['id']}){' [sandbox]' if one['sandbox'] else ''}"
        rows.append([one["time"], label, one["kind"], " ".join(one["reason"].split())])
    if not found:
        session.say("This machine knows of no events.")
    session.result({"events": found}, wrapped_table(rows) if found else None)


@with_session
def logs(
    session: Session,
    name: options.Name = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new lines.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Only the last lines.")] = None,
    step: Annotated[
        str | None,
        typer.Option(
            help="Whose log: server, install, weights, devices, setup-host, setup-runtime, ray, gateway. "
            "Of a service also: controller, access."
        ),
    ] = None,
    model: options.Model = None,
    worker: options.Worker = "0",
    replica: Annotated[
        str | None,
        typer.Option(help="Of a service: one replica's name or id, or `failed` for the last to fail."),
    ] = None,
) -> None:
    """Print the server's log, or that of the set-up step that failed or is running."""
    from tpuctl.app import reading_logs

    if follow:
        session.refuse_json("--follow")
    wanted = reading_logs.Wanted(
        step=step, model=model, worker=worker, replica=replica, tail=tail, follow=follow
    )
    with reading_logs.opened(session.deployment(name), wanted) as (found, lines):
        if session.as_json:
            session.result({"step": found, "lines": list(lines), "sandbox": session.sandbox}, None)
        for line in lines:
            output.out(line, flush=follow)
