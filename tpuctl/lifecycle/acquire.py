"""Getting a TPU: the request is written down, then sent, then waited for."""

import contextlib
import uuid
from datetime import timedelta
from typing import Literal

from tpuctl.clock import span
from tpuctl.cloud.provider import Resource, ResourceState, TpuRequest, UncertainCreateError
from tpuctl.errors import CloudUnavailableError, QueueTimeoutError, TpuctlError
from tpuctl.events import Step, step
from tpuctl.lifecycle import labels
from tpuctl.lifecycle.deployment import Deployment
from tpuctl.recipe.models import Recipe
from tpuctl.ssh.keys import ensure_key
from tpuctl.state.record import Attempt, Record

# Provisioning has been seen to take two hours and then succeed.
PROVISIONING_LIMIT = timedelta(hours=3)


def tpu_request(record: Record, attempt: Attempt, recipe: Recipe, public_key: str) -> TpuRequest:
    tpu, user = recipe.tpu, recipe.ssh.user
    assert tpu.runtime_version
    return TpuRequest(
        ref=attempt.ref,
        request_id=attempt.request_id,
        accelerator=tpu.type,
        runtime_version=tpu.runtime_version,
        valid_for=recipe.limits.queue,
        network=tpu.network,
        subnetwork=tpu.subnetwork,
        service_account=tpu.service_account,
        labels={**tpu.labels, **labels.labels_for(record)},
        tags=[labels.network_tag(record)],
        metadata={"ssh-keys": f"{user}:{public_key} {user}"},
    )


def acquire(deployment: Deployment, recipe: Recipe, found: Resource | None) -> None:
    """Return once the TPU is ACTIVE. `found` is the live request that the deployment has, if any."""
    with step(deployment.context.emit, "TPU") as line:
        line.changed = not (found and found.state is ResourceState.ACTIVE)
        if not found:
            line.progress(f"requesting {recipe.tpu.type} in {recipe.tpu.zones[0]}")
            _request(deployment, recipe)
        if line.changed:
            _wait(deployment, recipe, line)
        line.outcome = f"{recipe.tpu.type} in {deployment.record.zone}, project {deployment.record.project}"


def _request(deployment: Deployment, recipe: Recipe) -> None:
    public_key = ensure_key(deployment.key_file)
    with deployment.edit() as record:
        # An attempt with no known outcome is sent again as it is, so that it cannot become two.
        if record.intent == "up" and not record.open_attempts:
            resource_id = labels.next_resource_id(record)
            record.resources.append(
                Attempt(zone=recipe.tpu.zones[0], resource_id=resource_id, request_id=str(uuid.uuid4()))
            )
            record.state = "queued"
    deployment.require_wanted()
    attempt = deployment.record.open_attempts[-1]
    sent_before = attempt.sent_at is not None

    def before_sending() -> None:
        with deployment.edit() as record:
            if record.intent == "up":
                record.attempt(attempt.resource_id).sent_at = deployment.context.clock.now()
        deployment.require_wanted()

    try:
        deployment.provider.create(
            tpu_request(deployment.record, attempt, recipe, public_key), before_sending
        )
    except UncertainCreateError:
        if not deployment.look():
            raise
    except TpuctlError:
        if not sent_before:
            # A refusal makes no TPU, but it may leave a FAILED request, which holds quota.
            with contextlib.suppress(TpuctlError):
                deployment.look()
            _settle(deployment, attempt, "gone")
        raise
    _settle(deployment, attempt, "created")


def _settle(deployment: Deployment, attempt: Attempt, outcome: Literal["created", "gone"]) -> None:
    with deployment.edit() as record:
        if record.attempt(attempt.resource_id).outcome == "pending":
            record.attempt(attempt.resource_id).outcome = outcome


def _wait(deployment: Deployment, recipe: Recipe, line: Step) -> None:
    clock = deployment.context.clock
    queued_at = deployment.record.open_attempts[-1].sent_at or clock.now()
    deadline = queued_at + timedelta(seconds=recipe.limits.queue)
    provisioning = False
    for _ in clock.polls(float("inf"), slowest=10):
        try:
            resource = deployment.require_tpu()
        except CloudUnavailableError as error:
            # The request lives on while this machine is offline.
            if clock.now() > deadline or error.billing is False:
                raise
            line.progress(f"no answer from Google, still trying ({error.message})")
            continue
        if resource.state is ResourceState.ACTIVE and deployment.record.hosts:
            return
        if resource.state is not ResourceState.QUEUED and not provisioning:
            provisioning, deadline = True, clock.now() + PROVISIONING_LIMIT
            deployment.note_state("provisioning")
        line.progress(
            f"{'provisioning' if provisioning else 'queued'} in {resource.ref.zone} ({resource.detail})"
        )
        if clock.now() > deadline:
            limit = PROVISIONING_LIMIT.total_seconds() if provisioning else recipe.limits.queue
            raise QueueTimeoutError(
                f"The TPU was still {resource.detail} after {span(limit)}.",
                "Try another --zone, or raise limits.queue.",
            )
