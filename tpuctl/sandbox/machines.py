"""The sandbox's VMs, each with an SSH server on a loopback port of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import asyncssh

from tpuctl.sandbox.cloud import Queued
from tpuctl.sandbox.sessions import HomeSftp, run_session
from tpuctl.sandbox.vm import VmFolder


def authorized_keys(queued: Queued, user: str) -> list[str]:
    """The user's keys in the node's `ssh-keys` metadata, where each line is `user:key`."""
    lines = queued.metadata.get("ssh-keys", "").splitlines()
    return [line.partition(":")[2] for line in lines if line.startswith(f"{user}:")]


class _Gate(asyncssh.SSHServer):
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
        self._listeners: dict[str, asyncssh.SSHAcceptor] = {}
        self._connections: dict[str, set[asyncssh.SSHServerConnection]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def boot(self, queued: Queued) -> None:
        vm = self._vm(queued)
        vm.prepare()
        key_file = vm.folder / "host_key"
        if not key_file.exists():
            asyncssh.generate_private_key("ssh-ed25519").write_private_key(key_file)
        key = asyncssh.read_private_key(key_file)
        queued.host_keys = [key.export_public_key().decode().strip()]
        self._call(self._listen(queued, vm, key))
        if script := queued.metadata.get("startup-script"):
            vm.run_startup_script(script)

    def drop_connections(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=False))

    def halt(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=True))
        self._vm(queued).end_processes()

    def destroy(self, queued: Queued) -> None:
        self._call(self._disconnect(queued, stop_listening=True))
        self._vm(queued).remove()

    def _vm(self, queued: Queued) -> VmFolder:
        return VmFolder(
            self._folder / "vms" / f"{queued.uid}-0",
            self._folder / "models",
            queued.vm_environment(self._endpoint),
        )

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, queued: Queued, vm: VmFolder, key: asyncssh.SSHKey) -> None:
        connections = self._connections.setdefault(queued.uid, set())
        for port in [*queued.ssh_ports, 0]:
            with contextlib.suppress(OSError):
                listener = self._listeners[queued.uid] = await asyncssh.listen(
                    "127.0.0.1",
                    port,
                    server_factory=lambda: _Gate(queued, connections),
                    server_host_keys=[key],
                    process_factory=functools.partial(run_session, vm),
                    sftp_factory=functools.partial(HomeSftp, vm),
                    encoding=None,
                    line_editor=False,
                    agent_forwarding=False,
                    gss_host=None,
                    reuse_address=True,
                )
                queued.ssh_ports = [listener.get_port()]
                return

    async def _disconnect(self, queued: Queued, stop_listening: bool) -> None:
        if stop_listening and (listener := self._listeners.pop(queued.uid, None)):
            listener.close()
        for connection in list(self._connections.get(queued.uid, ())):
            connection.abort()
