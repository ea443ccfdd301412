"""A deployment's firewall rules: that of `expose`, and in a service that of its replicas."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from datetime import datetime

from tpuctl.agent.protocol import fingerprint
from tpuctl.cloud.hints import permission_in
from tpuctl.cloud.provider import (
    ApiDisabledError,
    NoEndpointError,
    Rule,
    Target,
)
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.serving import recorded
from tpuctl.errors import TpuctlError
from tpuctl.plan.platform import DEFAULT_PUBLIC_PORT
from tpuctl.state import transitions
from tpuctl.state.record import Record, RuleRecord

_ROLE = "It needs roles/compute.securityAdmin in project {}."

_Store = Callable[[Record, RuleRecord | None], None]  # the transition that records one of the two rules


def open_to(deployment: Deployment, ranges: list[str], port: int, key_hashes: Sequence[str] = ()) -> None:
    record = deployment.record
    project, network = record.network_parts
    tag = labels.network_tag(record)
    marks = {**labels.labels_for(record), labels.PROJECT: record.project, labels.KEYS: _mark(key_hashes)}
    with deployment.step("firewall", "Firewall") as line:
        _put(
            deployment,
            Rule(project, tag, network, ranges, port, tag, marks),
            record.rule,
            transitions.set_rule,
        )
        line.outcome = f"{tag} lets {', '.join(ranges)} reach port {port}"


def rule_for_replicas(record: Record) -> Rule:
    """Return the rule that lets a service's controller reach its replicas."""
    project, network = record.network_parts
    tag = labels.replica_tag(record.id)
    marks = {**labels.labels_for(record), labels.PROJECT: record.project}
    return Rule(project, tag, network, [], DEFAULT_PUBLIC_PORT, tag, marks, labels.network_tag(record))


def open_to_the_controller(deployment: Deployment) -> None:
    record = deployment.record
    assert record.service
    with deployment.step("firewall", "Replicas' firewall") as line:
        line.changed = not record.service.replica_rule
        _put(deployment, rule_for_replicas(record), record.service.replica_rule, transitions.set_replica_rule)
        line.outcome = "the controller may reach them"


def _put(deployment: Deployment, rule: Rule, before: RuleRecord | None, store: _Store) -> None:
    firewall = deployment.provider.firewall()

    def note(since: datetime | None) -> None:
        deployment.apply(store, RuleRecord(project=rule.project, name=rule.name, unanswered_since=since))

    try:
        recorded.create(
            deployment,
            functools.partial(firewall.put, rule),
            functools.partial(firewall.get, rule.project, rule.name),
            note,
            functools.partial(deployment.apply, store, before),
        )
    except TpuctlError as error:
        if (permission_in(error.message) or "").startswith("compute."):  # the network's project counts
            error.hint = _ROLE.format(rule.project)
        raise


def is_for(deployment: Deployment, key_hashes: Sequence[str]) -> bool:
    """Whether the rule still carries these keys. It outlives a VM, so it shows a change made elsewhere."""
    record = deployment.record
    found = deployment.provider.firewall().get(record.network_parts[0], labels.network_tag(record))
    return bool(found and found.labels.get(labels.KEYS) == _mark(key_hashes))


def _mark(key_hashes: Sequence[str]) -> str:
    return fingerprint(list(key_hashes))


def look_for_unrecorded(deployment: Deployment) -> None:
    """Record the rules that another machine made. Most accounts may not ask, so a failure is ignored."""
    record = deployment.record
    held = {labels.network_tag(record): record.rule}
    if record.service:
        held[labels.replica_tag(record.id)] = record.service.replica_rule
    project = next((rule.project for rule in held.values() if rule), record.network_parts[0])
    with contextlib.suppress(TpuctlError):
        for name in [name for name, rule in held.items() if not rule]:
            if found := deployment.provider.firewall().get(project, name, quickly=True):
                remember(deployment, found)


def remember(deployment: Deployment, rule: Rule) -> None:
    if rule.labels.get(labels.ID) == deployment.record.id:
        deployment.apply(transitions.note_rule, rule)


def remove(deployment: Deployment) -> None:
    _remove(deployment, "Firewall", deployment.record.rule, transitions.set_rule)


def remove_for_replicas(deployment: Deployment) -> None:
    assert deployment.record.service
    rule = deployment.record.service.replica_rule
    _remove(deployment, "Replicas' firewall", rule, transitions.set_replica_rule)


def _remove(deployment: Deployment, title: str, rule: RuleRecord | None, store: _Store) -> None:
    if not rule:
        return
    firewall = deployment.provider.firewall()
    with deployment.step("firewall", title) as line:
        recorded.remove(
            deployment,
            line,
            rule.name,
            functools.partial(firewall.get, rule.project, rule.name),
            functools.partial(firewall.delete, rule.project, rule.name),
            rule.unanswered_since,
        )
        deployment.apply(store, None)


def ours_in(context: Context, target: Target, owner: str | None) -> list[Rule]:
    """Return tpuctl's rules in the project, and in the host projects that this machine's records name."""
    hosts = [record.network_parts[0] for record in context.store.all() if record.target == target]
    found: list[Rule] = []
    for project in dict.fromkeys([target.project, *hosts]):
        try:
            found += context.cloud(target).firewall().list_all(project)
        except (ApiDisabledError, NoEndpointError):
            continue
        except TpuctlError as error:
            context.warn(f"Could not look for firewall rules in project {project}. {error.message}")
    return [rule for rule in found if labels.is_ours(rule) and owner in (None, rule.labels[labels.OWNER])]
