"""What becomes of the TPU when `up` does not get to the end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

from tpuctl.errors import CapacityError, InterruptError, TpuctlError, as_error
from tpuctl.lifecycle import down, logs
from tpuctl.lifecycle.deployment import Deployment, billing

# Gets the failure, and says whether to delete. It may ask the user.
Decide = Callable[[Deployment, TpuctlError], Literal["delete", "keep"]]
_LOG_SECONDS, _LOG_SECONDS_AFTER_SIGNAL = 20, 2


@contextlib.contextmanager
def cleaning_up(deployment: Deployment, decide: Decide) -> Iterator[None]:
    try:
        yield
    except BaseException as cause:
        error = as_error(cause)
        try:
            _clean_up(deployment, error, decide)
        except TpuctlError as teardown:  # what may be billing matters more than why `up` failed
            teardown.message = f"{error.message}\n{teardown.message}"
            teardown.log = error.log
            raise
        raise error from error.__cause__


def _clean_up(deployment: Deployment, error: TpuctlError, decide: Decide) -> None:
    record = deployment.record
    if record.intent == "down":  # another command is at it
        return
    interrupted = isinstance(error, InterruptError)
    tpu_is_lost = error.billing is False
    with contextlib.suppress(TpuctlError):
        if not interrupted and not tpu_is_lost and record.hosts:
            deployment.note_state("failed")
    if record.ready_at:  # it has been of use, so it is never deleted unasked
        return
    nothing_to_keep = tpu_is_lost or isinstance(error, CapacityError) or not _may_exist(deployment)
    saved = None
    with contextlib.suppress(KeyboardInterrupt):
        if not nothing_to_keep:
            saved = logs.save(deployment, _LOG_SECONDS_AFTER_SIGNAL if interrupted else _LOG_SECONDS)
    if nothing_to_keep or decide(deployment, error) == "delete":
        down.down(deployment)
        error.billing = False
        error.aftermath = "Nothing is left in the cloud, and nothing is billing."
        if saved:
            error.aftermath += f" The logs are in {saved}."
    else:
        error.billing = billing(deployment.record)


def _may_exist(deployment: Deployment) -> bool:
    """Whether there is, or may come to be, something worth asking about."""
    attempts = deployment.record.open_attempts
    if any(attempt.outcome == "pending" and attempt.sent_at for attempt in attempts):
        return True
    try:
        return deployment.look() is not None
    except TpuctlError:
        return True
