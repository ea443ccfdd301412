"""The folder of deployment records."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from filelock import FileLock

from tpuctl.errors import StateError, UsageError
from tpuctl.state.files import write_atomically
from tpuctl.state.record import FORMAT, Record

_KEEP_DELETED = timedelta(days=30)


class Store:
    def __init__(self, home: Path, on_unreadable: Callable[[StateError], None] | None = None) -> None:
        self.root = home / "deployments"
        self._on_unreadable = on_unreadable
        # A deletion goes on from memory when the disk takes no writes. Nothing else may.
        self._unsaved: dict[str, Record] = {}

    def folder(self, deployment_id: str) -> Path:
        return self.root / deployment_id

    def load(self, deployment_id: str) -> Record:
        if self.is_unsaved(deployment_id):
            return self._unsaved[deployment_id].model_copy(deep=True)
        path = self._path(deployment_id)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise StateError(f"{path} was written by a newer tpuctl.", "Upgrade tpuctl.")
            return Record.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StateError(
                f"The record {path} is missing or damaged, and its TPU may still exist.",
                f"`tpuctl down {deployment_id} --force` finds it by its labels and deletes it. "
                "Add --project or --sandbox unless it is in your default project.",
            ) from error

    def exists(self, deployment_id: str) -> bool:
        """Whether there is a record, be it readable or not."""
        return bool(re.fullmatch("[0-9a-f]+", deployment_id)) and os.path.lexists(self._path(deployment_id))

    def drop_unsaved(self, deployment_id: str) -> None:
        """Go back to what the disk has."""
        self._unsaved.pop(deployment_id, None)

    def is_unsaved(self, deployment_id: str) -> bool:
        return deployment_id in self._unsaved

    def all(self) -> list[Record]:
        """Every record, oldest first. One that cannot be read does not hide the others."""
        records = []
        for path in self.root.glob("*/record.json"):
            try:
                records.append(self.load(path.parent.name))
            except StateError as error:
                if not self._on_unreadable:
                    raise
                self._on_unreadable(error)
        return sorted(records, key=lambda record: record.created_at)

    def archived(self) -> list[Record]:
        """The records of deployments that ended long ago, which are kept for their cost."""
        return self._archive.all()

    @property
    def _archive(self) -> "Store":
        return Store(self.root.parent / "archive", self._on_unreadable)

    def unreadable(self) -> list[StateError]:
        problems: list[StateError] = []
        Store(self.root.parent, problems.append).all()
        return problems

    def forget(self, deployment_id: str) -> None:
        self._path(deployment_id).unlink(missing_ok=True)
        shutil.rmtree(self.folder(deployment_id), ignore_errors=True)

    def live(self) -> list[Record]:
        """Return the records that are not deleted, whatever else their state."""
        return [record for record in self.all() if record.state != "deleted"]

    def named(self, name: str) -> Record | None:
        """Return the live deployment with this name or id, else the latest deleted one."""
        matches = [record for record in self.all() if name in (record.name, record.id)]
        return max(
            reversed(matches),
            key=lambda r: (r.id == name, r.intent == "up", r.state != "deleted"),
            default=None,
        )

    def choose(self, name: str | None) -> Record:
        if name is not None and (record := self.named(name)):
            return record
        if name and self.exists(name):
            return self.load(name)  # which says why it cannot be read
        live = self.live()
        if name is None and len(live) == 1:
            return live[0]
        names = ", ".join(record.name for record in live)
        if name is None and live:
            raise UsageError("There are several deployments.", f"Name one of: {names}.")
        raise UsageError(
            f"There is no deployment called {name}." if name else "There is no deployment.",
            f"There are: {names}." if live else "Start one with `tpuctl up RECIPE`.",
        )

    def add(self, record: Record) -> None:
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.root / "names.lock"):
                if record.intent == "up" and any(
                    r.name == record.name and r.intent == "up" for r in self.live()
                ):
                    raise StateError(
                        f"Another command has just started {record.name}.", "Run this one again."
                    )
                self._prune(record.created_at - _KEEP_DELETED)
                self.folder(record.id).mkdir(mode=0o700, exist_ok=True)
                self._write(record)
        except OSError as error:
            self._keep_in_memory(record, error)

    @contextmanager
    def edit(self, deployment_id: str) -> Iterator[Record]:
        """Yield the latest record, locked. Changes are written when the block ends without an error."""
        with ExitStack() as stack:
            lock_error = None
            try:
                stack.enter_context(FileLock(self.folder(deployment_id) / "record.lock"))
            except OSError as error:
                lock_error = error
            record = self.load(deployment_id)
            before = record.model_dump_json()
            yield record
            if record.model_dump_json() == before:
                return
            try:
                if lock_error:
                    raise lock_error
                self._write(record)
            except OSError as error:
                self._keep_in_memory(record, error)

    def _keep_in_memory(self, record: Record, error: OSError) -> None:
        if record.intent == "up":
            raise StateError(
                f"Cannot write {self._path(record.id)}: {error.strerror}.",
                "Free some disk space or make the folder writable, then run this again.",
            ) from error
        self._unsaved[record.id] = record

    def _path(self, deployment_id: str) -> Path:
        return self.folder(deployment_id) / "record.json"

    def _write(self, record: Record) -> None:
        write_atomically(self._path(record.id), record.model_dump_json(indent=2).encode() + b"\n")
        self.drop_unsaved(record.id)

    def _prune(self, before: datetime) -> None:
        for record in self.all():
            if record.deleted_at and record.deleted_at < before:
                with suppress(OSError):  # it then stays where it is
                    self._archive.folder(record.id).mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._archive._write(record)
                    shutil.rmtree(self.folder(record.id), ignore_errors=True)
