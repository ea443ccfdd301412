"""Deletes the VM's own queued resource when a limit passes. It needs nothing but the VM and Google."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import activity, google_cloud
from .google_cloud import Unreadable
from .layout import deployment_folders, read_json
from .limits import (
    CLAIMED_FILE,
    DEADLINE_KEY,
    PARTS_KEY,
    ROOT_VARIABLE,
    SERVICE_FOLDER,
    SPENT_FILE,
    Settings,
    budget_in,
    deadline_in,
    seconds_in,
    settings_in,
    watchdog_home,
)

LOCK_FILE = "lock"
REPORT_FILE = "report.json"
FIRST_BOOT_FILE = "first-boot"
_SLOWEST_TICK = 15.0


class Watchdog:
    def __init__(self, home: Path, now: Callable[[], float] = time.time) -> None:
        self._home = home
        self._now = now
        self._first_boot = self._remember_first_boot()
        self._claimed = (home / CLAIMED_FILE).exists()
        self._quiet: list[object] | None = None
        self._quiet_since = now()
        self._served_at = 0.0  # when a server last showed its activity, by which `idle` then judges
        self._report: dict[str, Any] = {"first_boot": self._first_boot, "knows_budgets": True}

    def tick(self) -> float:
        """Look once, delete if a limit has passed, and return the seconds until the next look."""
        pause = 5.0
        try:
            metadata = google_cloud.attributes()
            if settings := settings_in(metadata):
                shortest = min(filter(None, [settings["claim"], settings["lifetime"], settings["idle"]]))
                if budget := budget_in(metadata):
                    shortest = int(min(seconds_in(budget), shortest))
                pause = min(max(shortest / 10, 0.2), _SLOWEST_TICK)
                self._watch_activity(settings)
                self._report["problem"] = None
                if self._passed_limit(metadata):
                    self._delete_if_confirmed(settings, metadata)
        except Unreadable as error:
            self._quiet = None
            self._report["problem"] = str(error)
        with contextlib.suppress(OSError):  # a full disk must not disarm it
            (self._home / "report.tmp").write_text(json.dumps(self._report))
            os.replace(self._home / "report.tmp", self._home / REPORT_FILE)
        return pause

    def _remember_first_boot(self) -> float:
        with contextlib.suppress(OSError, ValueError):
            return float((self._home / FIRST_BOOT_FILE).read_text())
        now = self._now()
        with contextlib.suppress(OSError):
            (self._home / FIRST_BOOT_FILE).write_text(str(now))
        return now

    def _watch_activity(self, settings: Settings) -> None:
        root = _claimed_folder(settings)
        quiet = None
        busy = None
        if root and not self._claimed:  # kept here too, since people delete ~/.tpuctl to free the disk
            self._claimed = True
            with contextlib.suppress(OSError):
                (self._home / CLAIMED_FILE).touch()
        if root and settings["idle"]:
            try:
                quiet = activity.quiet_state(root)
                self._served_at = self._now()
            except activity.Busy as reason:
                busy = str(reason)
                if isinstance(reason, activity.Serving):
                    self._served_at = self._now()
        if quiet is None or quiet != self._quiet:
            self._quiet_since = self._now()
        self._quiet = quiet
        self._report.update(
            busy=busy, idle_seconds=None if quiet is None else self._now() - self._quiet_since
        )

    def _passed_limit(self, metadata: Mapping[str, str]) -> str | None:
        settings = settings_in(metadata)
        now = self._now()
        if not settings:
            return None
        if now > self._first_boot + settings["claim"] and not (self._claimed or _claimed_folder(settings)):
            return "claim"
        if DEADLINE_KEY in metadata:
            deadline = deadline_in(metadata)
            if deadline and now > deadline.timestamp():
                return "lifetime"
        elif settings["lifetime"] and now > self._first_boot + settings["lifetime"]:
            return "lifetime"  # tpuctl never got as far as writing the deadline
        if budget := budget_in(metadata):
            is_spent_by_replicas = _spent_by_the_service() == budget["dollars"]
            if is_spent_by_replicas or now > self._first_boot + seconds_in(budget):
                return "budget"
        if settings["idle"] and self._quiet is not None and now > self._quiet_since + settings["idle"]:
            return "idle"
        if (root := _claimed_folder(settings)) and activity.is_abandoned(root, self._served_at, now):
            return "idle"
        return None

    def _delete_if_confirmed(self, settings: Settings, metadata: Mapping[str, str]) -> None:
        # The VM's copy of the metadata may lag behind an `extend`, so the node's own decides.
        status, live = google_cloud.live_metadata(settings["resource"])
        if status >= 500 or status == 429:
            raise Unreadable(f"the API answered {status}")
        if limit := self._passed_limit(live if status == 200 else metadata):
            _delete_parts(metadata)
            status, reply = google_cloud.delete(settings["resource"])
            self._report["problem"] = None if status == 200 else f"the delete was answered with {status}"
            print(f"limits.{limit} has passed. Delete: {status} {reply.get('error', '')}", flush=True)


def _spent_by_the_service() -> object:
    with contextlib.suppress(OSError):
        return read_json(Path(os.environ.get(ROOT_VARIABLE, "/"), SERVICE_FOLDER, SPENT_FILE), None)
    return None


def _delete_parts(metadata: Mapping[str, str]) -> None:
    """Try to delete what would outlive the VM. Google releases an address even while it is in use."""
    with contextlib.suppress(ValueError, TypeError):
        for name in json.loads(metadata.get(PARTS_KEY, "[]")):
            with contextlib.suppress(Unreadable):
                print(f"Delete {name}: {google_cloud.delete(name)[0]}", flush=True)


def _claimed_folder(settings: Settings) -> Path | None:
    """Return the deployment's folder in any user's home, or None until tpuctl has reached this VM."""
    folders = deployment_folders(settings["deployment"])
    return next((folder for folder in folders if os.path.exists(folder / CLAIMED_FILE)), None)


def main() -> None:
    home = watchdog_home()
    with (home / LOCK_FILE).open("ab") as lock:
        for _ in range(20):  # the agent takes it for a moment, to see whether we run
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            return
        watchdog = Watchdog(home)
        while True:
            try:
                time.sleep(watchdog.tick())
            except Exception as error:  # nobody may be there to start it again
                print(f"{type(error).__name__}: {error}", flush=True)
                time.sleep(_SLOWEST_TICK)
