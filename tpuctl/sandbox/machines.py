"""The sandbox's VMs, each with an SSH server on a loopback port of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import asyncssh

from tpuctl.recipe.accelerators import hosts_of
from tpuctl.sandbox.cloud import Queued
from tpuctl.sandbox.sessions import HomeSftp, run_session
from tpuctl.sandbox.vm import VmFolder, end_processes, freeze

T = TypeVar("T")


def authorized_keys(queued: Queued, user: str) -> list[str]:
    """Return the user's keys from OS Login, or else from the node's metadata. Each line is `user:key`."""
    lines = queued.os_login_keys if queued.os_login else queued.metadata.get("ssh-keys", "").splitlines()
    return [line.partition(":")[2] for line in lines if line.startswith(f"{user}:")]


class _SshServer(asyncssh.SSHServer):
    def __init__(self, queued: Queued, connections: set[asyncssh.SSHServerConnection]) -> None:
        self._queued = queued
        self._connections = connections

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._connections.add(conn)
        if not self._queued.accepts_ssh:  # as a VM does while it boots
            conn.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self._connection)

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        offered = key.export_public_key().decode().split()[:2]
        return any(line.split()[:2] == offered for line in authorized_keys(self._queued, username))


class LocalMachines:
    def __init__(self, folder: Path, endpoint: str) -> None:
        self._folder = folder
        self._endpoint = endpoint
        self._listeners: dict[str, list[asyncssh.SSHAcceptor]] = {}
        self._connections: dict[str, set[asyncssh.SSHServerConnection]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def boot(self, queued: Queued) -> None:
        earlier = queued.ssh_ports
        ports = []
        keys = []
        for worker, vm in enumerate(self._vms(queued)):
            vm.prepare()
            key_file = vm.folder / "host_key"
            if not key_file.exists():
                asyncssh.generate_private_key("ssh-ed25519").write_private_key(key_file)
            key = asyncssh.read_private_key(key_file)
            keys.append(key.export_public_key().decode().strip())
            ports.append(self._call(self._listen(queued, vm, key, earlier[worker : worker + 1])))
            if script := queued.metadata.get("startup-script"):
                vm.run_startup_script(script)
            vm.start_units()
        queued.ssh_ports = ports
        queued.host_keys = keys

    def drop_connections(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=False))

    def halt(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=True))
        end_processes(self._vms(queued))

    def lose_last_host(self, queued: Queued) -> None:
        """End the last host's processes, as in a reboot of that host alone."""
        end_processes(self._vms(queued)[-1:])

    def freeze(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=True))
        freeze(self._vms(queued))

    def destroy(self, queued: Queued) -> None:
        self.halt(queued)
        for vm in self._vms(queued):
            vm.remove()

    def _vms(self, queued: Queued) -> list[VmFolder]:
        environment = queued.vm_environment(self._endpoint)
        workers = range(hosts_of(queued.spec["node"]["acceleratorType"]))
        folders = [self._folder / "vms" / f"{queued.uid}-{worker}" for worker in workers]
        return [VmFolder(folder, self._folder, environment) for folder in folders]

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, queued: Queued, vm: VmFolder, key: asyncssh.SSHKey, earlier: list[int]) -> int:
        connections = self._connections.setdefault(queued.uid, set())
        for port in [*earlier, 0]:
            with contextlib.suppress(OSError):
                listener = await asyncssh.listen(
                    "127.0.0.1",
                    port,
                    server_factory=lambda: _SshServer(queued, connections),
                    server_host_keys=[key],
                    process_factory=functools.partial(run_session, vm),
                    sftp_factory=functools.partial(HomeSftp, vm),
                    encoding=None,
                    line_editor=False,
                    agent_forwarding=False,
                    gss_host=None,
                    reuse_address=True,
                )
                self._listeners.setdefault(queued.uid, []).append(listener)
                return listener.get_port()
        raise OSError("no port is free")

    async def _disconnect(self, queued: Queued, stop_listening: bool) -> None:
        if stop_listening:
            for listener in self._listeners.pop(queued.uid, []):
                listener.close()
        for connection in list(self._connections.get(queued.uid, ())):
            connection.abort()
