"""Letting the requests that are under way end, before their server is stopped."""

from collections.abc import Sequence

from tpuctl.clock import span
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.deployment.serving import gateway
from tpuctl.engines.registry import engine_of
from tpuctl.plan import host_plan
from tpuctl.plan.plan import Plan
from tpuctl.recipe.serve import Server


def is_wanted(deployment: Deployment, plan: Plan) -> bool:
    """Whether this TPU may have requests under way, and the plan gives them time."""
    before = plan.before
    has_served = before and before.has_recipe and before.servers and deployment.record.was_ready_in(before)
    return bool(plan.drain_seconds and has_served)


def drain(
    deployment: Deployment,
    head: Vm,
    routed: Sequence[Server],
    leaving: Sequence[Server],
    patience: float,
    flag: str = "`restart --drain` sets that",
) -> None:
    """Give the `leaving` servers no new requests, and wait for theirs. `flag` is what sets `patience`."""
    with deployment.step("drain", "Drain") as line:
        line.changed = False
        line.outcome = "no request is running"
        for _ in deployment.clock.polls(patience, slowest=0.5):
            deployment.require_wanted()
            if not (left := _under_way(deployment, head, routed, leaving)):
                return
            line.changed = True
            line.outcome = "every request has ended"
            line.progress(f"requests running: {left}")
        line.outcome = f"requests cut off: {left}"
        were = "1 request was" if left == 1 else f"{left} requests were"
        deployment.context.warn(f"{were} still running after {span(patience)} ({flag}).")


def _under_way(deployment: Deployment, head: Vm, routed: Sequence[Server], leaving: Sequence[Server]) -> int:
    """Count their requests. The servers are asked too: some may have passed no gateway."""
    names = [server.served_name for server in leaving]
    running = gateway.route(deployment, head, routed, closed=names)["running"]
    direct = 0.0
    for task, server in {host_plan.task_name(server): server for server in leaving}.items():
        gauges = engine_of(server).idle_gauges
        read = head.agent.gauges(gauges, server=task)
        # With neither a gateway nor metrics, an open connection is all the sign that there is.
        is_opaque = not ((gauges and read["metrics"]) or deployment.record.gateway_port)
        direct += read.get("connections", 0) if is_opaque else sum(read["metrics"].values())
    return int(max(sum(running.get(name, 0) for name in names), direct))
