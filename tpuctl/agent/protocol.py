"""What tpuctl and the agent say to each other.

A request is one line of JSON on stdin. The reply is one line of JSON on stdout after `MARKER`, since a
login shell may print things first. `logs` and `tunnel` go on streaming after their reply.
"""

import hashlib
import json
from typing import Any, Literal, TypedDict

VERSION = 1
MARKER = b"\x1etpuctl-agent "
RESTART_NOTE = ". Restart "  # in the last line of a server's run that crashed
STREAMS = ("stdout", "stderr")  # a script's files, in its job's folder
RAY_FOLDER = "/tmp/ray"  # for sockets, so its path is short
RAY_VOLUME = f"{RAY_FOLDER}:{RAY_FOLDER}"  # every container on a slice has it

Json = dict[str, Any]
Group = Literal["steps", "servers", "cluster", "gateway", "jobs"]  # the kinds of task


class AgentError(Exception):
    """An expected failure. `kind` chooses the exit code. With a `cause`, the log needs no diagnosis."""

    def __init__(
        self, message: str, hint: str | None = None, kind: str = "install", cause: str | None = None
    ) -> None:
        super().__init__(message)
        self.hint = hint
        self.kind = kind
        self.cause = cause

    @property
    def with_hint(self) -> str:
        return f"{self} {self.hint or ''}".rstrip()

    def to_json(self) -> "Failure":
        return {"message": str(self), "hint": self.hint, "kind": self.kind, "cause": self.cause}


class Failure(TypedDict):
    message: str
    hint: str | None
    kind: str
    cause: str | None


class DockerOptions(TypedDict):
    shm_size: str | None
    mounts: list[str]
    args: list[str]


class Surroundings(TypedDict):
    """How commands run. A change restarts the servers and redoes no step."""

    env: dict[str, str]
    docker: DockerOptions


class StepSpec(TypedDict):
    name: str
    kind: str
    params: Json  # the step is redone when these change
    hints: Json  # these only matter once it runs: pinned versions, mirrors
    uses: list[str]  # earlier steps; this one is redone with them
    after: list[str]  # earlier steps that only have to finish first


class ServerSpec(TypedDict):
    name: str
    argv: list[str]
    env: dict[str, str]
    files: dict[str, str]  # to write into the work folder
    port: int
    health_path: str
    health_patience: int  # seconds for which no answer means busy
    metrics: dict[str, list[str]]  # `gauges` are zero and `counters` stand still while it is idle
    phases: list[list[str]]  # [name, pattern that a log line matches], in the order they are passed
    uses: list[str]
    folders: list[str]  # to make before it starts
    paths: list[str]  # folders of the VM that a container must see


class Outcome(TypedDict, total=False):
    """How a user's script ended."""

    host: int  # that ended it
    exit: int | None  # None comes with `error`
    error: str
    empty: list[str]  # outputs in which it left nothing
    warning: str | None
    lost_bytes: int  # of its stdout and stderr, to a full disk
    was_lost: bool  # its host vanished
    empty_checkpoint: bool  # it succeeded, and left nothing there
    unsaved_checkpoint: str  # why its last state could not be copied


class RuntimeSpec(TypedDict, total=False):
    """Where commands run: in a container image, in a Python environment, or with neither on the VM."""

    image: str | None
    venv: str | None


class TaskResult(Outcome, RuntimeSpec, total=False):
    """What a step or a job leaves, or what a server runs in. Each kind has a few of these."""

    summary: str
    made: list[str]  # the step is redone if one of these paths is gone
    mounts: list[str]  # or one of these is no longer mounted
    # Installs
    runtime: RuntimeSpec
    digest: str | None
    commits: list[str]
    # The device check
    devices: list[list[str]]  # the platform and kind of each
    name: str
    versions: dict[str, str]
    takes_vfio_numbers: bool
    # Weights
    path: str
    commit: str
    config: Json | None
    beside_config: Json
    weight_bytes: int
    has_parts: bool
    # Saving weights in the bucket, which goes on after its step is done
    is_saving: bool
    not_saved: str  # why
    saved: list[str]  # the weights steps of which the bucket at `url` has a whole copy
    # The compile cache
    url: str
    uploaded: int  # files


# lost: its process is gone and left no outcome. blocked: a step that it waited for did not finish.
TaskStatus = Literal["absent", "running", "done", "failed", "stopped", "lost", "blocked"]


Files = dict[str, tuple[int, str]]  # each one's size and SHA-256, by its path in a folder


class Awaited(TypedDict):
    """Files that a step waits for tpuctl to send, each under its SHA-256."""

    folder: str
    sizes: dict[str, int]


class TaskState(TypedDict, total=False):
    status: TaskStatus
    run: str  # new at each start
    fingerprint: str
    pid: int
    waiting: bool
    detail: str
    result: TaskResult
    error: Failure
    healthy: bool
    silent_seconds: int  # since its log's last line
    joined: int  # hosts, on a cluster's head
    disk_bytes: int  # that a download will take
    awaits: Awaited | None
    saved: bool  # a job's outputs are in its bucket
    crashes: int
    recovering: bool  # from a crash


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
