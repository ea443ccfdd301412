"""Making the record of a new deployment, before anything is requested."""

import secrets

from tpuctl.cloud.provider import ForeignAnswerError, Target
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.errors import CredentialsError, TpuctlError
from tpuctl.plan.plan import Plan
from tpuctl.state.record import Record, ServiceParts


def new_deployment(context: Context, plan: Plan, target: Target) -> Deployment:
    plan.require_token()
    record = new_record(context, plan, target, secrets.token_hex(4), context.cloud(target).account())
    _point_out_namesakes(context, record)
    context.store.add(record)
    return Deployment(context, record)


def new_record(context: Context, plan: Plan, target: Target, deployment_id: str, account: str) -> Record:
    recipe = plan.effective
    return Record(
        id=deployment_id,
        name=recipe.name,
        created_at=context.clock.now(),
        owner=labels.owner_of(account),
        project=target.project,
        endpoint=target.endpoint,
        sandbox=target.sandbox,
        accelerator=recipe.tpu.type,
        ssh_user=recipe.ssh.user,
        recipe=plan.requested.to_json(),
        effective=recipe.to_json(),
        model_facts=dict(plan.facts),
        lifetime_given_here=recipe.limits.lifetime,
        checks_flags=plan.checks_flags,
        sandbox_runs_commands=plan.run_setup,
        service=ServiceParts() if recipe.service else None,
        enforced_by="none" if recipe.tpu.existing else None,
    )


def _point_out_namesakes(context: Context, record: Record) -> None:
    try:
        resources = context.cloud(record.target).list_all().resources
    except (CredentialsError, ForeignAnswerError):
        raise
    except TpuctlError as error:
        if unreadable := context.store.unreadable():  # `up` may be meant for that one
            raise unreadable[0] from error
        context.warn(f"Could not look for another deployment called {record.name}. {error.message}")
        return
    for resource in resources:
        if resource.labels.get(labels.NAME) != record.name:
            continue
        other = resource.labels.get(labels.ID, "")
        if context.store.exists(other):
            context.store.load(other)  # raises if it cannot be read, since `up` may be meant for that one
        if resource.labels.get(labels.OWNER) == record.owner:
            context.warn(
                f"You have another deployment called {record.name} that this machine has no record of: "
                f"{resource.ref.id} in {resource.ref.zone}, {resource.detail}. "
                f"It is left as it is; `tpuctl attach {other} {record.target.flags}` would use it."
            )
