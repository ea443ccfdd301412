"""`up` and `restart`: look at what is there, and do what is missing."""

import secrets

from tpuctl.cloud.provider import Resource, ResourceState, Target
from tpuctl.errors import CredentialsError, RecipeError, TpuctlError
from tpuctl.events import step
from tpuctl.lifecycle import down, labels
from tpuctl.lifecycle.acquire import acquire
from tpuctl.lifecycle.context import Context
from tpuctl.lifecycle.deployment import Deployment
from tpuctl.lifecycle.failure import Decide, cleaning_up
from tpuctl.lifecycle.plan import Plan
from tpuctl.lifecycle.serve import Serving
from tpuctl.lifecycle.setup import set_up
from tpuctl.lifecycle.vm import BOOT_SECONDS, Fleet
from tpuctl.recipe.diff import changes
from tpuctl.state.record import Record

# What Google fixes when it creates the TPU.
_SHAPE = ("tpu.", "ssh.user")


def new_deployment(context: Context, plan: Plan, target: Target) -> Deployment:
    plan.require_token()
    recipe = plan.recipe
    record = Record(
        id=secrets.token_hex(4),
        name=recipe.name,
        created_at=context.clock.now(),
        owner=labels.owner_of(context.cloud(target).account()),
        project=target.project,
        endpoint=target.endpoint,
        sandbox=target.sandbox,
        accelerator=recipe.tpu.type,
        ssh_user=recipe.ssh.user,
        recipe=plan.requested.to_json(),
        effective=recipe.to_json(),
    )
    _point_out_namesakes(context, record)
    context.store.add(record)
    return Deployment(context, record)


def up(deployment: Deployment, plan: Plan, decide: Decide) -> None:
    with deployment.exclusive():
        found = _live_tpu(deployment, plan)
        with cleaning_up(deployment, decide):
            _adopt(deployment, plan)
            acquire(deployment, plan.recipe, found)
            _converge(deployment, plan, restart=False)


def restart(deployment: Deployment, plan: Plan) -> None:
    """Apply the plan to the TPU that is there, and start the server anew even if nothing changed."""
    with deployment.exclusive():
        _require_same_shape(deployment.record, plan)
        deployment.require_tpu()
        with cleaning_up(deployment, lambda *_: "keep"):
            _adopt(deployment, plan)
            _converge(deployment, plan, restart=True)


def _converge(deployment: Deployment, plan: Plan, restart: bool) -> None:
    context = deployment.context
    with Fleet(deployment, patience=BOOT_SECONDS) as fleet:
        with step(context.emit, "SSH") as line:
            line.changed = not all(host.host_key for host in deployment.record.hosts)
            fleet.each(lambda vm: vm.connect(line.progress))
            line.outcome = f"{deployment.record.ssh_user}@{deployment.record.hosts[0].address}"
        deadline = context.clock.monotonic() + plan.recipe.limits.ready
        root, results = set_up(deployment, plan, fleet, deadline)
        Serving(deployment, plan, fleet.head, deadline).converge(root, results, restart)
    deployment.note_state("ready")


def _live_tpu(deployment: Deployment, plan: Plan) -> Resource | None:
    """The request to go on with. A dead one holds quota, so it is removed."""
    found = deployment.look()
    attempts = deployment.record.open_attempts
    unsettled = not found and any(attempt.outcome == "pending" for attempt in attempts)
    alive = found and not found.is_dead and found.state is not ResourceState.DELETING
    if alive or unsettled or plan.recipe.tpu.project != deployment.record.project:
        _require_same_shape(deployment.record, plan)
        return found
    plan.require_token()
    if attempts:
        deployment.context.say(
            f"The earlier TPU is {found.detail if found else 'gone'}; requesting a new one."
        )
        down.remove(deployment, attempts)
    return None


def _require_same_shape(record: Record, plan: Plan) -> None:
    differences = [c for c in changes(record.effective, plan.recipe.to_json()) if c.key.startswith(_SHAPE)]
    if differences:
        listed = "".join(f"\n  {change}" for change in differences)
        raise RecipeError(
            f"{record.name} already has a TPU, and these cannot change on one that exists:{listed}",
            f"Nothing was changed. Use --name for a second TPU, or `tpuctl down {record.name}` first.",
        )


def _adopt(deployment: Deployment, plan: Plan) -> None:
    differences = changes(deployment.record.recipe, plan.requested.to_json())
    if differences:
        deployment.context.say("The recipe has changed:" + "".join(f"\n  {change}" for change in differences))
    with deployment.edit() as record:
        record.recipe, record.effective = plan.requested.to_json(), plan.recipe.to_json()
        record.accelerator, record.ssh_user = plan.recipe.tpu.type, plan.recipe.ssh.user
        record.pins = plan.pins.with_recorded()


def _point_out_namesakes(context: Context, record: Record) -> None:
    try:
        resources = context.cloud(record.target).list_all().resources
    except CredentialsError:
        raise
    except TpuctlError as error:
        context.warn(f"Could not look for another deployment called {record.name}. {error.message}")
        return
    for resource in resources:
        if (resource.labels.get(labels.NAME), resource.labels.get(labels.OWNER)) == (
            record.name,
            record.owner,
        ):
            context.warn(
                f"You have another deployment called {record.name} that this machine has no record of: "
                f"{resource.ref.id} in {resource.ref.zone}, {resource.detail}. It is left as it is."
            )
