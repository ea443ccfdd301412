"""Loading and unloading a model, while the others go on serving."""

import contextlib
from collections.abc import Collection, Iterator

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import applied, gateway, setup
from tpuctl.deployment.serving.drain import drain
from tpuctl.deployment.serving.serve import Serving, records_of
from tpuctl.engines.base import Call
from tpuctl.engines.registry import engine_of
from tpuctl.errors import ServerError, TpuctlError, UsageError
from tpuctl.plan import host_plan
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe import accelerators
from tpuctl.recipe.serve import Server
from tpuctl.state import transitions

_RECONNECT_SECONDS = 120


@contextlib.contextmanager
def changing(deployment: Deployment) -> Iterator[Hosts]:
    """Lock a deployment whose models can change, bring its record up to date, and yield its hosts."""
    with deployment.exclusive(), Hosts(deployment, _RECONNECT_SECONDS) as hosts:
        record = deployment.record
        if not record.tpu_was_ready or record.state == "stopped":
            raise UsageError(
                f"{record.name} is {record.state}.",
                f"Models change once `tpuctl up {record.id}` has made it ready.",
            )
        if accelerators.hosts_of(record.accelerator) > 1:
            raise UsageError(
                "A slice of several hosts serves one model.",
                f"Change it with: tpuctl up {record.id} --set serve.model=MODEL",
            )
        deployment.require_tpu()
        applied.pull_to_change(deployment, hosts.head)
        yield hosts


def load(deployment: Deployment, hosts: Hosts, plan: Plan) -> None:
    """Serve the plan's last model. It is recorded, and gets requests, only once it has answered."""
    resolved = Resolved(plan)
    *others, new = plan.effective.serve
    head = hosts.head
    running = [server.task for server in deployment.record.servers]
    records = records_of(plan.effective.serve, deployment.record)
    joins = records[-1].task in running
    applied.take_turn(deployment, head, plan)
    try:
        root, results = setup.fetch_weights(deployment, resolved, hosts, [new, *new.adapter_entries])
        deadline = deployment.clock.monotonic() + plan.effective.limits.ready
        serving = Serving(deployment, resolved, hosts, deadline)
        spec = next(
            s for s in host_plan.server_specs(resolved, root, results) if s["name"] == records[-1].task
        )
        if joins:
            with deployment.step("load", "Load"):
                call = engine_of(new).load(new, host_plan.weights_path(new, results))
                tell(head, spec["name"], call, resolved)
        else:
            serving.start_beside([spec], running)
        records[-1].verified_run = serving.await_ready(new, records[-1])
        if joins:
            head.agent.adopt(spec)
        deployment.apply(transitions.note_resolved, resolved.pins.all(), resolved.facts)
        gateway.route(deployment, head, resolved.recipe.serve)
    except BaseException:
        with contextlib.suppress(TpuctlError):
            gateway.route(deployment, head, others)
            head.agent.serve([], keep=running)
            forget_weights(head, new, others)
            if joins:
                tell(head, records[-1].task, engine_of(new).unload(new), resolved)
        raise
    deployment.apply(transitions.load_model, plan.requested, plan.effective, records)
    head.agent.remember(deployment.record.applied())


def unload(deployment: Deployment, hosts: Hosts, name: str, patience: float) -> None:
    """Take a model off the gateway, give its requests `patience` seconds to end, and stop it."""
    head = hosts.head
    before = deployment.record.effective.serve
    leaving = next(server for server in before if server.served_name == name)
    task = host_plan.task_name(leaving)
    staying = [server for server in before if server is not leaving]
    resolved = Resolved.of_record(
        deployment.record, deployment.record.effective.model_copy(update={"serve": staying})
    )
    applied.take_turn(deployment, head, Plan.of(deployment.record.requested, before=deployment.record))
    try:
        drain(deployment, head, staying, [leaving], patience, "--timeout")
    except BaseException:
        with contextlib.suppress(TpuctlError):
            gateway.route(deployment, head, before)
        raise
    deployment.apply(transitions.unload_model, name)
    head.agent.remember(deployment.record.applied())
    with deployment.step("unload", "Unload") as line:
        tasks = [server.task for server in deployment.record.servers]
        head.agent.serve([], keep=tasks)
        forget_weights(head, leaving, resolved.recipe.serve)
        if task in tasks:
            tell(head, task, engine_of(leaving).unload(leaving), resolved)
            adopt(head, resolved, task)
        line.outcome = name


def adopt(head: Vm, resolved: Resolved, task: str) -> None:
    """Count a running server as started from the plan, so that `up` leaves it alone."""
    status = head.agent.status()
    results = {name: state["result"] for name, state in status["steps"].items() if "result" in state}
    specs = host_plan.server_specs(resolved, status["root"], results)
    head.agent.adopt(next(spec for spec in specs if spec["name"] == task))


def tell(head: Vm, task: str, call: Call | None, resolved: Resolved, done: Collection[int] = (200,)) -> None:
    """Send a server a call that changes what it serves. `done` has the statuses that will do."""
    assert call
    answer = head.agent.request(task, call.path, call.body, resolved.recipe.limits.ready)
    if answer["status"] not in done:
        raise ServerError(
            f"{call.path} answered {answer['status']}: {answer['text'][:500]}", "Look with: tpuctl logs <id>"
        )


def forget_weights(head: Vm, server: Server, others: list[Server]) -> None:
    """Forget a model's weights step, unless another uses it. The files stay, for the next load."""
    in_use = [host_plan.weights_step(one) for other in others for one in (other, *other.adapter_entries)]
    for name in map(host_plan.weights_step, [server, *server.adapter_entries]):
        if name not in in_use:
            head.agent.forget_step(name)
