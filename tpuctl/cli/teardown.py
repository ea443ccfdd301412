"""`down`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options, prompts
from tpuctl.cli.session import Session, session
from tpuctl.errors import InterruptError, TpuctlError, UsageError

if TYPE_CHECKING:
    from tpuctl.lifecycle.deployment import Deployment
    from tpuctl.state.record import Record


def down(
    name: options.Name = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Do not ask.")] = False,
    no_wait: Annotated[
        bool, typer.Option("--async", help="Return once Google has accepted the delete.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Every deployment that this machine knows.")
    ] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Delete a deployment's TPU and all else that it made, and confirm that it is gone."""
    with session(as_json, verbose) as run:
        from tpuctl.lifecycle.status import summarise

        if everything and name:
            raise UsageError("Give a name or --all, not both.")
        live = run.context.store.live()
        records = live if everything or not (name or live) else [run.context.store.choose(name)]
        deployments = [run.work_on(record) for record in records]
        if not records:
            run.context.say("This machine has no record of a deployment, so there is nothing to delete.")
        elif not force:
            _confirm(run, [record for record in records if record.state != "deleted"])
        delete_all(run, deployments, wait=not no_wait)
        summaries = [summarise(deployment).to_json() for deployment in deployments]
        run.result({**(summaries[0] if summaries and not everything else {}), "deployments": summaries}, None)


def _confirm(run: Session, records: list["Record"]) -> None:
    if not records:
        return
    if not prompts.can_ask():
        raise UsageError("There is no terminal to ask on, so nothing was deleted.", "Add --force.")
    for record in records:
        run.progress.sandbox = record.sandbox
        run.context.say(f"{record.name}: {record.accelerator} in {record.zone}, project {record.project}")
    if not prompts.confirm("Delete, with everything on the VM?", default=False):
        raise TpuctlError("Nothing was deleted.")


def delete_all(run: Session, deployments: list["Deployment"], wait: bool) -> None:
    """A deployment that cannot be deleted does not keep the others billing."""
    from tpuctl.lifecycle import down as lifecycle

    failures: list[TpuctlError] = []
    if len(deployments) > 1:
        lifecycle.ask_once(deployments)
    for deployment in deployments:
        run.current, run.progress.sandbox = deployment, deployment.record.sandbox
        try:
            lifecycle.down(deployment, wait)
        except TpuctlError as error:
            failures.append(error)
            if isinstance(error.__cause__, KeyboardInterrupt | InterruptError):
                break
        else:
            done = deployment.record.state == "deleted"
            outcome = (
                "is gone, and nothing of it is billing"
                if done
                else "is being deleted; `tpuctl down` confirms it"
            )
            run.context.say(f"{deployment.record.name} {outcome}.")
    if failures:
        worst = max(failures, key=lambda error: error.exit_code == 7)
        for other in failures:
            if other is not worst:
                worst.message += f"\n{other.message}"
                worst.aftermath = " ".join(filter(None, [worst.aftermath, other.aftermath]))
                worst.billing = worst.billing or other.billing
        raise worst
