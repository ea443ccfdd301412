"""SSH to a deployment's hosts. It waits for a VM that boots, and notices when the TPU itself is lost."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from tpuctl import advice
from tpuctl.agent.protocol import Json
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import login, route
from tpuctl.deployment.hosts.agent import Agent
from tpuctl.errors import (
    AccessError,
    CloudError,
    CloudUnavailableError,
    HostKeyError,
    InstallError,
    SshError,
    TpuctlError,
    UsageError,
)
from tpuctl.ssh import agent_client
from tpuctl.ssh.agent_client import Answer
from tpuctl.ssh.connection import Connection, KeyRefusedError
from tpuctl.state import transitions
from tpuctl.state.record import HostRecord

T = TypeVar("T")
BOOT_SECONDS = 600.0
_KEY_SECONDS = 180  # for the guest agent to create the user, and to replace the image's host keys
_IMPORT_SECONDS = 15  # for OS Login to know a new key
_DOUBT_SECONDS = 30  # of refusals, after which the other way of logging in is tried too
_QUIET_SECONDS = 60
_THREADS = 16
_CALL_TRIES = 4


class Vm:
    """One host. `patience` is how many seconds it may take to accept a connection.

    With `resource_id` it is a host of that TPU, and never of one that replaces it.
    """

    def __init__(
        self,
        deployment: Deployment,
        worker: int,
        patience: float = 0,
        timeout: float = 20,
        resource_id: str | None = None,
    ) -> None:
        self._resource_id = resource_id
        self._deployment = deployment
        self.worker = worker
        self._patience = patience
        self._timeout = timeout
        self._refused_for = 0.0
        self._connection: Connection | None = None
        self._process: agent_client.AgentProcess | None = None

    @property
    def agent(self) -> Agent:
        return Agent(self)

    def connect(self, on_wait: Callable[[str], None] | None = None) -> Connection:
        if self._connection and self._connection.is_open:
            return self._connection
        self._host()
        is_new = login.prepare(self._deployment)
        if not is_new and self._deployment.record.logs_in_by == "os-login":
            try:
                return self._connect_within(0, on_wait)
            except KeyRefusedError:  # someone has taken the key out of the profile
                is_new = login.renew(self._deployment, anyway=True)
            except SshError:
                if not self._patience:
                    raise
        return self._connect_within(max(self._patience, _IMPORT_SECONDS if is_new else 0), on_wait)

    def _connect_within(self, patience: float, on_wait: Callable[[str], None] | None) -> Connection:
        refused_since = None
        for waited in self._deployment.clock.polls(patience, slowest=1):
            self._refused_for = 0 if refused_since is None else waited - refused_since
            try:
                self._connection = self._open_or_refresh()
                return self._connection
            except SshError as error:
                problem = error
            if isinstance(problem, KeyRefusedError | HostKeyError):
                refused_since = waited if refused_since is None else refused_since
                impostor = isinstance(problem, HostKeyError) and self._host().host_key
                if impostor or waited - refused_since > _KEY_SECONDS:
                    break
            if not (self._patience or isinstance(problem, KeyRefusedError)):
                break
            if on_wait:
                is_usual = waited < _QUIET_SECONDS  # a VM that boots resets connections and refuses keys
                on_wait("waiting for the VM" if is_usual else f"waiting for the VM: {problem.message}")
        problem.hint = problem.hint or self._hint(problem)
        raise problem

    def _hint(self, problem: SshError) -> str | None:
        record = self._deployment.record
        host = self._host()
        if not isinstance(problem, KeyRefusedError):
            return route.hint(self._deployment, host, problem.message)
        if "cannot be read" in problem.message:  # the trouble is on this machine
            return None
        return login.refusal_hint(record, has_logged_in=bool(host.host_key))

    def call(self, operation: str, request: Json, timeout: float) -> Json:
        """Call the agent. Every operation is safe to repeat, so a dropped connection is only a delay."""
        if self._deployment.turn and not self.worker and operation != "take_turn":
            request = {**request, "turn": self._deployment.turn}
        for _ in range(_CALL_TRIES - 1 if self._patience else 0):
            process = self._agent_process()
            try:
                return process.call(operation, request, timeout)
            except SshError:
                process.connection.close()
        process = self._agent_process()
        try:
            return process.call(operation, request, timeout)
        except SshError:
            with contextlib.suppress(AccessError, CloudUnavailableError):
                self._deployment.require_tpu()  # a lost TPU is the better explanation
            raise

    def call_if_connected(self, operation: str, request: Json, timeout: float) -> None:
        """Call the agent over an open connection only. Tidying up is not worth waiting for a lost VM."""
        if self._connection and self._connection.is_open:
            self._agent_process().call(operation, request, timeout)

    def connect_as_activity(self) -> Connection:
        """Restart the idle clock and connect. The watchdog could miss a user's short command."""
        if self._deployment.record.idle_limit:
            with contextlib.suppress(InstallError):  # a shell is how a broken VM is mended
                if self.worker:  # the first host keeps the idle clock
                    with contextlib.closing(Vm(self._deployment, 0)) as head:
                        head.agent.touch()
                else:
                    self.agent.touch()
        return self.connect()

    def stream(self, operation: str, request: Json) -> Answer:
        return agent_client.ask(self.connect(), self._deployment.record.id, operation, request, self._timeout)

    def stop_waiting(self) -> None:
        self._patience = 0

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _agent_process(self) -> agent_client.AgentProcess:
        connection = self.connect()
        if not (self._process and self._process.connection is connection):
            self._process = agent_client.AgentProcess(connection, self._deployment.record.id)
        return self._process

    def _host(self) -> HostRecord:
        deployment = self._deployment
        if any(
            one.resource_id == self._resource_id and one.outcome == "gone"
            for one in deployment.record.resources
        ):
            raise CloudError(f"{self._resource_id} is gone.")
        if not deployment.record.hosts:
            detail = deployment.require_tpu().detail
            if not deployment.record.hosts:
                raise SshError(
                    f"{deployment.record.name} has no VM yet: it is {detail}.", advice.SEE_PROGRESS
                )
        host = deployment.record.hosts[self.worker]
        if self._resource_id not in (None, host.resource_id):
            raise CloudError(f"{self._resource_id} has been replaced.")
        return host

    def _open_or_refresh(self) -> Connection:
        """Connect to the recorded address. If that fails, ask Google what has changed and try again."""
        host = self._host()
        try:
            return self._open([host.host_key] if host.host_key else self._published_keys())
        except SshError as error:
            with contextlib.suppress(AccessError, CloudUnavailableError):
                self._deployment.require_tpu()
                now = self._host()
                # A repaired VM has new keys. Only Google's word can replace the pinned one.
                rekeyed = isinstance(error, HostKeyError) and host.host_key and self._published_keys()
                if rekeyed or now != host:
                    return self._open(rekeyed or ([now.host_key] if now.host_key else self._published_keys()))
            raise

    def _published_keys(self) -> list[str]:
        return self._deployment.provider.host_keys(
            self._deployment.record.attempt(self._host().resource_id).ref, self.worker
        )

    def _log_in(self, host: HostRecord, trusted: list[str]) -> Connection:
        deployment = self._deployment
        by = deployment.record.logs_in_by
        address = route.address_of(deployment, host, login.user_of(deployment.record))
        try:
            connection = Connection(address, trusted, self._timeout)
        except KeyRefusedError as refusal:
            # Not every account may ask whether OS Login is on, and the answer can be out of date.
            if host.host_key or (by != "either" and self._refused_for < _DOUBT_SECONDS):
                raise
            by = "metadata" if by == "os-login" else "os-login"
            user = deployment.record.ssh_user if by == "metadata" else self._os_login_user(refusal)
            try:
                connection = Connection(route.address_of(deployment, host, user), trusted, self._timeout)
            except KeyRefusedError as second:
                raise KeyRefusedError(f"{refusal.message} It does for user {user} too.") from second
        login.note_success(deployment, by == "os-login")
        return connection

    def _os_login_user(self, refusal: KeyRefusedError) -> str:
        """Import the key after a refusal. If that fails, raise the refusal with the reason."""
        try:
            login.renew(self._deployment)
        except TpuctlError as error:
            refusal.hint = (
                f"OS Login could not be tried in its place. {error.message} {error.hint or ''}".strip()
            )
            raise refusal from error
        assert self._deployment.record.imported_key
        return self._deployment.record.imported_key.user

    def _open(self, trusted: list[str]) -> Connection:
        deployment = self._deployment
        host = self._host()
        connection = self._log_in(host, trusted)
        if connection.host_key != host.host_key:
            if not (trusted or self.worker):
                deployment.context.say(
                    "Google published no host key, so the one shown now is trusted from here on."
                )
            deployment.apply(transitions.set_host_key, host, connection.host_key)
        return connection


class Hosts:
    """All hosts of a deployment. The first one runs the servers."""

    def __init__(
        self, deployment: Deployment, patience: float = 0, timeout: float = 20, resource_id: str | None = None
    ) -> None:
        workers = range(len(deployment.record.hosts) or 1)
        self.vms = [Vm(deployment, worker, patience, timeout, resource_id) for worker in workers]
        self.head = self.vms[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for vm in self.vms:
            vm.close()

    def each(self, work: Callable[[Vm], T], only: Sequence[Vm] | None = None) -> list[T]:
        """Do the work on all hosts, or on `only` these, side by side."""
        if len(self.vms) == 1:
            return [work(vm) for vm in (self.vms if only is None else only)]

        def naming_the_host(vm: Vm) -> T:
            try:
                return work(vm)
            except TpuctlError as error:
                error.message = f"Host {vm.worker}: {error.message}"
                raise
            finally:
                if vm.worker >= _THREADS:  # an open connection has threads of its own
                    vm.close()

        pool = ThreadPoolExecutor(_THREADS)
        try:
            return list(pool.map(naming_the_host, self.vms if only is None else only))
        except BaseException:
            for vm in self.vms:  # or the others would go on waiting for their hosts
                vm.stop_waiting()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def chosen(self, worker: str) -> list[Vm]:
        """Return the hosts that --worker names: a number, or `all`."""
        if worker != "all" and not (worker.isdecimal() and int(worker) < len(self.vms)):
            raise UsageError(
                f"There is no host {worker}.", f"Give --worker all, or a number up to {len(self.vms) - 1}."
            )
        return self.vms if worker == "all" else [self.vms[int(worker)]]
