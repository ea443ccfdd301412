"""Listing and loading the models of a running deployment."""

import contextlib
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tpuctl.agent.protocol import TaskState
from tpuctl.app import checks, planner, up
from tpuctl.app.app import App
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import adapters, applied, clients, models
from tpuctl.errors import TpuctlError
from tpuctl.plan import loaded_adapters, loaded_models, own_folders
from tpuctl.plan.look_up import folder_of
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight.adapters import holds_an_adapter
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.recipe.values import as_local_source
from tpuctl.state import transitions

Described = list[dict[str, Any]]  # as `models list --json` gives them


def list_models(deployment: Deployment) -> Described:
    deployment.require_wanted()
    with Hosts(deployment) as hosts:
        applied.catch_up(deployment, hosts.head)
        if not deployment.is_locked:
            applied.pull_limits(deployment)
        return _describe(deployment, hosts.head)


def load(
    app: App, deployment: Deployment, model: str, changes: Sequence[str], skip_checks: bool
) -> Described:
    """Serve one more model. `changes` are assignments to the fields of its `serve` entry."""
    with models.changing(deployment) as hosts:
        requested = _with_one_more(deployment, model, changes)
        name = requested.serve[-1].served_name
        plan = planner.plan(
            app, requested, planner.Situation.of_running(deployment.record, skip_checks, name)
        ).plan
        loaded_models.require_room(plan)
        deployment.apply(transitions.set_made_for_a_job, False)
        try:
            models.load(deployment, hosts, plan)
        except TpuctlError as error:
            unchanged = f"{name} is not loaded. The others are as they were."
            error.hint = "\n".join(filter(None, [error.hint, unchanged]))
            raise
        up.ensure_guardian(deployment, plan)
        return _describe(deployment, hosts.head)


def is_an_adapter(deployment: Deployment, source: str, revision: str | None) -> bool:
    """Whether a Hub id or a folder holds only an adapter. What cannot be read is taken for a model."""
    record = deployment.record
    if not record.has_recipe or source in [one.served_name for one in record.unloaded_servers]:
        return False
    with contextlib.suppress(TpuctlError, ValidationError):
        entry = Server.model_validate({"model": source, "revision": revision})
        resolved = Resolved.of_recipe(record.effective)
        folder = folder_of(resolved, entry, None if record.sandbox else deployment.provider.buckets)
        return bool(folder and holds_an_adapter(folder))
    return False


def load_adapter(
    app: App, deployment: Deployment, source: str, name: str | None, of: str | None, skip_checks: bool
) -> Described:
    """Serve one more adapter, on the model called `of` or else on the only one."""
    name = name or posixpath.basename(as_local_source(source, Path.cwd()).partition("@")[0].rstrip("/"))
    with models.changing(deployment) as hosts:
        record = deployment.record
        base = loaded_adapters.base_for(record, of)
        requested = loaded_adapters.with_adapter(record, base, name, source)
        loaded_adapters.require_it_can_change(record, base, name, source)
        own_folders.require_as_sent(record, requested.entry_named(name))
        plan = planner.plan(
            app, requested, planner.Situation.of_running(record, skip_checks, base.served_name)
        ).plan
        loaded_adapters.require_room(plan, base, name)
        adapters.load(deployment, hosts, plan, name)
        up.ensure_guardian(deployment, plan)
        return _describe(deployment, hosts.head)


def unload(deployment: Deployment, model: str, patience: float) -> Described:
    with models.changing(deployment) as hosts:
        if model in deployment.record.adapter_bases:
            _unload_adapter(deployment, hosts, model)
        else:
            models.unload(deployment, hosts, clients.served(deployment, model).name, patience)
        return _describe(deployment, hosts.head)


def _unload_adapter(deployment: Deployment, hosts: Hosts, name: str) -> None:
    record = deployment.record
    base = clients.entry_of(deployment, name)
    loaded_adapters.require_it_can_change(record, base, name, "")
    plan = Resolved.of_record(record, loaded_adapters.without_adapter(record.effective, name)).plan
    plan = replace(plan, requested=loaded_adapters.without_adapter(record.requested, name))
    adapters.unload(deployment, hosts, plan, base, name)


def _with_one_more(deployment: Deployment, model: str, changes: Sequence[str]) -> Recipe:
    record = deployment.record
    alone = loaded_models.alone(record, model, changes)
    server = alone.serve[0]
    chips = server.chips
    if not (chips or server.kind.shares_a_process):
        chips = checks.fewest_chips(alone, record, deployment.platform)
    returns = model in [one.served_name for one in record.unloaded_servers]
    is_free = server.port not in [other.port for other in record.requested.serve]
    keeps_its_port = (returns and is_free) or any(change.startswith("port=") for change in changes)
    return loaded_models.beside_the_others(record, alone, chips, keeps_its_port)


def _describe(deployment: Deployment, head: Vm) -> Described:
    report = head.agent.status()
    record = deployment.record
    tasks = {server.name: report["servers"].get(server.task, {}) for server in record.servers}
    described: Described = []
    for server in record.requested.serve:
        name = server.served_name
        chip_ids = [0] if server.kind.shares_a_process else None
        if server.chips and (pin := record.pins.get(f"chips:{name}")):
            chip_ids = pin.value
        described.append(
            {
                "name": name,
                "model": server.model or None,
                "engine": server.engine,
                "state": _state(tasks.get(name, {}), is_routed=name in (report["routes"] or [])),
                "chips": server.chips,
                "chip_ids": chip_ids,
                "loaded": name in record.loaded,
                "adapter_of": None,
            }
        )
        base = described[-1]
        for adapter in server.adapter_entries:
            own = {"name": adapter.served_name, "model": adapter.model, "adapter_of": name}
            described.append({**base, **own, "loaded": adapter.served_name in record.loaded})
    return described


def _state(task: TaskState, is_routed: bool) -> str:
    if task.get("healthy"):
        return "ready" if is_routed else "draining"
    return {"running": "starting", "stopped": "stopped", None: "starting"}.get(task.get("status"), "failed")
