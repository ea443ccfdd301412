"""Bringing every host to the plan: files, scripts, the install, the device check and the weights."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from tpuctl.agent.messages import ApplyRequest, SaveCacheSpec, StatusReport
from tpuctl.agent.protocol import StepSpec, TaskResult, TaskState
from tpuctl.clock import span
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import explain, jobs
from tpuctl.deployment.hosts.logs import LogSource
from tpuctl.deployment.hosts.vm import Hosts, Vm
from tpuctl.deployment.serving import cluster, drain
from tpuctl.deployment.serving.sender import Sender, awaited_by
from tpuctl.errors import InstallError
from tpuctl.events import Event, StepStatus
from tpuctl.plan import host_plan
from tpuctl.plan.host_plan import DEVICES_STEP, Results
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.serve import Server
from tpuctl.ssh import transfer
from tpuctl.ssh.agent_client import error_from
from tpuctl.state import transitions
from tpuctl.state.files import write_atomically

FROZEN_FILE = "requirements.txt"
_RESUMES = 3
_TITLES = {
    "setup-host": "Host setup",
    "setup-runtime": "Runtime setup",
    host_plan.CACHE_STEP: "Compile cache",
    host_plan.KEEP_STEP: "Keep weights",
}


def fetch_weights(
    deployment: Deployment, resolved: Resolved, hosts: Hosts, entries: Sequence[Server]
) -> tuple[str, Results]:
    """Run the weights steps of these entries alone, since any other step could stop the servers."""
    clock = deployment.clock
    deadline = clock.monotonic() + resolved.recipe.limits.ready
    names = list(map(host_plan.weights_step, entries))
    sender = Sender(deployment, resolved, hosts)
    _apply(deployment, hosts, resolved, host_plan.steps(resolved), only=names)
    for _ in clock.polls(math.inf, slowest=0.25):
        deployment.require_wanted()
        status = hosts.head.agent.status()
        states = {name: [status["steps"][name]] for name in names if name in status["steps"]}
        _report(deployment, states, set(names))
        _raise_first_failure(deployment, hosts, states)
        is_running = any(state["status"] == "running" for (state,) in states.values())
        if not is_running or clock.monotonic() >= deadline + sender.seconds:
            break
        sender.send_some(states, _titles(states))
    if any(state["status"] != "done" for (state,) in states.values()):
        raise InstallError("The weights did not arrive within limits.ready.", "Look with: tpuctl status <id>")
    results = {step: state["result"] for step, state in status["steps"].items() if state["status"] == "done"}
    host_plan.pin_results(resolved, results)
    if resolved.recipe.cache.bucket:
        _apply(deployment, hosts, resolved, host_plan.steps(resolved), only=[host_plan.KEEP_STEP])
    return status["root"], results


def begin(deployment: Deployment, resolved: Resolved, hosts: Hosts) -> set[str]:
    """Start the steps that are missing, and return their names.

    The device check stops the servers, so if they are to be drained first, `finish` starts it.
    """
    steps = host_plan.steps(resolved)
    if _drain_comes_first(deployment, resolved, hosts, steps):
        steps = _before_the_device_check(steps)
    started = _apply(deployment, hosts, resolved, steps)
    if started:
        deployment.note_state("starting")
    return started


def finish(
    deployment: Deployment,
    resolved: Resolved,
    hosts: Hosts,
    started: set[str],
    deadline: float,
    sender: Sender,
) -> tuple[str, Results]:
    """Wait for every step. Return the deployment's folder on the first host, and the steps' results."""
    steps = host_plan.steps(resolved)
    plan = resolved.plan
    if plan.before and _drain_comes_first(deployment, resolved, hosts, steps):
        _await_steps(deployment, resolved, hosts, _before_the_device_check(steps), started, deadline, sender)
        running = plan.before.effective.serve
        drain.drain(deployment, hosts.head, running, running, plan.drain_seconds)
        deadline += plan.drain_seconds
        started |= _apply(deployment, hosts, resolved, steps)
    root, results = _await_steps(deployment, resolved, hosts, steps, started, deadline, sender)
    _wrap_up(deployment, resolved, hosts.head, results, started)
    return root, results


def _drain_comes_first(
    deployment: Deployment, resolved: Resolved, hosts: Hosts, steps: list[StepSpec]
) -> bool:
    return drain.is_wanted(deployment, resolved.plan) and DEVICES_STEP in hosts.head.agent.due_steps(steps)


def _before_the_device_check(steps: list[StepSpec]) -> list[StepSpec]:
    return [step for step in steps if step["name"] != DEVICES_STEP]


def _await_steps(
    deployment: Deployment,
    resolved: Resolved,
    hosts: Hosts,
    steps: list[StepSpec],
    started: set[str],
    deadline: float,
    sender: Sender,
) -> tuple[str, Results]:
    clock = deployment.clock
    resumes = 0
    latest: dict[int, StatusReport] = {}
    for _ in clock.polls(math.inf, slowest=min(0.25 * len(hosts.vms), 5)):
        deployment.require_wanted()
        busy = [vm for vm in hosts.vms if not _has_finished(latest.get(vm.worker), steps)]
        latest |= hosts.each(lambda vm: (vm.worker, vm.agent.status()), busy)
        statuses = [latest[vm.worker] for vm in hosts.vms]
        states = {
            spec["name"]: [host["steps"].get(spec["name"], {"status": "absent"}) for host in statuses]
            for spec in steps
        }
        on_the_first = {name: per_host[0] for name, per_host in states.items()}
        results = {name: state["result"] for name, state in on_the_first.items() if state["status"] == "done"}
        host_plan.pin_results(resolved, results)
        deployment.apply(transitions.note_resolved, resolved.pins.all(), resolved.facts)
        _report(deployment, states, started)
        _raise_first_failure(deployment, hosts, states)
        unfinished = {state["status"] for per_host in states.values() for state in per_host} - {"done"}
        if not unfinished:
            return statuses[0]["root"], results
        if unfinished != {"running"}:  # a reboot, or the out-of-memory killer
            resumes += 1
            if resumes > _RESUMES:
                raise InstallError(
                    "The set-up keeps being killed on the VM.", "Look with: tpuctl ssh <id> -- sudo dmesg"
                )
            started |= _apply(deployment, hosts, resolved, steps)
        if clock.monotonic() >= deadline + sender.seconds:
            break
        sender.send_some(states, _titles(states))
    raise InstallError(
        f"The set-up was not finished after {span(resolved.recipe.limits.ready)}.",
        "Raise limits.ready. On a TPU that is kept, the set-up goes on and `tpuctl up <id>` waits for it.",
    )


def _has_finished(status: StatusReport | None, steps: list[StepSpec]) -> bool:
    return status is not None and all(
        status["steps"].get(s["name"], {}).get("status") == "done" for s in steps
    )


def save_compile_cache(deployment: Deployment, resolved: Resolved, hosts: Hosts, results: Results) -> None:
    """Copy what the server has compiled to `cache.bucket`, for the next TPU."""
    if restored := results.get(host_plan.CACHE_STEP):
        spec: SaveCacheSpec = {
            "kind": "save_cache",
            "url": restored["url"],
            "folder": host_plan.cache_folder(resolved.recipe),
        }

        def save(vm: Vm) -> TaskResult:  # each stage of a pipeline compiles its own
            with jobs.temporary(deployment, vm, "cache") as job:
                return job.run(spec, lambda _: None)

        with deployment.step("cache", "Save the cache") as line:
            saved = hosts.each(save)[0]
            line.outcome = saved["summary"]
            line.changed = saved.get("uploaded") != 0
        if warning := saved.get("warning"):
            deployment.context.warn(warning)


def note_saved_weights(deployment: Deployment, resolved: Resolved, head: Vm, results: Results) -> None:
    """Record which weights `cache.bucket` has, and say if it lacks some yet, without waiting for it."""
    if host_plan.KEEP_STEP not in results:
        return
    result = head.agent.status()["steps"].get(host_plan.KEEP_STEP, {}).get("result", {})
    host_plan.pin_saved_weights(resolved, result)
    deployment.apply(transitions.note_resolved, resolved.pins.used, {})
    if problem := result.get("not_saved"):
        deployment.context.warn(f"The weights were not saved for the next TPU. {problem}")
    elif result.get("is_saving"):
        deployment.context.say(
            "The weights are still being saved in cache.bucket. If this TPU ends first, the next goes to the "
            f"Hub. Follow it with: tpuctl logs {deployment.record.id} --step {host_plan.KEEP_STEP}"
        )


def _apply(
    deployment: Deployment,
    hosts: Hosts,
    resolved: Resolved,
    steps: list[StepSpec],
    only: list[str] | None = None,
) -> set[str]:
    shared = cluster.secret(hosts) if cluster.is_wanted(resolved.plan) else {}
    request: ApplyRequest = {
        "steps": steps,
        "only": only,
        "surroundings": host_plan.surroundings(resolved.recipe),
        "recipe": deployment.record.applied(),
        "secret_names": [*resolved.plan.secret_names, *shared],
        "secret_values": {**resolved.plan.secret_values, **shared},
        "worker": 0,
    }

    def apply(vm: Vm) -> list[str]:
        uploads = resolved.recipe.install.files if only is None else []
        if uploads and (folder := vm.agent.uploads(steps)):
            for index, upload in enumerate(uploads):
                transfer.upload(vm.connect(), Path(upload.source), f"{folder}/{index}").require_all()
        return vm.agent.apply({**request, "worker": vm.worker})

    return {name for names in hosts.each(apply) for name in names}


def _titles(names: Collection[str]) -> dict[str, str]:
    titles = {name: _TITLES.get(name) or LogSource("steps", name).label.capitalize() for name in names}
    weights = [name for name in names if LogSource("steps", name).label == "weights"]
    numbered = {name: f"{titles[name]} {number}" for number, name in enumerate(weights, start=1)}
    return titles | numbered if len(weights) > 1 else titles


def _report(deployment: Deployment, states: dict[str, list[TaskState]], started: set[str]) -> None:
    titles = _titles(states)
    for name, per_host in states.items():
        state = min(per_host, key=lambda host: (host["status"] != "failed", host["status"] == "done"))
        status: StepStatus
        if state["status"] == "done":
            status = "done" if name in started else "unchanged"
            detail = state["result"].get("summary", "")
        elif state["status"] == "failed":
            status = "failed"
            detail = ""
        elif state["status"] == "running" and not state["waiting"]:
            status = "running"
            detail = state.get("detail", "")
            started.add(name)  # perhaps by an earlier command
            if any(map(awaited_by, per_host)):  # the sender has its line
                continue
        else:
            continue
        if name == host_plan.FLAGS_STEP and not detail and status != "failed":  # it had nothing to ask
            continue
        deployment.context.emit(
            Event("setup", detail, titles[name], status, stage=LogSource("steps", name).label)
        )


def _raise_first_failure(deployment: Deployment, hosts: Hosts, states: dict[str, list[TaskState]]) -> None:
    def check(vm: Vm) -> None:
        for name, per_host in states.items():
            if per_host[vm.worker]["status"] == "failed":
                error = error_from(per_host[vm.worker]["error"])
                raise explain.explained(error, deployment.record, vm, LogSource("steps", name))

    failed = [vm for vm in hosts.vms if any(h[vm.worker]["status"] == "failed" for h in states.values())]
    hosts.each(check, failed[:1])


def _wrap_up(
    deployment: Deployment, resolved: Resolved, head: Vm, results: Results, started: set[str]
) -> None:
    for name in started:
        if warning := results[name].get("warning"):
            deployment.context.warn(warning)
    frozen = deployment.folder / FROZEN_FILE
    if resolved.recipe.install.method not in ("pip", "source") and "packages" not in results:
        frozen.unlink(missing_ok=True)
    elif started & {"install", "packages"} or not frozen.exists():
        write_atomically(frozen, (head.agent.frozen() or "").encode())
