"""A deployment's limits as its node's metadata holds them. Both tpuctl and the watchdog read this."""

import json
import math
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TypedDict

SETTINGS_KEY = "tpuctl-settings"
DEADLINE_KEY = "tpuctl-deadline"
BUDGET_KEY = "tpuctl-budget"
PARTS_KEY = "tpuctl-parts"  # the names of a service's address and rules, which end with its controller
ROOT_VARIABLE = "TPUCTL_VM_ROOT"  # set by a VM that has no / of its own
SERVICE_FOLDER = "var/lib/tpuctl-service"  # on a controller
SPENT_FILE = "private/budget-spent.json"  # in that: the budget that is used up, once no replica is left
HOME_VARIABLE = "TPUCTL_WATCHDOG_HOME"  # set by a VM that has no /var/lib of its own
DEFAULT_HOME = "/var/lib/tpuctl"
SERVER_MARK = "TPUCTL_SERVER"  # in the environment of a server's processes
FOLLOWER_FILE = "follower"  # in the deployment's folder, on every host of a slice but the first
STARTED_BY_FILE = "started-by"  # in the watchdog's folder: the script's path, for each run of it
CLAIMED_FILE = "claimed"  # in the deployment's folder. Its time is that of the latest sign of use
HEARTBEAT_FILE = "heartbeat"  # in that folder: for how many seconds after its time the TPU may live


class Settings(TypedDict):
    deployment: str
    resource: str  # the queued resource's full name
    claim: int
    lifetime: int | None
    idle: int | None
    run_duration: int | None  # what Google enforces
    ssh_user: str
    ssh_port: int


class Budget(TypedDict):
    dollars: float
    before: float  # what earlier TPUs of the deployment have cost
    per_hour: float  # of this VM's TPU, or of this controller
    replicas: dict[str, float]  # the same for a service's, by type, zone and capacity


def budget_in(metadata: Mapping[str, str]) -> Budget | None:
    try:
        found = json.loads(metadata[BUDGET_KEY])
        return Budget(
            dollars=float(found["dollars"]),
            before=float(found["before"]),
            per_hour=float(found["per_hour"]),
            replicas=dict(found["replicas"]),
        )
    except (KeyError, TypeError, ValueError):
        return None


def seconds_in(budget: Budget) -> float:
    """Return how long after its first boot this VM alone has used the budget up."""
    left = budget["dollars"] - budget["before"]
    return left * 3600 / budget["per_hour"] if budget["per_hour"] else math.inf


def settings_in(metadata: Mapping[str, str]) -> Settings | None:
    try:
        settings: Settings = json.loads(metadata[SETTINGS_KEY])
        return settings if settings["resource"] else None
    except (KeyError, TypeError, ValueError):
        return None


def deadline_in(metadata: Mapping[str, str]) -> datetime | None:
    """Return the deadline, or None if it is missing or unreadable. Then nothing has expired."""
    try:
        deadline = datetime.fromisoformat(metadata[DEADLINE_KEY].replace("Z", "+00:00"))
    except (KeyError, ValueError):
        return None
    return deadline if deadline.tzinfo else None


def watchdog_home() -> Path:
    return Path(os.environ.get(HOME_VARIABLE, DEFAULT_HOME))
