"""Bringing a deployment to its plan: look at what is there, and do what is missing."""

import contextlib

from tpuctl.deployment import replacement
from tpuctl.deployment.core import recovery, timeline
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.core.helpers import Helper
from tpuctl.deployment.failure import Policy, cleaning_up
from tpuctl.deployment.hosts import login
from tpuctl.deployment.hosts.vm import BOOT_SECONDS, Hosts
from tpuctl.deployment.serving import applied, cluster, setup
from tpuctl.deployment.serving.sender import Sender
from tpuctl.deployment.serving.serve import Serving, confirm_ready
from tpuctl.deployment.tpu import budget, limits
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.errors import FlagsRefusedError, PreemptedError, RecipeError, ServerError
from tpuctl.plan import server_settings
from tpuctl.plan.host_plan import FLAGS_STEP
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.diff import changes
from tpuctl.state import transitions
from tpuctl.state.record import FOLDER_PIN, Phase, Record

_FIXED_AT_CREATION = ("tpu.", "ssh.user", "ssh.key_file")


def converge(
    deployment: Deployment,
    plan: Plan,
    policy: Policy,
    only_queue: bool = False,
    is_automatic: bool = False,
    resumes: bool = False,
) -> list[Phase]:
    """Get a TPU unless there is one, and serve the plan on it. Return how long each phase took.

    `policy` says what becomes of the TPU if that fails. `is_automatic` is for the guardian's replacement.
    With `resumes` the caller tries again, so a failure that may pass gives nothing up.
    """
    with deployment.exclusive():
        needs_new_tpu = replacement.prepare_for_new_tpu(deployment, plan, is_automatic)
        if not needs_new_tpu:
            require_it_can_change(deployment.context, deployment.record, plan)
        with cleaning_up(deployment, policy, resumes), timeline.recording(deployment) as phases:
            store_plan(deployment, plan)
            _acquire_and_bring_up(deployment, Resolved(plan), only_queue)
    return phases


def restart(deployment: Deployment, plan: Plan) -> list[Phase]:
    """Apply the plan to the TPU that is there, and start the servers anew even if nothing changed."""
    with deployment.exclusive():
        require_it_can_change(deployment.context, deployment.record, plan)
        budget.require_some_left(deployment.context, deployment.record, plan.effective, is_a_change=True)
        deployment.require_tpu()
        with cleaning_up(deployment, "keep"), timeline.recording(deployment) as phases:
            store_plan(deployment, plan)
            _bring_up(deployment, Resolved(plan), restart=True)
    return phases


def _acquire_and_bring_up(deployment: Deployment, resolved: Resolved, only_queue: bool) -> None:
    """Get a TPU and serve on it. If it is preempted meanwhile and may be replaced, start again."""
    while True:
        try:
            ownership_of(deployment).acquire(resolved.recipe, only_queue)
            if not only_queue:
                _bring_up(deployment, resolved, restart=False)
            return
        except PreemptedError as error:
            refusal = recovery.reason_not_to_replace(deployment.record, deployment.clock.now())
            if refusal or not resolved.plan.can_set_up_a_new_tpu:
                raise
            deployment.context.warn(f"{error.message} Requesting another.")
            replacement.delete_lost_tpu(
                deployment, is_automatic=True, keeps_lifetime=True, was_preempted=True
            )


def _bring_up(deployment: Deployment, resolved: Resolved, restart: bool) -> None:
    """Take an ACTIVE TPU to servers that have answered."""
    _reap_losers(deployment)
    with Hosts(deployment, patience=BOOT_SECONDS) as hosts:
        connect(deployment, hosts)
        _mark_ready_if_serving(deployment, hosts)
        applied.take_turn(deployment, hosts.head, resolved.plan)
        deadline = deployment.clock.monotonic() + resolved.recipe.limits.ready
        started = _arm_limits_and_begin_setup(deployment, resolved, hosts)
        sender = Sender(deployment, resolved, hosts)
        try:
            root, results = setup.finish(deployment, resolved, hosts, started, deadline, sender)
        except FlagsRefusedError:
            if resolved.before:
                _undo_server_changes(deployment, resolved.before, hosts)
            raise
        Serving(deployment, resolved, hosts, deadline + sender.seconds).converge(root, results, restart)
        hosts.head.agent.remember(deployment.record.applied())
        deployment.note_state("ready")
        setup.save_compile_cache(deployment, resolved, hosts, results)
        setup.note_saved_weights(deployment, resolved, hosts.head, results)


def store_plan(deployment: Deployment, plan: Plan) -> None:
    if differences := changes(deployment.record.requested_json, plan.requested.to_json()):
        deployment.context.say("The recipe has changed:" + "".join(f"\n  {change}" for change in differences))

    def store(record: Record) -> None:
        transitions.set_recipe(record, plan.requested, plan.effective, plan.in_the_file)
        transitions.note_resolved(record, {**plan.earlier_pins, **plan.pins}, plan.facts)
        ray_port = plan.ray_port if cluster.is_wanted(plan) else None
        transitions.set_plan_options(record, plan.upload_digests, ray_port, plan.checks_flags, plan.run_setup)

    deployment.apply(store)


def _reap_losers(deployment: Deployment) -> None:
    """Leave the requests that lost a race, and could not be deleted yet, to the reaper."""
    if losers := deployment.record.withdrawn:
        zones = ", ".join(attempt.zone for attempt in losers)
        deployment.context.say(
            f"The request in {zones} is being deleted in the background. If granted, it bills till then."
        )
        Helper(deployment, "reaper").ensure()


def connect(deployment: Deployment, hosts: Hosts) -> None:
    with deployment.step("ssh", "SSH") as line:
        line.changed = not all(host.host_key for host in deployment.record.hosts)
        hosts.each(lambda vm: vm.connect(line.progress))
        record = deployment.record
        line.outcome = f"{login.user_of(record)}@{record.hosts[0].address}"
        if record.logs_in_by == "os-login":
            line.outcome += ", by OS Login"
        if len(hosts.vms) > 1:
            line.outcome += f", and {len(hosts.vms) - 1} more"


def _mark_ready_if_serving(deployment: Deployment, hosts: Hosts) -> None:
    """Mark the TPU ready if its servers answer, as after a killed `up`, so that no failure deletes it."""
    if deployment.record.servers and not deployment.record.tpu_was_ready:
        with contextlib.suppress(ServerError):
            confirm_ready(deployment, hosts.head, hosts.head.agent.status())


def _arm_limits_and_begin_setup(deployment: Deployment, resolved: Resolved, hosts: Hosts) -> set[str]:
    """Do both, and return the names of the steps that were started.

    Google can take many seconds over the limits, so a fresh VM begins its set-up first. On one that
    serves, nothing is touched until the limits hold.
    """
    ownership = ownership_of(deployment)
    if deployment.record.servers:
        ownership.arm_limits(resolved.recipe, resolved.before, hosts)
        return setup.begin(deployment, resolved, hosts)
    started = setup.begin(deployment, resolved, hosts)
    ownership.arm_limits(resolved.recipe, resolved.before, hosts)
    return started


def _undo_server_changes(deployment: Deployment, before: Record, hosts: Hosts) -> None:
    """Record that the servers run as before, so that a plain `restart` does not repeat the mistake."""
    of_servers = ("model:", "format:", "chips:", FOLDER_PIN, *server_settings.PIN_PREFIXES)
    deployment.apply(transitions.restore_servers, before, of_servers)
    # A new TPU must not inherit an earlier one's `ready`, or no failure would delete it.
    if before.current and before.current.ref in [attempt.ref for attempt in deployment.record.wanted]:
        deployment.note_state(before.state)
    hosts.head.agent.remember(deployment.record.applied())
    hosts.each(lambda vm: vm.agent.forget_step(FLAGS_STEP))


def require_it_can_change(context: Context, record: Record, plan: Plan) -> None:
    """Raise if the plan changes what Google fixed when it made the TPU, or would end it at once."""
    tpu = plan.effective.tpu
    free = ["tpu.race", "tpu.on_preempt"]
    # The zones and kinds of capacity may change, as long as they still allow what is there.
    if all(attempt.zone in tpu.zones for attempt in record.wanted):
        free.append("tpu.zones")
    if all(attempt.capacity in tpu.capacity for attempt in record.wanted):
        free.append("tpu.capacity")
    changed = changes(record.effective_json, plan.effective.to_json())
    differences = [one for one in changed if one.key.startswith(_FIXED_AT_CREATION) and one.key not in free]
    if differences:
        listed = "".join(f"\n  {change}" for change in differences)
        raise RecipeError(
            f"{record.name} already has a TPU, and these cannot change on one that exists:{listed}",
            f"Nothing was changed. Use --name for a second TPU, or `tpuctl down {record.id} --force` first.",
        )
    limits.require_reachable_deadline(record, plan.effective, context.clock.now())
