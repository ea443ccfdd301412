"""`extend`."""

from tpuctl.clock import rfc3339
from tpuctl.deployment.attach import follow_if_replaced
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.tpu import limits
from tpuctl.deployment.tpu.ownership import ownership_of


def extend(deployment: Deployment, seconds: int) -> None:
    deployment.require_wanted()
    follow_if_replaced(deployment)
    ownership_of(deployment).extend(seconds)
    deployment.context.say(f"{deployment.record.name} is now {limits.describe(deployment.record)}.")
    record = deployment.record
    if record.budget_ends_at and record.deadline and record.budget_ends_at < record.deadline:
        deployment.context.warn(
            f"Its budget ends it sooner, at about {rfc3339(record.budget_ends_at)}. "
            f"Raise that with: tpuctl up {record.id} --set limits.budget=DOLLARS"
        )
