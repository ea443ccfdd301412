"""A rule or an address: written down, then created, and gone only once Google says so."""

import contextlib
from collections.abc import Callable
from datetime import datetime

from tpuctl.cloud.provider import DeleteRefusedError, Sending, UncertainCreateError
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.tpu import removal
from tpuctl.errors import TpuctlError
from tpuctl.events import Step

_REMOVAL_SECONDS = 600


def create(
    deployment: Deployment,
    send: Callable[[Sending], None],
    exists: Callable[[], object],
    note: Callable[[datetime | None], None],
    undo: Callable[[], None],
) -> None:
    """Create it. `note` records it, with the time of a create that has no answer yet. `undo` drops that."""

    def before_sending() -> None:
        note(deployment.clock.now())
        deployment.require_wanted()

    try:
        send(before_sending)
    except UncertainCreateError:
        raise
    except TpuctlError:
        undo()
        with contextlib.suppress(TpuctlError):  # it may be the wait for the create that was refused
            if exists():
                note(None)
        raise
    note(None)


def remove(
    deployment: Deployment,
    line: Step,
    name: str,
    exists: Callable[[], object],
    delete: Callable[[], None],
    unanswered_since: datetime | None,
) -> None:
    clock = deployment.clock
    settled_at = unanswered_since and unanswered_since + removal.SETTLE_TIME
    for _ in clock.polls(_REMOVAL_SECONDS, slowest=5):
        if exists():
            settled_at = None
            with contextlib.suppress(DeleteRefusedError):
                delete()
        elif settled_at and clock.now() < settled_at:
            line.progress(
                "Google never answered the create, so it may still appear; watching for five minutes"
            )
        else:
            line.outcome = f"{name} is gone"
            return
    raise TpuctlError(f"{name} is still there.")
