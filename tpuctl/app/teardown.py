"""Selecting what to delete, saving its logs, and handing it to `deployment.down`, the one teardown."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tpuctl import paths
from tpuctl.app.app import App
from tpuctl.cloud.provider import Resource
from tpuctl.deployment import down, export, gc
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import Helper
from tpuctl.deployment.failure import Timeouts, timeouts_after
from tpuctl.deployment.hosts import jobs, logs
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import firewall
from tpuctl.deployment.summary import Summary, summarise
from tpuctl.deployment.tpu import discovery
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.errors import InterruptError, TeardownError, TpuctlError, UsageError
from tpuctl.jobs.record import JobStore, started_by_this_process
from tpuctl.plan.placement import no_project
from tpuctl.state.record import Record


class Asker(Protocol):
    """Shows what is about to be deleted, and asks."""

    def confirm(self, deployments: list[Deployment]) -> None:
        """Raise unless the user agrees that these go, with the resources that their records have."""

    def require(self, question: str) -> None:
        """Raise unless the user agrees."""

    def agrees_to(self, others: list[Resource]) -> bool:
        """Whether TPUs that another machine has requested may go too."""


@dataclass(frozen=True)
class Selection:
    deployments: list[Deployment] = field(default_factory=list)
    read_errors: list[TeardownError] = field(default_factory=list)  # raised once the rest is deleted


def save_and_delete_one(
    deployment: Deployment, timeouts: Timeouts, logs_to: Path | None = None, is_its_maker: bool = True
) -> None:
    """Save the locked recipe and the logs, delete the deployment, and raise unless that is confirmed."""
    warn_of_jobs(deployment)
    try:
        who = "The program that made it" if is_its_maker else "A program on this machine"
        export.mark_and_save([deployment], f"{who} has ended it.", timeouts.log_seconds)
        if logs_to:
            with contextlib.suppress(OSError):
                shutil.copytree(deployment.folder / logs.FOLDER, logs_to, dirs_exist_ok=True)
    finally:
        down.down(deployment, patience=timeouts.patience, agree=lambda _: True)


def end_lease(deployment: Deployment, failure: TpuctlError | None, logs_to: Path | None = None) -> None:
    """Delete a deployment whose block has ended, unless another program's job is on it. Then raise."""
    timeouts = timeouts_after(failure)
    if others := _others_jobs(deployment, isinstance(failure, InterruptError), timeouts.log_seconds):
        with contextlib.suppress(TpuctlError), Hosts(deployment, timeout=timeouts.log_seconds) as hosts:
            hosts.head.agent.end_job("none", owns_tpu=True)  # so that their collection ends the TPU
        message = f"{deployment.record.name} is kept until {', '.join(others)} is collected."
        kept = TeardownError(message, billing=True)
        ownership_of(deployment).conclude(kept)
        raise kept
    save_and_delete_one(deployment, timeouts, logs_to)


def _others_jobs(deployment: Deployment, is_hurried: bool, seconds: float) -> list[str]:
    """Return the jobs of other programs on the VM. It is asked only if there can be any."""
    record = deployment.record
    if record.intent == "down" or not record.hosts:
        return []
    if not is_hurried:
        with contextlib.suppress(TpuctlError):
            deployment.refresh()  # which shows whether anyone has attached
    local = set(JobStore(paths.home()).uncollected_on(record.id)) - started_by_this_process
    on_the_vm = jobs.open_on(deployment, seconds) if local or deployment.record.is_shared else []
    return sorted(set(on_the_vm) - started_by_this_process)


def save_and_delete(app: App, selection: Selection, wait: bool, agree: down.Agree) -> dict[str, Path]:
    """Save and delete several deployments side by side. Return the folders of what was saved, by id."""
    saved = {}
    with contextlib.suppress(KeyboardInterrupt):  # it skips the logs, and not the deletion
        saved = export.mark_and_save(selection.deployments, "`down` was run on this machine.")
    delete = functools.partial(down.down, wait=wait, agree=agree)
    delete_each(app, selection.deployments, delete, selection.read_errors)
    names = {one.record.id: one.record.name for one in selection.deployments}
    for key, folder in saved.items():
        app.say(f"The locked recipe of {names[key]}, and any logs that could be read, are in {folder}")
    return saved


def delete_each(
    app: App,
    deployments: list[Deployment],
    delete: Callable[[Deployment], None] = down.down,
    read_errors: Sequence[TpuctlError] = (),
) -> None:
    """Delete each deployment, whatever becomes of the others, and then raise all failures as one."""
    failures = list(read_errors)
    if len(deployments) > 1:
        down.send_deletes(deployments)
    for deployment in deployments:
        app.sandbox = deployment.record.sandbox
        try:
            delete(deployment)
            _announce(deployment)
        except TpuctlError as error:
            failures.append(error)
            if isinstance(error.__cause__, KeyboardInterrupt):
                break
    app.current = None
    if failures:
        raise _as_one(failures)


def warn_of_jobs(deployment: Deployment, on_the_vm: Sequence[str] = ()) -> None:
    """Warn of this machine's uncollected jobs on a deployment, and of those `on_the_vm`."""
    record = deployment.record
    if names := list(dict.fromkeys([*JobStore(paths.home()).uncollected_on(record.id), *on_the_vm])):
        deployment.context.warn(
            f"What {', '.join(names)} has left on the VM of {record.name} is not collected."
        )


def select_and_confirm(
    app: App,
    name: str | None,
    project: str | None,
    zone: str | None,
    asker: Asker,
    *,
    everything: bool,
    forget: bool,
) -> Selection:
    """Return what `down` is about, once it is confirmed: by this machine's records, or else by labels."""
    store = app.context.store
    live = [r for r in store.live() if project in (None, r.project) and (r.sandbox or not app.sandbox)]
    known = store.named(name) if name else None
    _require_one_meaning([record for record in live if record.name == name and not record.partial])
    has_its_record = known and known in live and not known.partial
    if name and not (forget or has_its_record):
        return _adopt_from_cloud(app, name, known, project, zone, asker)
    if not (name or everything) and len(live) > 1:
        raise UsageError("There are several deployments.", f"Name one of: {', '.join(r.name for r in live)}.")
    if everything and not forget:
        live = [record for record in live if not _is_a_teammates(app, record)]
    records = [store.choose(name)] if name else live
    deployments = [app.work_on(record) for record in records]
    _confirm_until_unchanged(deployments, asker)
    read_errors = [] if name else [TeardownError(error.message, error.hint) for error in store.unreadable()]
    if not (deployments or read_errors):
        app.say("This machine has no record of a deployment. `tpuctl list` looks in the cloud.")
    return Selection(deployments, read_errors)


def _require_one_meaning(namesakes: list[Record]) -> None:
    if len(namesakes) > 1:
        listed = "".join(f"\n  {r.id}: {r.accelerator} in {r.zone}, {r.state}" for r in namesakes)
        raise UsageError(
            f"{len(namesakes)} deployments are called {namesakes[0].name}:{listed}",
            "Give the id in place of the name.",
        )


def _confirm_until_unchanged(deployments: list[Deployment], asker: Asker) -> None:
    """Ask again if a deployment has got another TPU while the user was being asked."""
    while True:
        shown = {attempt.resource_id for one in deployments for attempt in one.record.open_attempts}
        asker.confirm(deployments)
        if {attempt.resource_id for one in deployments for attempt in one.reload().open_attempts} <= shown:
            return


def forget(deployment: Deployment) -> Summary:
    """End the deployment's background processes and drop its record. Its TPU stays."""
    record = deployment.record
    context = deployment.context
    # The guardian would take SIGTERM for a failure, and clean up.
    Helper(deployment, "guardian").stop(gently=False)
    Helper(deployment, "reaper").stop(gently=False)
    Helper(deployment, "tunnel").stop()
    summary = summarise(deployment, "unknown")
    context.store.forget(record.id)
    if record.open_attempts and record.borrowed_tpu:
        context.warn(
            f"{record.borrowed_tpu} may still have the processes of {record.name}, its secrets "
            f"in ~/.tpuctl/{record.id}, and its SSH key, marked tpuctl-{record.id}. Remove them by hand."
        )
    elif record.open_attempts:
        later = f"To delete it later: tpuctl down {record.id} {record.target.flags} --force"
        if record.attached:  # `down` finds only the caller's own by their labels
            later = f"To use or delete it again, first run: tpuctl attach {record.id} {record.target.flags}"
        context.warn(f"{record.name} is forgotten, not deleted. {later}")
    return summary


def collect_garbage(
    app: App, project: str | None, all_owners: bool, asker: Asker | None, dry_run: bool
) -> gc.Sweep:
    """Show the leftovers, delete them unless it is a dry run, and return those that it was about."""
    if not (targets := app.wiring.targets(project, app.sandbox)):
        raise no_project()
    sweep = gc.find(app.context, targets, all_owners)
    for leftover in sweep.leftovers:
        app.sandbox = leftover.target.sandbox
        app.say(
            "\n  ".join([f"{leftover.name} ({leftover.id}): {leftover.reason}", *leftover.parts.values()])
        )
    if not sweep.leftovers and not sweep.unreachable:
        app.say("There is nothing to clean up.")
    if dry_run:
        return sweep
    if sweep.leftovers and asker:
        asker.require("Delete these?")
        sweep = gc.still_left(app.context, sweep, targets, all_owners)
    prepared = {left.id: gc.prepare(app.context, left) for left in sweep.leftovers}
    unread = f"Could not read {', '.join(sweep.unreachable)}, so what is there is unknown."
    read_errors = [TeardownError(unread, "Run this again later.")] if sweep.unreachable else []
    leftovers = {left.id: left for left in sweep.leftovers}
    deployments = list(filter(None, prepared.values()))
    delete_each(app, deployments, lambda one: gc.finish(one, leftovers[one.record.id]), read_errors)
    cleared = [one.record.id for one in deployments if not gc.was_spared(one, leftovers[one.record.id])]
    return gc.Sweep([leftovers[deployment_id] for deployment_id in cleared], sweep.unreachable)


def _adopt_from_cloud(
    app: App, name: str, known: Record | None, project: str | None, zone: str | None, asker: Asker
) -> Selection:
    """Find a deployment with no live record by its labels, ask, and record it as being deleted."""
    context = app.context
    target = (
        known.target if known and not (project or app.sandbox) else app.wiring.target(project, app.sandbox)
    )
    if not target:
        raise UsageError(f"There is no deployment called {name} on this machine.", no_project().hint)
    app.sandbox = target.sandbox
    ours = known if known and known.target == target else None
    # By id, since a namesake of one that this machine has deleted may be another CI job's.
    was_attached = bool(ours and ours.attached and ours.id == name)
    found, unread_error = discovery.find_own(context, target, ours.id if ours else name, zone, was_attached)
    if found:
        record = found.as_record(context)
        asker.confirm([Deployment(context, record)])
        return Selection(
            [discovery.adopt_for_deletion(context, record)], [unread_error] if unread_error else []
        )
    if ours and not ours.partial and not (unread_error and ours.may_live_on):  # confirmed absent
        deployment = app.work_on(ours)
        if ours.may_live_on:  # the listing has just shown otherwise
            down.note_what_may_live_on(deployment, [], is_named=True)
        return Selection([deployment])
    if unread_error:
        return Selection(read_errors=[unread_error])
    rules = firewall.ours_in(context, target, discovery.caller(context, target))
    if rules := [rule for rule in rules if name in (rule.labels[labels.NAME], rule.labels[labels.ID])]:
        asker.require(f"Only the firewall rule of {name} is left. Delete it?")
        here = {
            rule.labels[labels.ID]: rule
            for rule in rules
            if rule.labels.get(labels.PROJECT) == target.project
        }
        return Selection([discovery.adopt_rule(context, target, rule) for rule in here.values()])
    context.say(f"You have no deployment called {name} in project {target.project}.")
    return Selection()


def _is_a_teammates(app: App, record: Record) -> bool:
    is_attached = record.attached and record.intent == "up"
    if is_attached and record.owner != discovery.caller(app.context, record.target):
        app.warn(f"{record.name} is another account's, and is left. Name it to delete it.")
        return True
    return False


def _announce(deployment: Deployment) -> None:
    record = deployment.record
    if record.borrowed_tpu:
        deployment.context.say(ownership_of(deployment).describe_teardown())
    elif record.partial or record.intent == "up":
        return
    elif record.may_live_on:
        deployment.context.warn(record.may_live_on)
    elif record.state == "deleted":
        deployment.context.say(f"{record.name} is gone, and nothing of it is billing.")
    else:
        deployment.context.say(
            f"{record.name} is being deleted; `tpuctl down {record.id} --force` confirms it."
        )


def _as_one(failures: list[TpuctlError]) -> TpuctlError:
    worst = max(failures, key=lambda error: isinstance(error, TeardownError))
    for other in failures:
        if other is not worst:
            worst.message += f"\n{other.message}"
            worst.aftermath = " ".join(filter(None, [worst.aftermath, other.aftermath]))
            worst.billing = worst.billing or other.billing or None
    return worst
