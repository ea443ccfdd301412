"""Every change that is made to a deployment's record, each under its name.

They do no I/O. `Deployment.apply` runs one on the latest record, under its lock, and saves the result.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from tpuctl.agent.limits import deadline_in, settings_in
from tpuctl.cloud.provider import Node, Resource, ResourceState, Rule
from tpuctl.preflight.model_facts import ModelFacts
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import name_of
from tpuctl.state import deadlines
from tpuctl.state.record import (
    APPLIED_FIELDS,
    AddressRecord,
    Attempt,
    Condition,
    DeadlineChange,
    End,
    Exposure,
    HostRecord,
    ImportedKey,
    Incident,
    LoginMethod,
    Phase,
    Pin,
    Record,
    ReplicaUsage,
    RuleRecord,
    Search,
    ServerRecord,
    ServiceParts,
    State,
    Usage,
    Withdrawal,
)
from tpuctl.state.service_report import Report

_INCIDENTS_KEPT = 200
_DECISIONS_KEPT = 1000  # more than a controller keeps, or one that was dropped would come back as new
_FREE_TPU_FIELDS = ("race", "on_preempt", "zones", "capacity")  # they can change on a TPU that exists

# The deployment as a whole


def set_state(record: Record, state: State, now: datetime) -> None:
    """Set the state, unless the deployment is being deleted. A TPU that was ready stays marked so."""
    if record.intent == "up":
        record.state = state
    if state == "ready":
        record.ready_at = record.ready_at or now
        for attempt in record.wanted:
            attempt.was_ready = True
            attempt.ready_at = attempt.ready_at or now
        record.recovering = False
        record.unready_replacements = 0


def begin_deletion(record: Record, reason: str | None = None) -> None:
    """From here on nothing is created, and any later command finishes the deletion."""
    if record.intent == "up":
        record.deletion_reason = reason
        for attempt in record.open_attempts:
            attempt.only_if = None
    record.intent = "down"
    if record.state != "deleted":
        record.state = "deleting"


def begin_deletion_if_empty(record: Record, reason: str) -> None:
    if not record.open_attempts:
        begin_deletion(record, reason)


def note_may_live_on(record: Record, why: str | None, leaves_the_rule: bool) -> None:
    record.may_live_on = why
    if leaves_the_rule:
        record.rule = None


def end_deletion(record: Record, now: datetime) -> None:
    """Mark the deployment as deleted, if nothing of it is left in the cloud."""
    if not record.has_anything_left:
        record.state = "deleted"
        record.deleted_at = record.deleted_at or now


def note_error(record: Record, message: str) -> None:
    record.last_error = message


def note_incidents(record: Record, incidents: Sequence[Incident]) -> None:
    known = {incident.key for incident in record.incidents}
    new = [incident for incident in incidents if incident.key not in known]
    record.incidents = [*record.incidents, *new][-(_DECISIONS_KEPT if record.service else _INCIDENTS_KEPT) :]


def note_service_report(record: Record, report: Report) -> None:
    """Keep its events and its replicas' hours, which are lost with the controller."""
    note_incidents(record, report.events)
    note_budget(record, report.budget_ends_at)
    if record.service and record.hosts and report.seen_at:
        running = [
            Usage(accelerator=one.accelerator, zone=one.zone, capacity=one.capacity)
            for one in report.replicas
            if one.state not in ("queued", "provisioning", "deleting")
        ]
        usage = ReplicaUsage(seen_at=report.seen_at, counted=report.usage, running=running)
        record.service.usage[record.hosts[0].resource_id] = usage


def note_use(record: Record, at: datetime) -> None:
    record.used_at = at


def set_awaits_guardian(record: Record, awaits: bool) -> None:
    record.awaits_guardian = awaits


def add_startup_phases(record: Record, phases: Sequence[Phase]) -> None:
    if not record.tpu_was_ready:
        record.startup += phases


def set_local_port(record: Record, port: int) -> None:
    record.local_port = port


# Requests for a TPU


def begin_search(record: Record, now: datetime) -> None:
    """Start the clock of limits.queue, unless a search is under way."""
    if not (record.search and record.wanted):
        record.search = Search(started_at=now, first=len(record.resources))


def add_requests(record: Record, attempts: Sequence[Attempt]) -> None:
    if record.intent == "up":
        record.resources += attempts
        record.state = "queued"


def note_sending(record: Record, resource_id: str, now: datetime) -> None:
    if record.intent == "up":
        record.attempt(resource_id).sent_at = now


def note_not_sent(record: Record, resource_id: str, earlier_sending: datetime | None) -> None:
    record.attempt(resource_id).sent_at = earlier_sending


def settle_request(record: Record, resource_id: str, outcome: Literal["created", "gone"]) -> None:
    attempt = record.attempt(resource_id)
    if attempt.outcome == "pending":
        attempt.outcome = outcome


def note_resource(record: Record, resource: Resource) -> None:
    """Take in what Google says of one request: that it exists, how it ended, its hosts and deadline."""
    settle_request(record, resource.ref.id, "created")
    if resource.node and resource.state is ResourceState.ACTIVE:
        _note_grant(record, record.attempt(resource.ref.id), resource.node)
    if record.wanted != [record.attempt(resource.ref.id)]:  # withdrawn, or in a race that is still open
        return
    if record.intent == "up" and resource.is_dead and resource.state is not ResourceState.ENDING:
        record.state = "preempted" if resource.state is ResourceState.PREEMPTED else "failed"
    if not resource.node:
        return
    settings = settings_in(resource.node.metadata)
    if settings and settings["lifetime"] == record.lifetime:
        _note_deadline(record, resource.node)
    if resource.state is not ResourceState.ACTIVE:
        return
    keys = {(host.node_uid, host.worker): host.host_key for host in record.hosts}
    record.hosts = [
        HostRecord(
            resource_id=resource.ref.id,
            node_uid=resource.node.uid,
            worker=worker,
            address=host.address,
            internal_address=host.internal_address,
            is_public=host.is_public,
            port=host.ssh_port or record.ssh_port,
            host_key=keys.get((resource.node.uid, worker)),
        )
        for worker, host in enumerate(resource.node.hosts)
    ]


def _note_grant(record: Record, attempt: Attempt, node: Node) -> None:
    if not attempt.was_granted and record.recovering:
        record.unready_replacements += 1
    attempt.granted_at = attempt.granted_at or node.created_at or attempt.sent_at
    if not attempt.delete_sent:  # a stopped instance can be started again
        attempt.end = None
    keys = node.metadata.get("ssh-keys", "").splitlines()
    record.is_shared |= any(key.endswith(f" tpuctl-{record.id}") for key in keys)  # as `attach` adds it


def _note_deadline(record: Record, node: Node) -> None:
    """Take the node's deadline, since another machine may have moved it and a replacement must know."""
    lost = deadlines.undone(record.deadline_changes, node.metadata)
    record.deadline = lost.until if lost else deadline_in(node.metadata) or record.deadline
    record.deadline_changes = deadlines.merged(record.deadline_changes, deadlines.changes_in(node.metadata))


def note_end(record: Record, resource_id: str, end: End) -> None:
    """Keep the first reason that is learnt. A TPU that someone has taken away is not brought back."""
    attempt = record.attempt(resource_id)
    if attempt.end:
        return
    was_seen_late = end.kind in ("preempted", "failed") and record.deadline_has_passed(end.at)
    attempt.end = end.model_copy(update={"billed_until": record.deadline}) if was_seen_late else end
    if (
        end.kind in ("removed", "idle", "lifetime", "budget")
        and not attempt.withdrawn
        and record.intent == "up"
    ):
        record.recovering = False


def note_cleared_away(record: Record, resource_id: str) -> None:
    """Another machine has deleted a preempted TPU's request, perhaps with `down`. So it is not replaced."""
    note_gone(record, resource_id)
    record.recovering = False
    record.is_shared = True


def note_delete_sent(record: Record, resource_id: str, now: datetime) -> None:
    record.attempt(resource_id).delete_sent = True
    reason = record.deletion_reason if record.intent == "down" else None
    note_end(record, resource_id, End(at=now, kind="deleted", reason=reason or "tpuctl gave it up."))


def note_successor(record: Record, resource_id: str | None) -> None:
    """Leave the recovery to the machine that has requested this TPU."""
    record.successor = resource_id
    if resource_id:
        record.is_shared = True
        record.recovering = False


def add_found(record: Record, attempts: Sequence[Attempt]) -> None:
    """Record resources that exist already, in place of any that were thought gone under their ids."""
    still_open = [attempt.resource_id for attempt in record.open_attempts]
    new = {attempt.resource_id: attempt for attempt in attempts if attempt.resource_id not in still_open}
    record.resources = [*(old for old in record.resources if old.resource_id not in new), *new.values()]


def withdraw(record: Record, resource_id: str, why: Withdrawal) -> None:
    """Mark a request for deletion, while the deployment goes on."""
    record.attempt(resource_id).withdrawn = why
    forget_hosts(record, resource_id)


def withdraw_keeping_hosts(
    record: Record, resource_ids: Sequence[str] | None = None, only_if: Condition | None = None
) -> None:
    """Mark these requests, or all, for deletion. Their hosts stay known, so that logs can be saved."""
    for attempt in record.wanted:
        if resource_ids is None or attempt.resource_id in resource_ids:
            attempt.withdrawn = "failed"
            attempt.only_if = only_if


def give_up_leftovers(
    record: Record, found: Sequence[Attempt], resource_ids: Sequence[str], only_if: Condition | None
) -> None:
    """Mark what `gc` has listed for deletion, also where another machine requested it."""
    if record.intent == "up":
        add_found(record, found)
        withdraw_keeping_hosts(record, resource_ids, only_if)


def reinstate(record: Record, resource_id: str) -> None:
    attempt = record.attempt(resource_id)
    attempt.withdrawn = attempt.only_if = attempt.end = None


def spare(record: Record, resource_id: str) -> None:
    """Take back a deletion whose condition no longer holds."""
    if record.intent == "up":
        reinstate(record, resource_id)
    else:  # then it is not this record's any more
        record.resources = [attempt for attempt in record.resources if attempt.resource_id != resource_id]
        forget_hosts(record, resource_id)


def note_gone(record: Record, resource_id: str) -> None:
    record.attempt(resource_id).outcome = "gone"
    forget_hosts(record, resource_id)


def note_left(record: Record, resource_id: str) -> None:
    record.attempt(resource_id).was_left = True


def begin_recovery(record: Record) -> None:
    """From here on a TPU is requested again and again, until one is ready."""
    record.recovering = True


def end_recovery(record: Record) -> None:
    record.recovering = False


def give_up_recovery(record: Record) -> None:
    """Mark a replacement that nothing needs any more for deletion. The deployment stays preempted."""
    record.recovering = False
    withdraw_keeping_hosts(record)
    if record.intent == "up":
        record.state = "preempted"


def set_made_for_a_job(record: Record, is_so: bool) -> None:
    record.made_for_a_job = is_so


def add_retrying_job(record: Record, job_id: str) -> None:
    record.retrying_jobs = list(dict.fromkeys([*record.retrying_jobs, job_id]))


def remove_retrying_job(record: Record, job_id: str) -> None:
    record.retrying_jobs = [other for other in record.retrying_jobs if other != job_id]


def begin_replacement(record: Record, is_automatic: bool, keeps_lifetime: bool, now: datetime) -> None:
    """Give up a TPU that is lost. A replacement that the user asks for starts the count of failures anew."""
    if not is_automatic:
        record.recreations = record.unready_replacements = 0
    elif any(attempt.was_granted for attempt in record.wanted):
        record.recreations += 1
    record.startup = []
    record.successor = None
    if not keeps_lifetime:
        record.booted_at = record.deadline = None
        if record.deadline_changes:  # or another machine would restore the last of them
            record.deadline_changes.append(deadlines.change("set", now, None, None, record.lifetime))
    withdraw_keeping_hosts(record, only_if="dead")


def follow_tpu(
    record: Record, found: Attempt, run_duration: int | None, capacity: str, now: datetime
) -> None:
    """Make a TPU that another machine requested the deployment's own, in place of any earlier one."""
    if record.intent == "down":
        return
    resource_id = found.resource_id
    add_found(record, [found])
    for attempt in record.wanted:
        if attempt.resource_id != resource_id:
            attempt.withdrawn = "lost"
            attempt.only_if = "dead" if attempt.was_granted else None
    followed = record.attempt(resource_id)
    followed.withdrawn = None
    followed.was_ready = True  # so that no failure on this machine deletes it
    record.ready_at = record.ready_at or now
    record.state = "ready"
    if run_duration:
        followed.run_duration = run_duration
        followed.capacity = capacity
    record.successor = record.last_error = None
    record.recovering = False


# Limits


def note_boot(record: Record, booted_at: datetime) -> None:
    record.booted_at = record.booted_at or booted_at


def note_limits(record: Record, deadline: datetime | None, enforced_by: str | None) -> None:
    record.deadline = deadline
    record.enforced_by = enforced_by


def note_budget(record: Record, ends_at: datetime | None) -> None:
    if record.current:
        record.current.budget_ends_at = ends_at


def note_extension(record: Record, change: DeadlineChange, deadline: datetime | None) -> None:
    record.deadline = deadline
    record.deadline_changes = deadlines.merged(record.deadline_changes, [change])


def take_limits(record: Record, node: Node) -> None:
    """Take the limits from the node, where they count. Another machine may have changed them."""
    settings = settings_in(node.metadata)
    if not (settings and record.has_recipe):
        return
    lost = deadlines.undone(record.deadline_changes, node.metadata)
    held = {"lifetime": lost.lifetime if lost else settings["lifetime"], "idle": settings["idle"]}
    if held["lifetime"] != record.lifetime:
        record.deadline = None
    for recipe in (record.requested_json, record.effective_json):
        recipe["limits"] |= held
    _note_deadline(record, node)


def take_missed_limits(record: Record, seen: Resource) -> None:
    """Take the limits from an earlier look at the present TPU, if it had the latest move of the deadline."""
    if seen.node and [attempt.resource_id for attempt in record.wanted] == [seen.ref.id]:
        moves = deadlines.merged(record.deadline_changes, deadlines.changes_in(seen.node.metadata))
        if moves and moves[-1] not in record.deadline_changes:
            take_limits(record, seen.node)


# Logging in


def set_route(record: Record, via: object) -> None:
    record.effective_json["ssh"]["via"] = via


def set_login_method(record: Record, method: LoginMethod) -> None:
    record.logs_in_by = method


def set_imported_key(record: Record, key: ImportedKey | None) -> None:
    record.imported_key = key


def set_host_key(record: Record, host: HostRecord, key: str | None) -> None:
    for recorded in record.hosts:
        if (recorded.node_uid, recorded.worker) == (host.node_uid, host.worker):
            recorded.host_key = key


def forget_hosts(record: Record, resource_id: str) -> None:
    record.hosts = [host for host in record.hosts if host.resource_id != resource_id]


# The recipe and its servers


def set_recipe(record: Record, requested: Recipe, effective: Recipe, in_the_file: Sequence[str] = ()) -> None:
    """Store the recipe that is being applied. Models `in_the_file` no longer count as loaded by hand."""
    _follow_lifetime(record, effective.limits.lifetime)
    if record.requested_json != requested.to_json():
        record.revision = max(record.revision, record.revision_on_a_vm) + 1
    record.requested_json = requested.to_json()
    record.effective_json = effective.to_json()
    if record.accelerator != effective.tpu.type:
        for attempt in record.resources:
            attempt.accelerator = attempt.accelerator or record.accelerator
    record.accelerator = effective.tpu.type
    record.ssh_user = effective.ssh.user
    served = record.served_names
    record.loaded = [name for name in record.loaded if name in served and name not in in_the_file]
    record.unloaded = [entry for entry in record.unloaded if name_of(entry) not in served]


def set_plan_options(
    record: Record, upload_digests: Sequence[str], ray_port: int | None, checks_flags: bool, run_setup: bool
) -> None:
    """Store the options that a background process needs to make the plan again, and clear the last error."""
    record.uploaded_elsewhere &= record.upload_digests == list(upload_digests)
    record.upload_digests = list(upload_digests)
    record.ray_port = ray_port
    record.checks_flags = checks_flags
    record.sandbox_runs_commands = run_setup
    record.last_error = None
    record.awaits_guardian = record.vm_is_behind = False
    if not record.wanted:  # a new TPU may have another way in
        record.logs_in_by = None


def note_resolved(record: Record, pins: Mapping[str, Pin], facts: Mapping[str, ModelFacts]) -> None:
    record.pins = dict(pins)
    record.model_facts |= facts


def set_servers(
    record: Record, servers: Sequence[ServerRecord], pins: Mapping[str, Pin], facts: Mapping[str, ModelFacts]
) -> None:
    """Store the servers that are being started, and only the pins and facts that are still in use."""
    record.revision_on_a_vm = record.revision
    record.servers = list(servers)
    record.pins = dict(pins)
    record.model_facts = dict(facts)


def note_answered(record: Record, name: str, run: str) -> None:
    next(server for server in record.servers if server.name == name).verified_run = run


def restore_servers(record: Record, before: Record, pin_prefixes: tuple[str, ...]) -> None:
    """Undo a change of the servers that never reached them."""
    record.requested_json["serve"] = before.requested_json["serve"]
    record.effective_json["serve"] = before.effective_json["serve"]
    record.pins = {key: pin for key, pin in record.pins.items() if not key.startswith("settings:")}
    record.pins |= {key: pin for key, pin in before.pins.items() if key.startswith(pin_prefixes)}


def load_model(record: Record, requested: Recipe, effective: Recipe, servers: Sequence[ServerRecord]) -> None:
    """Add the recipe's last model."""
    record.loaded = [*record.loaded, effective.serve[-1].served_name]
    record.servers = list(servers)
    set_recipe(record, requested, effective)
    record.revision_on_a_vm = record.revision


def change_adapters(record: Record, requested: Recipe, effective: Recipe, loaded: str | None) -> None:
    """Store the recipe with one adapter more, which is the `loaded` one, or one fewer."""
    record.loaded = [*record.loaded, *filter(None, [loaded])]
    set_recipe(record, requested, effective)
    record.revision_on_a_vm = record.revision


def unload_model(record: Record, name: str) -> None:
    """Remove a model, and keep its entry so that it can be loaded again by its name."""
    entry = next(entry for entry in record.requested_json["serve"] if name_of(entry) == name)
    record.unloaded = [*(other for other in record.unloaded if name_of(other) != name), entry]
    record.loaded = [other for other in record.loaded if other not in (name, *entry.get("adapters", {}))]
    record.servers = [server for server in record.servers if server.name != name]
    record.pins.pop(f"chips:{name}", None)
    record.revision = record.revision_on_a_vm = record.revision + 1
    for recipe in (record.requested_json, record.effective_json):
        recipe["serve"] = [other for other in recipe["serve"] if name_of(other) != name]


def fill_from_vm(record: Record, applied: Mapping[str, Any], deadline: datetime | None) -> None:
    """Fill a record from what the VM keeps. This machine's way in and its key stay."""
    own = {key: record.effective_json["ssh"].get(key) for key in ("via", "key_file")}
    theirs = record.with_applied(applied)
    for field in APPLIED_FIELDS:
        setattr(record, field, getattr(theirs, field))
    record.requested_json["ssh"] |= own
    record.effective_json["ssh"] |= own
    record.deadline = deadline
    record.uploaded_elsewhere = True
    record.revision_on_a_vm = record.revision
    record.vm_is_behind = False


def update_from_vm(record: Record, applied: Mapping[str, Any]) -> None:
    """Take over what the VM was last given, which another machine may have changed."""
    theirs = record.with_applied(applied)
    record.exposure = theirs.exposure
    record.gateway_port = theirs.gateway_port
    record.rule = record.rule or theirs.rule
    record.booted_at = theirs.booted_at or record.booted_at
    # A machine that had missed a change has made this TPU. The change must not be lost here too.
    record.vm_is_behind = theirs.revision < record.revision_on_a_vm
    if record.vm_is_behind:
        return
    record.revision = record.revision_on_a_vm = theirs.revision
    record.made_for_a_job = bool(applied.get("made_for_a_job"))  # an earlier release's `up` leaves it out
    has_the_same_files = theirs.upload_targets == record.upload_targets
    if has_the_same_files and theirs.upload_digests != record.upload_digests:
        record.upload_digests = theirs.upload_digests
        record.uploaded_elsewhere = True
    requested = _with_own_parts(theirs.requested_json, record.requested_json)
    effective = _with_own_parts(theirs.effective_json, record.effective_json)
    if (requested, effective, theirs.folder_pins) == (
        record.requested_json,
        record.effective_json,
        record.folder_pins,
    ):
        return
    record.requested_json = requested
    record.effective_json = effective
    for field in ("servers", "pins", "model_facts", "loaded", "unloaded"):
        setattr(record, field, getattr(theirs, field))


def update_from_vm_unless_changed(
    record: Record, applied: Mapping[str, Any], before: Mapping[str, Any]
) -> None:
    """Like `update_from_vm`, unless a command has stored something newer since the record was `before`."""
    if record.has_recipe and not record.awaits_guardian and record.applied() == before:
        update_from_vm(record, applied)


def _with_own_parts(theirs: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return another machine's recipe with the parts that act on this one left as they are.

    Otherwise a teammate would choose which commands this machine runs, and which files and secrets it sends.
    The lifetime and the idle limit are the node's, and not the VM's.
    """
    return {
        **theirs,
        **{part: own[part] for part in ("ssh", "secrets", "bench")},
        "tpu": {**own["tpu"], **{field: theirs["tpu"][field] for field in _FREE_TPU_FIELDS}},
        "limits": {**theirs["limits"], **{limit: own["limits"][limit] for limit in ("lifetime", "idle")}},
        "install": {**theirs["install"], "files": own["install"]["files"]},
    }


def _follow_lifetime(record: Record, lifetime: int | None) -> None:
    if lifetime != record.lifetime:
        record.lifetime_given_here = lifetime
        record.deadline = deadlines.after_new_lifetime(
            record.deadline, record.booted_at, record.lifetime, lifetime
        )


# Serving other machines


def set_gateway_port(record: Record, port: int | None) -> None:
    record.gateway_port = port


def set_exposure(record: Record, exposure: Exposure | None) -> None:
    if record.service:  # whose exposure, once it has one, ends only with its controller
        record.service.lost_exposure = None if exposure else record.exposure or record.service.lost_exposure
    record.exposure = exposure


def set_rule(record: Record, rule: RuleRecord | None) -> None:
    """Store the firewall rule. One that is yet to be created is left out once the deletion has begun."""
    if record.intent == "up" or not (rule and rule.unanswered_since):
        record.rule = rule


# A service


def set_replica_rule(record: Record, rule: RuleRecord | None) -> None:
    """Like `set_rule`, for the rule between the controller and the replicas."""
    if record.intent == "up" or not (rule and rule.unanswered_since):
        _parts(record).replica_rule = rule


def note_rule(record: Record, rule: Rule) -> None:
    """Store a rule that exists, as the one of the two that it is."""
    (set_replica_rule if rule.source_tag else set_rule)(
        record, RuleRecord(project=rule.project, name=rule.name)
    )


def set_address(record: Record, address: AddressRecord | None) -> None:
    if record.intent == "up" or not (address and address.unanswered_since):
        _parts(record).address = address


def set_may_have_replicas(record: Record, may_have: bool) -> None:
    _parts(record).may_have_replicas = may_have


def add_replica_places(record: Record, places: Sequence[str]) -> None:
    _parts(record).places = sorted({*_parts(record).places, *places})


def note_service_in_use(record: Record, now: datetime) -> None:
    """Keep a failure from deleting a service that a detached `up` has left serving, unseen here."""
    record.ready_at = record.ready_at or now


def add_replicas(record: Record, attempts: Sequence[Attempt]) -> None:
    """Record the requests of a service's replicas, so that they are deleted with it."""
    add_found(record, [one.model_copy(update={"is_replica": True, "withdrawn": "lost"}) for one in attempts])


def leave_service_parts(record: Record) -> None:
    """Forget the parts of a service that lives on under another machine's controller."""
    record.service = ServiceParts()
    record.rule = None


def take_service_recipe(record: Record, applied: Mapping[str, Any]) -> None:
    """Take over the recipe that the controller serves, which any machine may have changed."""
    theirs = record.with_applied(applied)
    for field in ("requested_json", "effective_json"):
        recipe = getattr(theirs, field)
        merged = {**_with_own_parts(recipe, getattr(record, field)), "tpu": recipe["tpu"]}
        own = getattr(record, field)["service"]["expose"] or {}
        files = {name: own.get(name) for name in ("cert", "key")}  # paths of this machine
        expose = recipe["service"]["expose"]
        merged["service"] = {**recipe["service"], "expose": expose and {**expose, **files}}
        setattr(record, field, merged)
    record.uploaded_elsewhere |= theirs.upload_digests != record.upload_digests
    for field in ("pins", "model_facts", "upload_digests"):
        setattr(record, field, getattr(theirs, field))
    record.accelerator = record.effective_json["tpu"]["type"]
    record.servers = [
        ServerRecord(task="", name=name, port=port) for name, port in record.model_ports.items()
    ]


def _parts(record: Record) -> ServiceParts:
    record.service = record.service or ServiceParts()
    return record.service
