"""`down` and `gc`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tpuctl.cli import options, prompts
from tpuctl.cli.session import Session, with_session
from tpuctl.errors import DeclinedError, UsageError

if TYPE_CHECKING:
    from tpuctl.cloud.provider import Resource
    from tpuctl.deployment.core.deployment import Deployment

_JOBS_SECONDS = 5


@with_session
def down(
    session: Session,
    name: options.Name = None,
    force: options.Force = False,
    no_wait: Annotated[
        bool, typer.Option("--async", help="Return once Google has accepted the delete.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Every deployment that this machine knows.")
    ] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Drop only the record. The TPU goes on billing.")
    ] = False,
    project: options.Project = None,
    zone: options.SearchZone = None,
    sandbox: options.InSandbox = False,
) -> None:
    """Delete a deployment's TPU and all else that it made, and confirm that it is gone."""
    from tpuctl.app import teardown
    from tpuctl.deployment.summary import summarise

    if everything and name:
        raise UsageError("Give a name or --all, not both.")
    session.sandbox = sandbox
    asker = _Asker(session, force, forget)
    chosen = teardown.select_and_confirm(
        session, name, project, zone, asker, everything=everything, forget=forget
    )
    if forget:
        summaries = [teardown.forget(deployment).to_json() for deployment in chosen.deployments]
    else:
        saved = teardown.save_and_delete(session, chosen, wait=not no_wait, agree=asker.agrees_to)
        summaries = [
            {
                **summarise(one).to_json(),
                "saved": str(saved.get(one.record.id, "")) or None,
                "spent": _total(session, one),
            }
            for one in chosen.deployments
        ]
    session.result({**(summaries[0] if summaries and not everything else {}), "deployments": summaries}, None)


def _total(session: Session, deployment: "Deployment") -> float | None:
    """Say and return what it has cost in all. In the sandbox, that is nothing."""
    from tpuctl.deployment.summary import list_price_so_far

    record = deployment.record
    dollars = list_price_so_far(deployment)
    if dollars is not None and record.booted_at:
        cost = "would have cost" if record.sandbox else "has cost"
        session.say(f"{record.name} {cost} about ${dollars:,.2f} in all, at list prices.")
    return 0 if record.sandbox else dollars


@with_session
def gc(
    session: Session,
    force: options.Force = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
    project: options.Project = None,
    sandbox: options.InSandbox = False,
    all_owners: options.AllOwners = False,
) -> None:
    """Show, then delete, dead requests (they hold quota) and expired deployments."""
    from tpuctl.app import teardown

    session.sandbox = sandbox
    asker = None if force else _Asker(session, force=False, forget=False)
    sweep = teardown.collect_garbage(session, project, all_owners, asker, dry_run)
    leftovers = [
        {"name": left.name, "id": left.id, "reason": left.reason, "resources": list(left.parts)}
        for left in sweep.leftovers
    ]
    session.result({"leftovers": leftovers, "deleted": not dry_run, "unreachable": sweep.unreachable}, None)


class _Asker:
    def __init__(self, session: Session, force: bool, forget: bool) -> None:
        self._session = session
        self._force = force
        self._forget = forget

    def confirm(self, deployments: list["Deployment"]) -> None:
        jobs = self._jobs_on(deployments)
        self._show_and_ask(deployments, jobs)
        # One may have started while the user was asked.
        while set().union(*(latest := self._jobs_on(deployments))) - set().union(*jobs):
            jobs = latest
            self._show_and_ask(deployments, jobs)

    def _jobs_on(self, deployments: list["Deployment"]) -> list[list[str]]:
        """Ask each VM for the jobs of all machines, if the user is going to be asked."""
        from tpuctl.deployment.hosts import jobs

        is_asked = not (self._force or self._forget) and prompts.can_ask()
        return [jobs.open_on(one, _JOBS_SECONDS) if is_asked else [] for one in deployments]

    def _show_and_ask(self, deployments: list["Deployment"], jobs: list[list[str]]) -> None:
        from tpuctl.app.teardown import warn_of_jobs

        for deployment, on_its_vm in zip(deployments, jobs, strict=True):
            record = deployment.record
            warn_of_jobs(deployment, on_its_vm)
            if not self._force:
                places = [f"{attempt.resource_id} in {attempt.zone}" for attempt in record.open_attempts]
                if record.service:
                    places.append("every replica, the reserved address, the keys and the firewall rules")
                heading = f"{record.name} ({record.id}): {record.accelerator}, project {record.project}"
                deployment.context.say("\n  ".join([heading, *places]))
        if not deployments:
            return
        if self._forget:
            self.require("Drop the record, and leave the TPU billing?")
        elif all(deployment.record.borrowed_tpu for deployment in deployments):
            self.require("Stop the servers, and leave the TPU?")
        else:
            self.require("Delete, with everything on the VM?")

    def require(self, question: str) -> None:
        if not self._force:
            _ask(question)

    def agrees_to(self, others: list["Resource"]) -> bool:
        places = [f"{one.ref.id} in {one.ref.zone}, {one.detail}" for one in others]
        self._session.say("\n  ".join(["Another machine has requested this for it:", *places]))
        self._session.progress.pause()
        return self._force or prompts.confirm("Delete that too?", default=False)


def _ask(question: str) -> None:
    if not prompts.can_ask():
        raise UsageError("There is no terminal to ask on, so nothing was deleted.", "Add --force.")
    if not prompts.confirm(question, default=False):
        raise DeclinedError("Nothing was deleted.")
