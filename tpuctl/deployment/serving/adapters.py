"""Loading and unloading a LoRA adapter, while its model goes on serving."""

import contextlib

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import applied, gateway, setup
from tpuctl.deployment.serving.models import adopt, forget_weights, tell
from tpuctl.deployment.serving.serve import ask_first_completion
from tpuctl.engines import vllm
from tpuctl.errors import TpuctlError
from tpuctl.plan import host_plan
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved, model_pin, rank_pin
from tpuctl.recipe.serve import Server
from tpuctl.state import transitions
from tpuctl.state.record import FOLDER_PIN


def load(deployment: Deployment, hosts: Hosts, plan: Plan, name: str) -> None:
    """Serve the plan's adapter of this name. It is recorded only once it has answered."""
    resolved = Resolved(plan)
    head = hosts.head
    base = next(server for server in plan.effective.serve if name in server.adapters)
    adapter = plan.effective.entry_named(name)
    task = host_plan.task_name(base)
    before = deployment.record.effective.serve
    applied.take_turn(deployment, head, plan)
    try:
        _, results = setup.fetch_weights(deployment, resolved, hosts, [adapter])
        with deployment.step("load", "Load") as line:
            tell(head, task, vllm.unload_adapter(name), resolved, done=(200, 404))  # left by a killed command
            tell(head, task, vllm.load_adapter(name, host_plan.weights_path(adapter, results)), resolved)
            line.outcome = ask_first_completion(head, adapter, task, plan.effective.limits.ready)
    except BaseException:
        with contextlib.suppress(TpuctlError):
            forget_weights(head, adapter, before)
            tell(head, task, vllm.unload_adapter(name), resolved)
        raise
    _record(deployment, head, resolved, task, loaded=name)


def unload(deployment: Deployment, hosts: Hosts, plan: Plan, base: Server, name: str) -> None:
    """Bring `base` to the plan, which lacks this adapter. Its requests that are under way finish."""
    resolved = Resolved(plan)
    head = hosts.head
    task = host_plan.task_name(base)
    applied.take_turn(deployment, head, plan)
    with deployment.step("unload", "Unload") as line:
        tell(head, task, vllm.unload_adapter(name), resolved, done=(200, 404))
        adapter = deployment.record.effective.entry_named(name)
        if model_pin(adapter) not in map(model_pin, plan.requested.models_and_adapters):
            for key in (model_pin(adapter)[0], rank_pin(adapter)[0], FOLDER_PIN + adapter.model):
                resolved.pins.forget(key)  # so that loading it again takes it as it is then
        _record(deployment, head, resolved, task, loaded=None)
        forget_weights(head, adapter, plan.effective.serve)
        line.outcome = name


def _record(deployment: Deployment, head: Vm, resolved: Resolved, task: str, loaded: str | None) -> None:
    adopt(head, resolved, task)
    gateway.route(deployment, head, resolved.recipe.serve)
    deployment.apply(transitions.note_resolved, resolved.pins.all(), resolved.facts)
    deployment.apply(transitions.change_adapters, resolved.plan.requested, resolved.recipe, loaded)
    head.agent.remember(deployment.record.applied())
