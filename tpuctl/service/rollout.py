"""`up`, `scale` and `rollback` of a service, from the user's machine: the controller does the rest."""

import contextlib
import secrets
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from tpuctl import errors
from tpuctl.cloud.dialects import places_of
from tpuctl.deployment import attach, converge, replacement
from tpuctl.deployment.core import timeline
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.failure import Policy, cleaning_up
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import BOOT_SECONDS, Hosts, Vm
from tpuctl.deployment.serving import address, applied, expose, firewall
from tpuctl.deployment.tpu import acquire, limits
from tpuctl.errors import CapacityError, Hangup, OvertakenError, ServerError, TpuctlError, UsageError
from tpuctl.events import Event, StepStatus
from tpuctl.plan.gather import files_in
from tpuctl.plan.plan import Plan
from tpuctl.recipe.service import Replicas
from tpuctl.service import controller_vm, shipping
from tpuctl.service.wanted import Revision
from tpuctl.ssh import transfer
from tpuctl.state import transitions
from tpuctl.state.record import Phase
from tpuctl.state.service_report import ReplicaStatus, Report

_SILENT_SECONDS = 90  # of the loop or HAProxy, after which waiting for them is given up
_FILES = "files.tar"


def up(
    deployment: Deployment,
    plan: Plan,
    policy: Policy,
    *,
    resumes: bool = False,
    detach: bool = False,
    restarts: bool = False,
) -> list[Phase]:
    """Make or repair the controller, and give it the plan. Unless `detach`, wait for the replicas."""
    with deployment.exclusive():
        needs_new = replacement.prepare_for_new_tpu(deployment, plan, is_automatic=False)
        if not needs_new:
            controller_vm.require_it_can_change(deployment.record, plan.effective, deployment.clock.now())
        # One that a detached `up` has left serving may never have been seen ready here.
        was_handed_over = deployment.record.service and deployment.record.service.may_have_replicas
        if was_handed_over and needs_new:
            deployment.apply(transitions.note_service_in_use, deployment.clock.now())
        policy = "keep" if was_handed_over and not resumes else policy
        with cleaning_up(deployment, policy, resumes), timeline.recording(deployment) as phases:
            converge.store_plan(deployment, plan)
            _acquire_controller(deployment, plan, needs_new)
            with Hosts(deployment, patience=BOOT_SECONDS) as hosts:
                converge.connect(deployment, hosts)
                controller = Controller(deployment, hosts.head)
                limits.arm(
                    deployment,
                    controller_vm.recipe_for(deployment.record, plan.effective),
                    plan.before,
                    hosts,
                )
                shipping.install(deployment, plan, hosts.head)
                _hand_over(deployment, plan, controller, hosts.head, restarts)
                if not detach:
                    _follow(deployment, controller)
    return phases


def scale(deployment: Deployment, replicas: Replicas, detach: bool) -> Report:
    bounds = replicas.model_dump()
    return _change(deployment, lambda controller, by: controller.scale(bounds, by), detach, may_fail=False)


def roll_back(deployment: Deployment, detach: bool) -> Report:
    token = secrets.token_hex(8)
    return _change(deployment, lambda controller, by: controller.roll_back(by, token), detach, may_fail=True)


def restart(deployment: Deployment, plan: Plan) -> list[Phase]:
    """Replace every replica, one at a time, even if nothing has changed."""
    deployment.require_tpu()
    return up(deployment, plan, "keep", restarts=True)


def catch_up(deployment: Deployment, is_from_record: bool) -> None:
    """Take in what other machines have changed, if the controller answers."""
    applied.pull_limits(deployment)
    report = None
    if deployment.record.hosts and deployment.record.hosts[0].host_key:
        with contextlib.suppress(TpuctlError), Hosts(deployment, timeout=10) as hosts:
            report = Controller(deployment, hosts.head).catch_up()
    if report and is_from_record:
        applied.require_the_same_uploads(deployment.record, report.applied)


def apply_exposure(deployment: Deployment, plan: Plan) -> str | None:
    """Open the service as `service.expose` says, and return the key if that is new."""
    wanted = plan.effective.service and plan.effective.service.expose
    if wanted:
        own_files = [path for path in (wanted.cert, wanted.key) if path]
        return expose.expose(deployment, expose.Wanted(wanted.ranges, wanted.port, own_files, new_key=False))
    return None


def _change(
    deployment: Deployment, ask: Callable[[Controller, str], None], detach: bool, may_fail: bool
) -> Report:
    deployment.require_wanted()
    if not deployment.record.service:
        raise UsageError(
            f"{deployment.record.name} is one TPU, and not a service.",
            "A recipe with `service:` makes one. The shipped qwen2-service is an example.",
        )
    attach.follow_if_replaced(deployment)
    deployment.require_tpu()
    with Hosts(deployment, patience=60) as hosts:
        controller = Controller(deployment, hosts.head)
        controller.require_report()
        ask(controller, deployment.provider.account())
        return controller.require_report() if detach else _follow(deployment, controller, may_fail)


def _acquire_controller(deployment: Deployment, plan: Plan, is_new: bool) -> None:
    if (
        is_new and deployment.record.resources
    ):  # a new controller takes over the address, if that is still there
        address.look_for(deployment)
    acquire.acquire(deployment, controller_vm.recipe_for(deployment.record, plan.effective))
    address.reserve(deployment)
    firewall.open_to_the_controller(deployment)


def _hand_over(deployment: Deployment, plan: Plan, controller: Controller, vm: Vm, restarts: bool) -> None:
    record = deployment.record
    revision = Revision.of(plan)
    assert record.service and plan.effective.service
    has_predecessor = record.service.may_have_replicas
    earlier = controller.report()
    was_exposed = (
        earlier.applied["effective"] if earlier else plan.before and plan.before.effective_json
    ) or {}
    is_closing = bool(was_exposed.get("service", {}).get("expose")) and not plan.effective.service.expose
    if is_closing and earlier:  # first, so that it is closed whatever becomes of the update
        _close(deployment)
    if revision.upload_digests and not controller.has_files(revision.upload_digests):
        _send_files(deployment, plan, controller, vm)
    deployment.apply(transitions.set_may_have_replicas, True)
    deployment.apply(transitions.add_replica_places, places_of(plan.effective.tpu))
    deployment.require_wanted()
    identity = {"id": record.id, "name": record.name, "owner": record.owner, "project": record.project}
    controller.set(
        {
            "identity": {
                **identity,
                "sandbox": record.sandbox,
                "port": plan.effective.serve[0].port,
                "has_predecessor": has_predecessor,
            },
            "revision": revision.model_dump(mode="json"),
            "service": revision.effective["service"],
            "token": secrets.token_hex(8),
            "restarts": restarts,
            "by": deployment.provider.account(),
        }
    )
    controller.catch_up()
    if lost := deployment.record.service and deployment.record.service.lost_exposure:
        expose.restore(deployment, controller, lost)
    if is_closing and not earlier:
        _close(deployment)
    if (exposure := deployment.record.exposure) and exposure.allow:  # a narrower `allow` must not wait either
        apply_exposure(deployment, plan)


def _close(deployment: Deployment) -> None:
    expose.stop(deployment)
    deployment.context.say("`service.expose` was removed, so it is no longer exposed.")


def _send_files(deployment: Deployment, plan: Plan, controller: Controller, vm: Vm) -> None:
    """Give the controller `install.files`, each under its number, for every replica to come."""
    with deployment.step("files", "Files"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, _FILES)
        with tarfile.open(path, "w", dereference=True) as archive:
            for index, upload in enumerate(plan.effective.install.files):
                source = Path(upload.source)
                if source.is_dir():
                    archive.add(source, f"{index}/{source.name}", recursive=False)
                for file in files_in(source):
                    archive.add(file, Path(str(index), source.name, file.relative_to(source)))
        transfer.upload(vm.connect(), path, f".tpuctl/{deployment.record.id}/{_FILES}").require_all()
        controller.put_files(list(plan.upload_digests), _FILES)


def _follow(deployment: Deployment, controller: Controller, may_fail: bool = True) -> Report:
    """Show the replicas until the change is through, or raise why it is not. The controller carries on."""
    clock = deployment.clock
    first = controller.require_report()
    shown: dict[str, ReplicaStatus] = {}
    heard_at = clock.monotonic()
    seen_at = first.seen_at
    try:
        for _ in clock.polls(float("inf"), slowest=2):
            deployment.require_wanted()
            report = controller.require_report()
            if report.seen_at != seen_at and report.under_way is not None:
                seen_at = report.seen_at
                heard_at = clock.monotonic()
            _show(deployment, report, shown)
            if report.serving and not deployment.record.tpu_was_ready:
                deployment.note_state("ready")
            if report.revision != first.revision:
                raise OvertakenError(f"Another command has asked for revision {report.revision} meanwhile.")
            if report.turn >= first.asked_turn and _is_through(deployment, report, may_fail):
                deployment.note_state("ready")
                return report
            if clock.monotonic() - heard_at > _SILENT_SECONDS:
                log = "access" if report.loop_runs and report.seen_at else "controller"
                what = "HAProxy" if log == "access" else "The loop"
                raise ServerError(
                    f"{what} does not run on the controller.", f"Look with: tpuctl logs <id> --step {log}"
                )
    except KeyboardInterrupt as interrupt:
        if deployment.record.tpu_was_ready or isinstance(interrupt, Hangup):
            deployment.context.say(
                "The controller goes on with it. `tpuctl status <id>` shows how far it is."
            )
        raise
    raise AssertionError


def _is_through(deployment: Deployment, report: Report, may_fail: bool) -> bool:
    has_answered = report.serving == report.revision
    if (
        report.failure
        and (report.is_halted or (may_fail and not has_answered))
        and not (report.is_settled and not may_fail)
    ):
        error = errors.from_json(report.failure)
        if report.update_failed:
            error.message = (
                f"Revision {report.revision} has failed, and {report.serving} serves on. {error.message}"
            )
        raise error
    if report.shortage and report.serving and (has_answered or not may_fail):
        short = f"{report.ready} of {report.target} replicas are ready. {report.shortage}"
        is_unfinished = any(
            one.revision != report.serving and one.state == "ready" for one in report.replicas
        )
        is_granted = any(one.state in ("provisioning", "starting") for one in report.replicas)
        if is_granted:
            return False
        if is_unfinished or not report.ready:
            raise CapacityError(
                short, "The controller goes on trying. `tpuctl rollback <id>` undoes an update."
            )
        deployment.context.warn(f"{short}\nThe controller goes on trying.")
        return True
    if report.is_settled and not (has_answered or report.target):
        deployment.context.warn(f"service.replicas is 0, so revision {report.revision} has not been tried.")
    return report.is_settled


def _show(deployment: Deployment, report: Report, shown: dict[str, ReplicaStatus]) -> None:
    """Give each replica that is changing a line of the checklist."""
    now = {replica.id: replica for replica in report.replicas}
    for replica in {**shown, **now}.values():
        status: StepStatus = "running"
        text = f"{replica.state}{f': {replica.detail}' if replica.detail else ''}"
        if replica.id not in now:
            status, text = (
                ("failed", replica.detail)
                if replica.detail and replica.state == "deleting"
                else ("done", "deleted")
            )
        elif replica.state == "ready":
            status = "done"
            text = f"{replica.accelerator}, {replica.capacity} in {replica.zone}, revision {replica.revision}"
        if status == "running":
            shown[replica.id] = replica
        elif not shown.pop(replica.id, None):
            continue
        deployment.context.emit(Event("replica", text.partition("\n")[0], replica.name, status))
