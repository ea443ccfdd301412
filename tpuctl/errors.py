"""Failures, named for what the caller does next. Each class carries its exit code."""

from collections.abc import Mapping, Sequence
from typing import Any


class TpuctlError(Exception):
    """What happened (`message`), what to do (`hint`) and whether a TPU is still `billing`."""

    kind = "error"
    exit_code = 1

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        billing: bool | None = None,
        log: Sequence[str] = (),
        cause: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.billing = billing
        self.log = list(log)
        self.cause = cause  # of a failure on the VM, where it is a known one
        self.aftermath: str | None = None  # what became of the TPU, added on the way out

    def to_json(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "message": " ".join(filter(None, [self.message, self.aftermath])),
            "hint": self.hint,
            "billing": self.billing,
            "log": self.log,
            "cause": self.cause,
        }


class DeclinedError(TpuctlError):
    """The user has answered no. Nothing is wrong, but a script must not go on."""


class UsageError(TpuctlError):
    kind = "usage"
    exit_code = 2


class RecipeError(UsageError):
    kind = "recipe"


class FlagsRefusedError(RecipeError):
    """The installed vLLM refused the flags, before the running server was touched."""


class AccessError(TpuctlError):
    kind = "permission"
    exit_code = 3


class CredentialsError(AccessError):
    kind = "credentials"


class ModelAccessError(AccessError):
    kind = "model_access"


class CapacityError(TpuctlError):
    kind = "capacity"
    exit_code = 4


class QuotaError(CapacityError):
    kind = "quota"


class QueueTimeoutError(CapacityError):
    kind = "queue_timeout"


class CloudError(TpuctlError):
    kind = "cloud"


class CloudUnavailableError(CloudError):
    """The same call may work later."""

    kind = "cloud_unavailable"


class RateLimitError(CloudUnavailableError):
    kind = "rate_limit"


class SshError(TpuctlError):
    kind = "ssh"
    exit_code = 5


class HostKeyError(SshError):
    kind = "host_key"


class InstallError(TpuctlError):
    kind = "install"
    exit_code = 5


class ServerError(TpuctlError):
    kind = "server"
    exit_code = 5


class CheckFailedError(TpuctlError):
    kind = "check"


class TunnelError(TpuctlError):
    kind = "tunnel"


class StateError(TpuctlError):
    kind = "state"


class BusyError(StateError):
    """Another command holds the deployment's lock."""


class OvertakenError(StateError):
    """A command on another machine is changing the VM, or has since this one looked."""


class PreemptedError(TpuctlError):
    kind = "preempted"
    exit_code = 6


class TeardownError(TpuctlError):
    kind = "teardown"
    exit_code = 7


class RemoteError(TpuctlError):
    """A traceback from the VM. It is the cause of the function's exception, or stands in for it."""

    kind = "remote"


class InterruptError(TpuctlError):
    kind = "interrupted"
    exit_code = 130


class TerminatedError(InterruptError):
    kind = "terminated"
    exit_code = 143


class HangupError(InterruptError):
    kind = "hangup"
    exit_code = 129


class Hangup(KeyboardInterrupt):
    """SIGHUP: the terminal was closed."""


class Terminated(KeyboardInterrupt):
    """SIGTERM. Like Ctrl-C, it passes through every `except Exception`."""


def as_error(cause: BaseException) -> TpuctlError:
    """Return any exception as an error that can be reported."""
    if isinstance(cause, TpuctlError):
        return cause
    error: TpuctlError
    if isinstance(cause, Terminated):
        error = TerminatedError("Terminated.")
    elif isinstance(cause, Hangup):
        error = HangupError("The terminal was closed.")
    elif isinstance(cause, KeyboardInterrupt):
        error = InterruptError("Interrupted.")
    elif isinstance(cause, MemoryError):
        error = TpuctlError("This machine ran out of memory.", "Give tpuctl more, or a smaller input.")
    elif isinstance(cause, OSError):
        error = TpuctlError(str(cause))
    else:
        error = TpuctlError(
            f"Unexpected {type(cause).__name__}: {cause}",
            "This is a bug in tpuctl. Run again with --verbose for the traceback, and report it.",
        )
    error.__cause__ = cause
    return error


def interrupt_behind(
    error: BaseException, handled_before: BaseException | None = None
) -> BaseException | None:
    """Return the Ctrl-C or `sys.exit` that led to an error, unless the caller had caught it already."""
    seen: list[BaseException | None] = [handled_before]
    link: BaseException | None = error
    while link and not any(link is other for other in seen):
        if isinstance(link, KeyboardInterrupt | SystemExit):
            return link
        seen.append(link)
        link = link.__cause__ or link.__context__
    return None


def from_json(stated: Mapping[str, Any]) -> TpuctlError:
    """Return the error that `to_json` gave on another machine, with the exit code of its kind."""
    classes = [TpuctlError]
    for known in classes:
        classes += known.__subclasses__()
    kind = next((known for known in classes if known.kind == stated["kind"]), TpuctlError)
    return kind(stated["message"], stated["hint"], log=stated["log"], cause=stated["cause"])
