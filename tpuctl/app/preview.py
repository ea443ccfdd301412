"""`plan`: what `up` would check, request and start, from the builders that `up` itself uses."""

import contextlib
import posixpath
import uuid
from typing import Any

from tpuctl.agent.layout import MODELS, bucket_folder, sent_folder, weights_folder
from tpuctl.app import planner
from tpuctl.app.app import App
from tpuctl.app.planner import Checked, Situation
from tpuctl.cloud import addresses, firewall
from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.endpoints import base_url
from tpuctl.deployment import converge, registration, replacement
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.serving.firewall import rule_for_replicas
from tpuctl.deployment.tpu import acquire, budget, request
from tpuctl.engines.registry import engine_of
from tpuctl.errors import TpuctlError
from tpuctl.plan import host_plan, server_settings
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight import prices
from tpuctl.preflight.check import Check
from tpuctl.recipe import sharing
from tpuctl.recipe.accelerators import region_of
from tpuctl.recipe.diff import changes
from tpuctl.recipe.loader import Overrides, reload
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args
from tpuctl.service import controller_vm
from tpuctl.service.placing import Place
from tpuctl.service.replicas import replica_recipe
from tpuctl.service.wanted import Revision
from tpuctl.state.record import Record, ReplicaOf

# What `up` makes at random.
_ID = "00000000"
_PUBLIC_KEY = "ssh-ed25519 KEY"
_STAND_IN_PROJECT = "your-project"


def preview(app: App, requested: Recipe, skip_checks: bool) -> tuple[dict[str, Any], list[Check]]:
    """Return the JSON document of `plan`, and its checks."""
    deployment = planner.find_existing(app, requested.name)
    existing = deployment.record if deployment else None
    has_project = bool(existing or requested.tpu.project or app.platform.default_project())
    if not has_project:  # the rest of the plan is still worth having
        requested = reload(requested.to_json(), Overrides(project=_STAND_IN_PROJECT))
    has_tpu = bool(existing and replacement.has_tpu(app.context, existing))
    situation = Situation(
        existing=existing, has_tpu=has_tpu, skip_checks=skip_checks, has_project=has_project
    )
    checked = planner.plan_and_check(app, requested, situation)
    checks = list(checked.checks)
    if existing and has_tpu:
        checks.append(_check_changes(app, existing, checked.plan))
    checks.append(prices.describe(checked.cost))
    resolved = Resolved(checked.real)
    servers = [group[0] for group in sharing.processes(resolved.recipe.serve)]
    settings = [(server, server_settings.planned(resolved, server)) for server in servers]
    document = {
        "recipe": checked.plan.requested.to_json(),
        "warnings": [check.text for check in checks if check.status == "warning"],
        "checks": [check.to_json() for check in checks],
        "cost": checked.cost,
        "requests": [] if has_tpu or requested.tpu.existing else _requests(app, checked, situation),
        "commands": [_command(resolved, server, added.args) for server, added in settings],
        "environments": [added.env for _, added in settings],
        "sandbox": app.sandbox,
    }
    return document, checks


def _check_changes(app: App, existing: Record, plan: Plan) -> Check:
    try:
        budget.require_some_left(app.context, existing, plan.effective, is_a_change=True)
        if existing.service:
            controller_vm.require_it_can_change(existing, plan.effective, app.context.clock.now())
        else:
            converge.require_it_can_change(app.context, existing, plan)
    except TpuctlError as error:
        return Check.failed("changes", error)
    differences = list(map(str, changes(existing.requested_json, plan.requested.to_json())))
    what = "controller" if existing.service else "TPU"
    kept = f"{existing.name} keeps its {what}, and {'these change:' if differences else 'nothing changes.'}"
    return Check("changes", "pass", "\n".join([kept, *differences]))


def _requests(app: App, checked: Checked, situation: Situation) -> list[dict[str, Any]]:
    """Return the calls to Google. A round is sent only if those before it have failed."""
    account = ""
    with contextlib.suppress(TpuctlError):  # the checks have said so
        account = app.context.cloud(checked.target).account() if situation.has_project else ""
    draft = registration.new_record(app.context, checked.real, checked.target, _ID, account)
    if before := situation.existing:
        draft = draft.model_copy(
            update={"id": before.id, "owner": before.owner, "resources": [*before.resources]}
        )
    recipe = checked.real.effective
    endpoint = app.wiring.endpoint_of(checked.target)
    if not recipe.service:
        return _creates(app.context, draft, recipe, endpoint)
    parent = ReplicaOf(
        id=draft.id, name=draft.name, revision=1, fingerprint=Revision.of(checked.real).fingerprint
    )
    first = Place(recipe.tpu.zones[0], recipe.tpu.capacity[0])
    one = replica_recipe(recipe, f"{draft.name[:33].rstrip('-')}-{_ID[:6]}", first, recipe.service.lease)
    replica = draft.model_copy(
        update={
            "name": one.name,
            "effective_json": one.to_json(),
            "service": None,
            "replica_of": parent,
            "resources": [],
        }
    )
    controller = _creates(app.context, draft, controller_vm.recipe_for(draft, recipe), endpoint)[0]
    by_the_controller = {**_creates(app.context, replica, one, endpoint)[0], "by": "controller"}
    return [controller, *_service_parts(draft, recipe, endpoint), by_the_controller]


def _service_parts(draft: Record, recipe: Recipe, endpoint: str) -> list[dict[str, Any]]:
    """Return the calls that reserve the controller's address and let it reach the replicas."""
    api = base_url("compute", endpoint, draft.sandbox)
    inside = {"networkIP": "ADDRESS", "subnetwork": "SUBNETWORK"}
    interface = {"accessConfigs": [{"natIP": "ADDRESS"}]} if recipe.tpu.public_ip else inside
    address = addresses.create_body(labels.network_tag(draft), labels.labels_for(draft), interface)
    rule = rule_for_replicas(draft)
    calls = {
        addresses.collection(draft.project, region_of(str(draft.zone))): address,
        firewall.collection(rule.project): firewall.create_body(rule),
    }
    return [
        {"method": "POST", "url": f"{api}/{path}", "body": body, "round": 1} for path, body in calls.items()
    ]


def _creates(context: Context, draft: Record, recipe: Recipe, endpoint: str) -> list[dict[str, Any]]:
    rounds = acquire.rounds(recipe)
    found = []
    for number, choices in enumerate(rounds, start=1):
        for attempt in request.new_attempts(
            draft, recipe, choices, max(recipe.limits.queue // len(rounds), 1)
        ):
            attempt.request_id = str(uuid.UUID(int=0))
            draft.resources.append(attempt)
            wanted = request.tpu_request(context, draft, attempt, recipe, _PUBLIC_KEY)
            api = base_url(attempt.api, endpoint, draft.sandbox)
            found.append({**DIALECTS[attempt.api].create_call(api, draft.project, wanted), "round": number})
    return found


def _command(resolved: Resolved, server: Server, added: Args) -> list[str]:
    adapters = {one.served_name: _weights_path(resolved, one) for one in server.adapter_entries}
    args = added | host_plan.lora_modules(adapters)
    return engine_of(server).command(server, _weights_path(resolved, server), args)


def _weights_path(resolved: Resolved, server: Server) -> str:
    if not server.is_downloaded:
        return server.model
    commit = resolved.commit_of(server) or "COMMIT"
    parent = (server.download_dir or MODELS).removeprefix("~/")
    if server.is_local:
        name = sent_folder(host_plan.sent_name(server), "CHECKSUM")
    elif server.in_a_bucket:
        name = bucket_folder(server.model)
    else:
        name = weights_folder(server.model, commit, host_plan.weights_format(resolved, server))
    return posixpath.join("/home", resolved.recipe.ssh.user, parent, name)
