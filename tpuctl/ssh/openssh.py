"""The tunnel's link by OpenSSH's client, which carries bulk twice as fast as paramiko does."""

import contextlib
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator

from tpuctl.agent.protocol import MARKER, Json
from tpuctl.ssh import agent_client
from tpuctl.ssh.connection import Connection

_SECONDS = 15
_HOST = "tpuctl-vm"
_OPTIONS = {
    "BatchMode": "yes",
    "IdentitiesOnly": "yes",
    "IdentityAgent": "none",
    "StrictHostKeyChecking": "yes",
    "HostKeyAlias": _HOST,
    "GlobalKnownHostsFile": "/dev/null",
    "CheckHostIP": "no",
    "UpdateHostKeys": "no",
    "Ciphers": "aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com",
    "ConnectTimeout": str(_SECONDS),
    "ServerAliveInterval": "15",  # ends it if the tunnel's process is killed while the link is dead
    "LogLevel": "error",
}


@contextlib.contextmanager
def agent_link(connection: Connection, deployment: str, request: Json) -> Iterator[tuple[int, int] | None]:
    """To the agent's `tunnel`, on the host that `connection` has verified. None if that fails."""
    if not (program := shutil.which("ssh")):
        yield None
        return
    address = connection.address
    # ssh expands % and spaces in paths, so it runs in the key's folder and gets bare names.
    folder = address.key_file.parent
    (folder / "known_hosts").write_text(f"{_HOST} {connection.host_key}\n")
    options = {**_OPTIONS, "UserKnownHostsFile": "known_hosts", "IdentityFile": address.key_file.name}
    argv = [program, "-F", "/dev/null", "-T", *(f"-o{name}={value}" for name, value in options.items())]
    argv += ["-p", str(address.port), "-l", address.user, "--", address.host]
    argv.append(shlex.join(agent_client.command("tunnel", deployment)))
    ours, theirs = socket.socketpair()
    with ours, ours.dup() as outgoing:
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            process = subprocess.Popen(argv, cwd=folder, stdin=theirs.fileno(), stdout=theirs.fileno())
        try:
            yield (ours.fileno(), outgoing.fileno()) if _agent_replies(ours, request) else None
        finally:
            process.kill()
            process.wait()


def _agent_replies(link: socket.socket, request: Json) -> bool:
    received = b""
    link.settimeout(_SECONDS)
    with contextlib.suppress(OSError):
        link.sendall(agent_client.encode(request))
        # By the byte, since what follows the reply is the multiplexer's.
        while byte := link.recv(1):
            received += byte
            if received.endswith(MARKER + b"{}\n"):
                return True
    return False
