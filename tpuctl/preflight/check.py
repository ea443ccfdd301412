"""The result of one check, and making several side by side."""

import textwrap
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from tpuctl.errors import RecipeError, TpuctlError

T = TypeVar("T")


@dataclass(frozen=True)
class Check:
    """The result of one check. Only a sure failure fails; what could not be checked is a warning."""

    name: str
    status: Literal["pass", "warning", "fail"]
    message: str
    hint: str | None = None
    error: type[TpuctlError] = RecipeError
    made: bool = True

    @classmethod
    def failed(cls, name: str, error: TpuctlError) -> "Check":
        return cls(name, "fail", error.message, error.hint, type(error))

    @classmethod
    def not_made(cls, name: str, what_and_why: str, hint: str | None = None) -> "Check":
        return cls(name, "warning", f"Could not check {what_and_why}", hint, made=False)

    @property
    def text(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message

    def softened(self, why: str) -> "Check":
        if self.status != "fail":
            return self
        return replace(self, status="warning", message=f"{self.message} ({why})")

    def to_json(self) -> dict[str, str | None]:
        return {"name": self.name, "status": self.status, "message": self.message, "hint": self.hint}


def refusal(checks: Iterable[Check], can_skip: bool = True) -> TpuctlError | None:
    """Return all failures as one error, or None. A recipe's fault leads, since no login or quota cures it."""
    failed = sorted((check for check in checks if check.status == "fail"), key=lambda c: c.error.exit_code)
    if not failed:
        return None
    first = failed[0]
    message = first.message
    hints = [first.hint]
    if len(failed) > 1:
        parts = [f"{check.message}\n{textwrap.indent(check.hint or '', '  ')}".rstrip() for check in failed]
        message = f"{len(failed)} checks failed:\n" + textwrap.indent("\n".join(parts), "  ")
        hints = ["Mend each, then run this again."]
    if can_skip and first.error is RecipeError and first.name not in ("changes", "budget"):
        hints.append("If a check is wrong, --skip-checks overrides it.")
    return first.error(message, "\n".join(filter(None, hints)) or None)


class Started(Generic[T]):
    """Work that runs in a daemon thread, with a time limit. An executor's thread would delay the exit."""

    def __init__(self, work: Callable[[], T], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._future: Future[T] = Future()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def result(self) -> T | None:
        """Wait for the work and return its result, or None if its time runs out."""
        wait([self._future], max(self._deadline - time.monotonic(), 0))
        return self._future.result() if self._future.done() else None

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)
