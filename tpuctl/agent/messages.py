"""The requests and replies of the agent's operations that have more than a field or two."""

from typing import Literal, TypedDict

from .protocol import Json, StepSpec, Surroundings, TaskState


class DeleteProbe(TypedDict, total=False):
    may_delete: bool | None  # None when Google gave no clear answer
    account: str | None
    status: int
    refusal: str | None


class WatchdogReport(DeleteProbe, total=False):
    running: bool
    first_boot: float
    knows_budgets: bool  # that of an earlier release does not
    problem: str | None
    busy: str | None  # why the deployment is not idle
    idle_seconds: float | None


class StatusReport(TypedDict):
    root: str  # the deployment's folder
    disk: dict[str, int]
    watchdog: WatchdogReport
    steps: dict[str, TaskState]
    servers: dict[str, TaskState]
    cluster: TaskState
    gateway: TaskState
    routes: list[str] | None  # the models that requests reach
    commands: dict[str, list[str] | None]  # by server
    jobs: list[str]  # that run, or wait to be collected


class Crash(TypedDict):
    at: float
    reason: str


class News(TypedDict, total=False):
    mark: str  # changes whenever the rest does
    applied: Json | None
    crashes: list[Crash]


class JobEnd(TypedDict):
    ends_tpu: bool  # it was made for a job, and nothing has been applied to it since
    other_work: list[str]


class ApplyRequest(TypedDict):
    steps: list[StepSpec]
    only: list[str] | None  # the steps to start, if not all that are missing
    surroundings: Surroundings
    recipe: Json  # the fields of the record that the VM keeps for other machines
    secret_names: list[str]
    secret_values: dict[str, str]
    worker: int


class HttpReply(TypedDict):
    status: int
    text: str


class Hbm(TypedDict):
    used_bytes: int
    total_bytes: int
    live: bool  # false when it was read from the log of the server's start


class Gauges(TypedDict, total=False):
    metrics: dict[str, float]  # summed over the servers
    servers: int  # that gave metrics
    at: float
    hbm: Hbm | None
    connections: int  # only when one server was named


class Closure(TypedDict, total=False):
    """A route takes no new requests. That ends by itself, in case the command that drains it is killed."""

    closed_for: float  # seconds
    closed_until: float  # by the VM's clock


class Route(Closure):
    of: str  # the served name, which differs from the route's for an alias or an adapter
    port: int
    health: str
    may_be_busy: bool  # whether a health check that times out counts as healthy
    routes: list[str]
    card: Json  # more fields for /v1/models


class ExposureChange(TypedDict, total=False):
    exposure: Json | None  # None closes the public side
    tls: str | None  # certificate and key


class GatewayRequest(ExposureChange):
    models: dict[str, Route]
    keep: bool  # whether a running gateway stays when it is not needed


class GatewayReply(TypedDict):
    port: int | None  # None when no gateway runs
    running: dict[str, int]  # requests, by served name
    requests: dict[str, int] | None  # so far, by the key's hash. None from a gateway of an earlier release


class ClusterSpec(TypedDict):
    argv: list[str]
    env: dict[str, str]
    head: tuple[str, int]  # its address and port
    hosts: int  # to wait for. 0 on every host but the first
    uses: list[str]
    paths: list[str]
    folders: list[str]


BlobPiece = tuple[str, int, int, str]  # the file's digest, the offset, the file's size, the data in base64


class Peers(TypedDict):
    hosts: int
    address: str
    port: int
    token: str


TreeFile = tuple[str, int, bool, int]  # its content's key, its size, whether it is executable, its mtime


class Tree(TypedDict):
    """A folder's content, by relative names. Times are in nanoseconds."""

    files: dict[str, TreeFile]
    folders: dict[str, int]  # their mtimes
    links: dict[str, str]  # their targets


InputPiece = tuple[str, int, int, int, str]  # the file's key, size and mtime, the offset, the data in base64


class CheckpointSpec(TypedDict):
    folder: str  # from the script's own
    every: int  # seconds
    bucket: str | None  # None if the user's machine fetches it
    final: str | None  # where in the bucket a success leaves it as plain files


class CheckpointCopy(TypedDict):
    """One host's part of the latest whole state."""

    id: str | None  # the same on all hosts. None if there is none yet
    tree: Tree | None  # None if the caller has it already


class ScriptSpec(TypedDict):
    kind: Literal["script"]
    host: int
    argv: list[str]
    manifest: dict[str, tuple[str, bool]]  # each file's digest, and whether it is executable
    environment: Json | None  # to build. None for the deployment's own
    uses: list[str]
    env: dict[str, str]
    default_env: dict[str, str]  # the recipe's env wins over these
    needs_chips: bool
    peers: Peers
    outputs: list[dict[str, str]]  # the `source` and `target` of those that go to a bucket
    bucket: str | None  # for the logs and the outcome
    delete_tpu: bool
    bucket_inputs: dict[str, str]  # each one's gs:// address, by its name in the script's folder
    checkpoint: CheckpointSpec | None


class BesideServerSpec(TypedDict):
    kind: Literal["beside_server"]
    server: str
    argv: list[str]
    what: str  # names the command in an error
    progress: str  # a pattern for the part of a log line to show


class SaveCacheSpec(TypedDict):
    kind: Literal["save_cache"]
    url: str
    folder: str


JobSpec = BesideServerSpec | SaveCacheSpec  # tpuctl's own jobs


class JobFiles(TypedDict):
    folder: str | None  # that the script ran in. None if the job has been removed
    as_shipped: list[str]  # files in it that the script did not write


class JobOutput(TypedDict):
    state: TaskState
    pieces: list[str]  # of stdout and stderr, in base64
    more: bool
    ended: bool  # and all its output has been sent
    folder: str
