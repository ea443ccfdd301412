"""The limits that hold with the laptop off: claiming a VM, its deadline, and who enforces it."""

import contextlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from tpuctl.agent.limits import (
    BUDGET_KEY,
    DEADLINE_KEY,
    PARTS_KEY,
    SETTINGS_KEY,
    Settings,
    deadline_in,
    settings_in,
)
from tpuctl.agent.messages import WatchdogReport
from tpuctl.clock import rfc3339, span
from tpuctl.cloud import addresses, firewall, hints
from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import Changes, Node, Ref, Resource
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.tpu import budget
from tpuctl.deployment.tpu.startup import startup_script
from tpuctl.errors import (
    AccessError,
    CloudError,
    InstallError,
    RecipeError,
    StateError,
    TpuctlError,
    UsageError,
)
from tpuctl.recipe.accelerators import region_of
from tpuctl.recipe.models import LONGEST_FLEX_START, LONGEST_RUN, Recipe
from tpuctl.state import deadlines, transitions
from tpuctl.state.record import Attempt, DeadlineChange, Record

EnforcedBy = Literal["google", "watchdog", "none", "unknown"]

_SETTLE_SECONDS = 1  # after a write, for one that another machine sent at the same moment


def run_duration(record: Record, recipe: Recipe, capacity: str, now: datetime) -> int | None:
    """Return the seconds after which Google is to delete the TPU, or None if it is to have no such limit.

    Flex-start must have one. A replacement gets what is left of the lifetime.
    """
    if record.service or record.replica_of:  # their deadlines must be able to move
        return LONGEST_FLEX_START if capacity == "flex-start" else None
    shortest = DIALECTS[recipe.tpu.api].shortest_runs.get(capacity)
    left = int((record.deadline - now).total_seconds()) if record.deadline else recipe.limits.lifetime
    longest = LONGEST_FLEX_START if capacity == "flex-start" else LONGEST_RUN
    if not shortest or (left is None and capacity != "flex-start"):
        return None
    return longest if left is None else min(max(left, shortest), longest)


def metadata_for(record: Record, attempt: Attempt, recipe: Recipe) -> dict[str, str]:
    settings: Settings = {
        "deployment": record.id,
        "resource": DIALECTS[attempt.api].resource_name(record.project, attempt.ref),
        "claim": recipe.limits.claim,
        "lifetime": recipe.limits.lifetime,
        "idle": recipe.limits.idle,
        "run_duration": attempt.run_duration,
        "ssh_user": recipe.ssh.user,
        "ssh_port": recipe.ssh.port,
    }
    deadline = {DEADLINE_KEY: str(rfc3339(record.deadline))} if record.deadline else {}
    changes = deadlines.as_metadata(record.deadline_changes)
    return {SETTINGS_KEY: json.dumps(settings), **deadline, **changes, **_parts_to_release(record, attempt)}


def _parts_to_release(record: Record, attempt: Attempt) -> dict[str, str]:
    """Return the metadata that has a controller delete its address and rules when it ends itself."""
    if not record.service:
        return {}
    name = labels.network_tag(record)
    rules = firewall.collection(record.network_parts[0])
    address = f"{addresses.collection(record.project, region_of(attempt.zone))}/{name}"
    return {PARTS_KEY: json.dumps([address, f"{rules}/{name}", f"{rules}/{labels.replica_tag(record.id)}"])}


def googles_deadline(node: Node) -> datetime | None:
    settings = settings_in(node.metadata)
    if not (settings and settings["run_duration"] and node.created_at):
        return None
    return node.created_at.replace(microsecond=0) + timedelta(seconds=settings["run_duration"])


def expires_at(node: Node) -> datetime | None:
    return min(filter(None, [deadline_in(node.metadata), googles_deadline(node)]), default=None)


def enforced_by(node: Node, watchdog: WatchdogReport | None) -> EnforcedBy:
    """Return who will end the TPU. `watchdog` is the VM's report, or None if it could not be asked."""
    settings = settings_in(node.metadata)
    deadline = deadline_in(node.metadata)
    googles = googles_deadline(node)
    if googles and googles == expires_at(node):
        return "google"
    if BUDGET_KEY in node.metadata and watchdog and not watchdog.get("knows_budgets") and not deadline:
        return "none"
    if not (
        deadline or BUDGET_KEY in node.metadata or (settings and (settings["lifetime"] or settings["idle"]))
    ):
        return "none"
    return _watchdog_verdict(watchdog) if watchdog else "unknown"


def require_reachable_deadline(record: Record, recipe: Recipe, now: datetime) -> None:
    lifetime = recipe.limits.lifetime
    changed = lifetime and lifetime != record.lifetime
    deadline = deadlines.after_new_lifetime(record.deadline, record.booted_at, record.lifetime, lifetime)
    if lifetime and changed and deadline and deadline <= now:
        raise RecipeError(
            f"{record.name} is older than {span(lifetime)}, so that lifetime would delete it at once.",
            f"Nothing was changed. Set a longer one, or end it with: tpuctl down {record.id} --force",
        )


def arm(deployment: Deployment, recipe: Recipe, before: Record | None, hosts: Hosts) -> None:
    """Claim the VM, check that it can delete itself, and put the limits in its metadata."""
    with deployment.step("limits", "Limits") as line:
        resource = deployment.require_tpu()
        attempt = deployment.record.attempt(resource.ref.id)
        wanted = metadata_for(deployment.record, attempt, recipe)
        resource_name = json.loads(wanted[SETTINGS_KEY])["resource"]
        watchdog = hosts.each(lambda vm: vm.agent.claim(startup_script(), resource_name))[0]
        if recipe.limits.budget and watchdog["running"] and not watchdog.get("knows_budgets"):
            raise RecipeError(
                "limits.budget cannot hold: an earlier tpuctl made this VM, whose watchdog knows no budgets.",
                "Its limits are as they were. Leave out the budget, or end this TPU and make another.",
            )
        node = _node(deployment, resource)
        first_boot = watchdog.get("first_boot")
        booted = datetime.fromtimestamp(int(first_boot), UTC) if first_boot else deployment.clock.now()
        deployment.apply(transitions.note_boot, booted)
        record = deployment.record
        changes = _new_limits(deployment, wanted[SETTINGS_KEY], before, node)
        armed = {**node.metadata, **changes(node.metadata)}
        deadline = deadline_in({DEADLINE_KEY: armed[DEADLINE_KEY] or ""})
        if deadline and deadline <= deployment.clock.now():
            raise CloudError(
                f"The lifetime of {record.name} ended at {rfc3339(deadline)}.",
                f"`tpuctl down {record.id} --force` and then `tpuctl up {record.id}` start a new one.",
            )
        line.changed = any(node.metadata.get(key) != value for key, value in armed.items())
        if line.changed:
            node = _write(deployment, resource, changes)
        deployment.apply(transitions.take_limits, node)
        deployment.apply(transitions.note_limits, expires_at(node) or deadline, enforced_by(node, watchdog))
        note_budget(deployment, node, watchdog)
        _require_enforcement(deployment, recipe, watchdog)
        googles = googles_deadline(node)
        wants_longer = (
            attempt.run_duration and (recipe.limits.lifetime or LONGEST_FLEX_START) > attempt.run_duration
        )
        if googles and wants_longer and not (record.recreations or record.replica_of):
            deployment.context.warn(
                f"Google still ends this TPU at {rfc3339(googles)}: that was fixed when it was made."
            )
        line.outcome = describe(deployment.record)


def note_budget(deployment: Deployment, node: Node, watchdog: WatchdogReport) -> None:
    """Record when one TPU will have spent its budget. A service's controller says that itself."""
    if not deployment.record.service:
        first_boot = watchdog.get("first_boot") if watchdog.get("knows_budgets") else None
        deployment.apply(transitions.note_budget, budget.ends_at(node.metadata, first_boot))


def describe(record: Record) -> str:
    idle = record.idle_limit
    parts = [
        record.deadline and f"at {rfc3339(record.deadline)}",
        idle and f"after {span(idle)} idle",
        record.budget and f"at ${record.budget:,.2f}",
    ]
    limits = " or ".join(str(part) for part in parts if part)
    return f"deleted {limits}, enforced by: {record.enforced_by}" if limits else "none"


def extend(deployment: Deployment, seconds: int) -> None:
    """Move the live node's deadline. It has moved only once it has been read back."""
    resource = deployment.require_tpu()
    node = _node(deployment, resource)
    record = deployment.record
    if not expires_at(node) and record.budget:
        raise UsageError(
            f"{record.name} has no deadline to move. It ends at its budget of ${record.budget:,.2f}.",
            f"Raise that with: tpuctl up {record.id} --set limits.budget=DOLLARS",
        )
    if not expires_at(node):
        age = deployment.clock.now() - (record.booted_at or record.created_at)
        lifetime = span(age.total_seconds() + seconds)
        raise UsageError(
            f"{record.name} has no deadline to move.",
            f"A lifetime from its start sets one: tpuctl up {record.id} --set limits.lifetime={lifetime}",
        )
    by = _account(deployment)
    googles = googles_deadline(node)
    change: DeadlineChange | None = None

    def extended(held: Mapping[str, str]) -> dict[str, str]:
        nonlocal change
        if not change:  # from the latest deadline. A later try only makes sure that this one holds
            now = deployment.clock.now().replace(microsecond=0)
            repaired = {**held, **_repaired(record, held)}
            until = max(deadline_in(repaired) or googles or now, now) + timedelta(seconds=seconds)
            if googles and until > googles:
                raise UsageError(
                    f"Google ends this TPU at {rfc3339(googles)}, and that cannot be moved.",
                    "Start a new deployment with a longer limits.lifetime.",
                )
            settings = settings_in(repaired)
            lifetime = settings["lifetime"] if settings else None
            change = deadlines.change("extended", deployment.clock.now(), by, until, lifetime)
        return _with_change(record, held, change)

    deployment.provider.change_metadata(resource.ref, extended)
    deployment.clock.sleep(_SETTLE_SECONDS)
    node = deployment.provider.change_metadata(resource.ref, extended)
    assert change
    try:
        deployment.apply(transitions.note_extension, change, deadline_in(node.metadata))
    except StateError as error:  # it has moved, so running this again would move it twice
        transitions.note_extension(deployment.record, change, deadline_in(node.metadata))
        deployment.context.warn(
            "The deadline has moved, but the record does not show it. Until it does, a TPU that replaces "
            f"a preempted one may get the earlier deadline. {error.message}"
        )


def renew_lease(deployment: Deployment, until: datetime) -> None:
    """Move a replica's deadline. Only its controller writes that, so no move can be lost."""
    if attempt := deployment.record.current:
        deployment.provider.change_metadata(attempt.ref, lambda _: {DEADLINE_KEY: rfc3339(until)})
        deployment.apply(transitions.note_limits, until, deployment.record.enforced_by)


def sync(deployment: Deployment, ref: Ref, node: Node) -> Node:
    """Restore a move of the deadline that the node has lost, and take its limits into the record."""
    record = deployment.record
    if (lost := deadlines.undone(record.deadline_changes, node.metadata)) and not record.loss:
        try:
            node = deployment.provider.change_metadata(ref, lambda held: _repaired(record, held))
            deployment.context.say(
                f"Another write had undone the deadline of {rfc3339(lost.until)}. It is back."
            )
        except TpuctlError as error:
            deployment.context.warn(f"The deadline of {rfc3339(lost.until)} was undone. {error.message}")
    if not record.awaits_guardian:  # to apply limits that are newer than the node's
        deployment.apply(transitions.take_limits, node)
    return node


def _repaired(record: Record, held: Mapping[str, str]) -> dict[str, str]:
    lost = deadlines.undone(record.deadline_changes, held)
    return _with_change(record, held, lost) if lost else {}


def _with_change(record: Record, held: Mapping[str, str], change: DeadlineChange) -> dict[str, str]:
    """Return the metadata to set so that a move of the deadline holds, unless a later one has replaced it."""
    known = deadlines.merged(record.deadline_changes, [change])
    changes = deadlines.as_metadata(deadlines.merged(known, deadlines.changes_in(held)))
    promised = deadlines.undone(known, held) if DEADLINE_KEY in held else change
    if promised and (settings := settings_in(held)):
        changes[DEADLINE_KEY] = str(rfc3339(promised.until))
        changes[SETTINGS_KEY] = json.dumps({**settings, "lifetime": promised.lifetime})
    return changes


def _account(deployment: Deployment) -> str | None:
    with contextlib.suppress(TpuctlError):
        return deployment.provider.account()
    return None


def _node(deployment: Deployment, resource: Resource) -> Node:
    if not resource.node:
        raise CloudError(
            f"There is no VM yet: the TPU is {resource.detail}.",
            f"`tpuctl status {deployment.record.id}` shows how far it is.",
        )
    return resource.node


def _new_limits(deployment: Deployment, wanted_settings: str, before: Record | None, node: Node) -> Changes:
    """Return the function that puts the recipe's limits into the latest metadata.

    A limit that this command was not told to change stays as the node has it.
    """
    record = deployment.record
    wanted = json.loads(wanted_settings)
    googles = googles_deadline(node)
    earlier = {}
    if before and record.was_ready_in(before):
        earlier = {"lifetime": before.lifetime, "idle": before.idle_limit}
    change = deadlines.change("set", deployment.clock.now(), _account(deployment), None, wanted["lifetime"])

    def changes(held: Mapping[str, str]) -> dict[str, str | None]:
        found: dict[str, str | None] = {**_repaired(record, held)}
        held = {**held, **_repaired(record, held)}
        old: Mapping[str, Any] = settings_in(held) or wanted
        settings = wanted | {limit: old[limit] for limit, value in earlier.items() if value == wanted[limit]}
        deadline = deadline_in(held)
        if settings["lifetime"] != old["lifetime"] or not deadline:
            deadline = deadlines.after_new_lifetime(
                deadline, record.booted_at, old["lifetime"], settings["lifetime"]
            )
        deadline = deadline and min(deadline, googles or deadline)
        if settings["lifetime"] != old["lifetime"]:
            change.until = deadline
            found |= deadlines.as_metadata(deadlines.merged(deadlines.changes_in(held), [change]))
        if record.current and (record.budget or BUDGET_KEY in held):
            found |= {
                BUDGET_KEY: None,
                **budget.as_metadata(deployment.context, record, record.current, held),
            }
        return found | {SETTINGS_KEY: json.dumps(settings), DEADLINE_KEY: rfc3339(deadline)}

    return changes


def _write(deployment: Deployment, resource: Resource, changes: Changes) -> Node:
    node = _node(deployment, resource)
    try:
        return deployment.provider.change_metadata(resource.ref, changes)
    except TpuctlError as error:
        deployment.require_tpu()
        wanted = changes(node.metadata)
        if any(node.metadata.get(key) != wanted.get(key) for key in (SETTINGS_KEY, BUDGET_KEY)):
            raise
        # The watchdog has the lifetime already, and counts it from boot.
        deployment.context.warn(
            f"The deadline is not in the node's metadata, so `gc` cannot see it. {error.message}"
        )
        return node


def _watchdog_verdict(watchdog: WatchdogReport) -> EnforcedBy:
    if not watchdog["running"] or watchdog.get("may_delete") is False:
        return "none"
    return "watchdog" if watchdog.get("may_delete") and not watchdog.get("problem") else "unknown"


def _require_enforcement(deployment: Deployment, recipe: Recipe, watchdog: WatchdogReport) -> None:
    record = deployment.record
    verdict = _watchdog_verdict(watchdog)
    # A replacement's run duration starts after its wait, so Google ends it late, but does end it.
    by_google = record.enforced_by == "google" or (
        record.recreations and record.current and record.current.run_duration
    )
    needs_the_vm = recipe.limits.idle or recipe.limits.budget or (recipe.limits.lifetime and not by_google)
    if verdict == "watchdog" or not needs_the_vm:
        return
    if verdict == "unknown":
        deployment.context.warn("Could not check that the VM may delete itself, so its limits may not hold.")
        return
    error: TpuctlError = InstallError("The watchdog that enforces the limits does not start on the VM.")
    if watchdog["running"]:
        error = _may_not_delete(record, recipe, watchdog)
    error.hint = "\n".join(filter(None, [error.hint, "To go on without: --set limits.enforce=best-effort"]))
    if recipe.limits.enforce == "strict":
        raise error
    deployment.context.warn(error.message)


def _may_not_delete(record: Record, recipe: Recipe, watchdog: WatchdogReport) -> AccessError:
    """Return the error for a VM whose trial delete was refused. A role is blamed only if Google does."""
    dialect = DIALECTS[recipe.tpu.api]
    account = watchdog.get("account")
    refusal = watchdog.get("refusal")
    if not account:
        return AccessError(
            "The limits cannot hold: the VM has no service account.", "Set tpu.service_account."
        )
    message = f"The limits cannot hold: the VM's service account ({account}) may not delete its TPU."
    message += f" Google says: {refusal}" if refusal else f" It needs {dialect.delete_permission}."
    hint = hints.for_refused_self_delete(refusal, record.project, account, dialect.delete_role)
    return AccessError(message, hint)
