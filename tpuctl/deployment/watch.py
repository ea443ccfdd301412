"""A deployment's state and load, read again and again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tpuctl.agent.messages import Gauges, Hbm
from tpuctl.deployment import service_state
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.deployment.status import status
from tpuctl.deployment.summary import Summary, add_service
from tpuctl.errors import CloudUnavailableError, TpuctlError

_STATUS_SECONDS = 15  # it asks Google, whose calls have a quota
_METRICS = {
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
    "kv_cache": "vllm:kv_cache_usage_perc",  # a share of 1, despite its name
    "read": "vllm:prompt_tokens_total",
    "written": "vllm:generation_tokens_total",
}


@dataclass(frozen=True)
class Reading:
    summary: Summary
    running: float | None
    waiting: float | None
    kv_cache: float | None
    input_per_second: float | None
    output_per_second: float | None
    hbm: Hbm | None


def readings(deployment: Deployment, interval: float) -> Iterator[Reading]:
    """Yield a reading every `interval` seconds, until the deployment is deleted."""
    clock = deployment.clock
    vm = Vm(deployment, 0, timeout=10)
    summary = status(deployment)
    asked = clock.monotonic()
    earlier: tuple[float, dict[str, float | None]] = (0, {})
    hbm = None
    is_fresh = True
    try:
        while True:
            gauges = _gauges(vm, with_hbm=is_fresh) if summary.disk else {}
            now = {key: gauges.get("metrics", {}).get(name) for key, name in _METRICS.items()}
            now["kv_cache"] = now["kv_cache"] and now["kv_cache"] / gauges["servers"]
            hbm = gauges.get("hbm") if is_fresh else hbm
            moment = gauges.get("at", 0)
            rates = [_rate(earlier[1].get(key), now[key], moment - earlier[0]) for key in ("read", "written")]
            yield Reading(summary, now["running"], now["waiting"], now["kv_cache"], rates[0], rates[1], hbm)
            if summary.state == "deleted":
                return
            earlier = (moment, now)
            clock.sleep(interval)
            deployment.reload()
            has_left_ready = summary.state == "ready" and deployment.record.state != "ready"
            is_fresh = has_left_ready or clock.monotonic() - asked > _STATUS_SECONDS
            if is_fresh:
                try:
                    summary = status(deployment)
                    asked = clock.monotonic()
                except CloudUnavailableError as error:
                    summary.state = "unknown"
                    summary.detail = error.message
    finally:
        vm.close()


def service_readings(deployment: Deployment, interval: float) -> Iterator[Summary]:
    """Like `readings`, for a service. Between two looks at Google, only its controller is asked."""
    with contextlib.closing(Vm(deployment, 0, timeout=10)) as vm:
        summary = status(deployment)
        while True:
            asked = deployment.clock.monotonic()
            yield summary
            if summary.state == "deleted":
                return
            deployment.clock.sleep(interval)
            with contextlib.suppress(TpuctlError):
                while summary.service and deployment.clock.monotonic() - asked < _STATUS_SECONDS:
                    deployment.require_wanted()
                    if not (report := Controller(deployment, vm).report()):
                        break
                    seen = service_state.judge(report, working=False)
                    summary = replace(summary, state=seen.state, detail=seen.detail, diagnosis=None)
                    add_service(summary, deployment, report)
                    yield summary
                    deployment.clock.sleep(interval)
            try:
                deployment.reload()
                summary = status(deployment)
            except CloudUnavailableError as error:
                summary = replace(summary, state="unknown", detail=error.message)


def _gauges(vm: Vm, with_hbm: bool) -> Gauges:
    try:
        return vm.agent.gauges(list(_METRICS.values()), with_hbm)
    except TpuctlError:
        return {}


def _rate(before: float | None, after: float | None, seconds: float) -> float | None:
    """Return how fast a counter grew. One that has fallen belongs to a new server, and gives None."""
    if before is None or after is None or after < before or seconds <= 0:
        return None
    return (after - before) / seconds
