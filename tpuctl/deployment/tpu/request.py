"""One request for a TPU: written down, then sent."""

import contextlib
import math
import uuid
from collections.abc import Sequence

from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import ForeignAnswerError, NotSentError, TpuRequest, UncertainCreateError
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import login
from tpuctl.deployment.tpu import budget, limits, startup
from tpuctl.errors import RateLimitError, TpuctlError
from tpuctl.plan.head_start import head_start
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight.known_models import known_facts
from tpuctl.preflight.memory import GIB
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.service import CONTROLLER_DISK_GIB
from tpuctl.state import transitions
from tpuctl.state.record import Attempt, Record

_GIB_BESIDE_WEIGHTS = 100
_UNKNOWN_MODEL_GIB = 200


def new_attempts(
    record: Record, recipe: Recipe, choices: Sequence[tuple[str, str]], valid_for: int
) -> list[Attempt]:
    """Return an attempt for each zone and kind of capacity, each with an id of its own."""
    attempts: list[Attempt] = []
    for zone, capacity in choices:
        so_far = record.model_copy(update={"resources": [*record.resources, *attempts]})
        attempts.append(_new_attempt(so_far, recipe, zone, capacity, valid_for))
    return attempts


def _new_attempt(record: Record, recipe: Recipe, zone: str, capacity: str, valid_for: int) -> Attempt:
    started_at = record.search.started_at if record.search else record.created_at
    return Attempt(
        api=recipe.tpu.api,
        zone=zone,
        capacity=capacity,
        resource_id=labels.next_resource_id(record),
        request_id=str(uuid.uuid4()),
        valid_for=valid_for,
        run_duration=limits.run_duration(record, recipe, capacity, started_at),
        boot_disk_gib=_boot_disk_gib(record, recipe)
        if DIALECTS[recipe.tpu.api].sizes_the_boot_disk
        else None,
    )


def _boot_disk_gib(record: Record, recipe: Recipe) -> int:
    if record.service:
        return CONTROLLER_DISK_GIB
    if recipe.tpu.boot_disk:
        return recipe.tpu.boot_disk
    recorded = {version.rpartition("@")[0]: facts for version, facts in record.model_facts.items()}
    models = {server.model for server in recipe.serve if server.is_downloaded and not server.download_dir}
    known = [recorded.get(model) or known_facts(model) for model in models]
    return _GIB_BESIDE_WEIGHTS + sum(
        math.ceil(1.2 * facts.download_bytes / GIB) if facts else _UNKNOWN_MODEL_GIB for facts in known
    )


def tpu_request(
    context: Context, record: Record, attempt: Attempt, recipe: Recipe, public_key: str
) -> TpuRequest:
    tpu = recipe.tpu
    user = recipe.ssh.user
    parent = record.replica_of
    address = record.service.address if record.service else None
    assert tpu.runtime_version
    return TpuRequest(
        ref=attempt.ref,
        request_id=attempt.request_id,
        accelerator=tpu.type,
        runtime_version=tpu.runtime_version,
        valid_for=attempt.valid_for or recipe.limits.queue,
        capacity=attempt.capacity,
        reservation=tpu.reservation,
        calendar_mode=tpu.reservation_mode == "calendar",
        run_duration=attempt.run_duration,
        network=tpu.network,
        subnetwork=tpu.subnetwork_in(attempt.zone),
        public_ip=tpu.public_ip,
        boot_disk_gib=attempt.boot_disk_gib,
        disks=[(disk.name, disk.mode == "read-only") for disk in tpu.disks],
        service_account=tpu.service_account,
        labels={**tpu.labels, **labels.labels_for(record), **labels.of_a_replacement(record)},
        tags=[labels.network_tag(record), *([labels.replica_tag(parent.id)] if parent else [])],
        is_plain_vm=bool(record.service),
        address=address.value if address else None,
        metadata={
            "ssh-keys": f"{user}:{public_key} {user}",
            "startup-script": startup.with_prefetch(
                record.id, head_start(Resolved.of_recipe(recipe, record))
            ),
            **limits.metadata_for(record, attempt, recipe),
            **budget.as_metadata(context, record, attempt, {}),
        },
    )


def send(deployment: Deployment, attempt: Attempt, recipe: Recipe) -> None:
    """Send a request. One with no known outcome is sent again as it is, so that it cannot become two."""
    request = tpu_request(
        deployment.context, deployment.record, attempt, recipe, login.public_key(deployment)
    )
    sent_before = attempt.sent_at is not None

    def before_sending() -> None:
        deployment.apply(transitions.note_sending, attempt.resource_id, deployment.clock.now())
        deployment.require_wanted()

    try:
        deployment.provider.create(request, before_sending)
    except UncertainCreateError:
        found = None
        with contextlib.suppress(TpuctlError):  # a read that fails leaves it just as uncertain
            found = deployment.refresh(attempt)
        if not found:
            raise
    except (RateLimitError, NotSentError):
        # Nothing was made, and the same request will do later.
        deployment.apply(transitions.note_not_sent, attempt.resource_id, attempt.sent_at)
        raise
    except TpuctlError:
        # A refusal makes no TPU, but it may leave a FAILED request, which holds quota.
        is_googles_refusal = True
        try:
            deployment.refresh(attempt)
        except TpuctlError as error:
            is_googles_refusal = not isinstance(error, ForeignAnswerError)
        if is_googles_refusal and not sent_before:
            deployment.apply(transitions.settle_request, attempt.resource_id, "gone")
        raise
    deployment.apply(transitions.settle_request, attempt.resource_id, "created")
