"""The folder beside a batch's output: what the output answers, its lock, and the log of `--detach`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import Field

from tpuctl.errors import BusyError, StateError, UsageError
from tpuctl.state.files import is_held, write_atomically
from tpuctl.state.record import Stored

FORMAT = 1
Identity = dict[str, str]  # what is known of the model behind a name, such as its `weights`


class BatchState(Stored):
    format: int = FORMAT
    input_digest: str
    errors: str  # the error file, from the output's folder
    models: dict[str, Identity] = Field(default_factory=dict)  # by the names that rows are sent to
    dollars: dict[str, float | None] = Field(default_factory=dict)  # of each TPU or run; None if unknown
    sandbox: bool = False

    @property
    def total_dollars(self) -> float | None:
        known = [amount for amount in self.dollars.values() if amount is not None]
        return sum(known) if known and len(known) == len(self.dollars) else None


class StateFolder:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.with_name(f"{output.name}.tpuctl")
        self.log = self.path / "log"
        self.draft = self.path / "draft"
        self._state = self.path / "batch.json"
        self._lock = self.path / "lock"
        self._pid = self.path / "pid"
        self._saved = ""

    @property
    def tag(self) -> str:
        """What the names of the batch's TPUs have, so that a later run finds them."""
        return hashlib.sha256(os.fsencode(self.output)).hexdigest()[:8]

    @property
    def holder(self) -> int | None:
        """The process that runs the batch, if one does."""
        with contextlib.suppress(OSError, ValueError):
            return int(self._pid.read_text()) if is_held(self._lock) else None
        return None

    def require_free(self) -> None:
        if is_held(self._lock):
            raise self._busy()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._lock, timeout=1))
                with contextlib.suppress(OSError):  # on a full disk, the results say so
                    self._pid.write_text(str(os.getpid()))
            except Timeout:
                raise self._busy() from None
            except OSError as error:
                raise self._unwritable(error) from None
            yield

    def load(self) -> BatchState | None:
        try:
            stored = json.loads(self._state.read_bytes())
            if stored["format"] > FORMAT:
                raise StateError(f"{self._state} was written by a newer tpuctl.", "Upgrade tpuctl.")
            return BatchState.model_validate(stored)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self._state} is damaged, so what {self.output.name} answers is unknown.",
                "Put it back from a copy, or choose another --output.",
            ) from None

    def save(self, state: BatchState) -> None:
        text = json.dumps(state.model_dump(), indent=2) + "\n"  # pydantic refuses a name that is not UTF-8
        try:
            if text != self._saved:
                write_atomically(self._state, text.encode())
        except OSError as error:
            raise self._unwritable(error) from None
        self._saved = text

    def _busy(self) -> BusyError:
        stop = f" To stop it: kill {pid}" if (pid := self.holder) else ""
        return BusyError(f"Another batch is writing {self.output}.", f"Wait for it to end.{stop}")

    def _unwritable(self, error: OSError) -> StateError:
        return StateError(
            f"Cannot write in {self.path}: {error.strerror}.",
            "Free some space or make the folder writable, then run this again.",
        )
