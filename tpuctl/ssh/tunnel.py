"""The local end of the tunnel."""

import contextlib
import socket
import threading

from tpuctl.agent.mux import LinkLost, Multiplexer
from tpuctl.errors import SshError
from tpuctl.ssh.agent_client import Answer

SILENCE_SECONDS = 15.0
_CHUNK = 256 << 10
_BACKLOG = 4096


def listen(port: int) -> socket.socket:
    """Listen on loopback. Raises OSError if the port is taken."""
    if port:
        # On macOS the bind would succeed beside a listener on all addresses, and shadow it.
        with socket.socket() as probe:
            probe.settimeout(1)
            if probe.connect_ex(("127.0.0.1", port)) == 0 and probe.getsockname()[1] != port:
                raise OSError(0, "Address already in use")
    return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)


def forward(listener: socket.socket, far_end: Answer, silence: float = SILENCE_SECONDS) -> None:
    """Carry the listener's connections to the agent until the link is lost, then raise SshError."""
    process = far_end.process
    # paramiko's calls block, so a thread for each direction joins them to the loop.
    ours, theirs = socket.socketpair()

    def inbound() -> None:
        with contextlib.suppress(OSError):
            theirs.sendall(far_end.streamed)
            while data := process.read():
                theirs.sendall(data)
            theirs.shutdown(socket.SHUT_WR)

    def outbound() -> None:
        with contextlib.suppress(OSError), theirs:
            while (data := theirs.recv(_CHUNK)) and process.write(data):
                pass
            theirs.shutdown(socket.SHUT_RDWR)

    for pump in (inbound, outbound):
        threading.Thread(target=pump, daemon=True).start()
    with ours, ours.dup() as outgoing:
        try:
            Multiplexer(ours.fileno(), outgoing.fileno(), patience=silence, listener=listener).run()
        except LinkLost as lost:
            raise SshError(f"The tunnel's link was lost: {lost}.") from None
