"""Both ends of the load on a tunnel, and a slow link. They do as little as they can, so the tunnel shows.

A request is a line: `stream PAUSE`, `down BYTES`, `up BYTES` or `ping`.
"""

import asyncio
import functools
import selectors
import socket
import sys
import time
from typing import cast

TOKENS = 128
_BLOCK = bytes(1 << 20)
_PROMPT = b"x" * 5000  # about 1,024 tokens


@functools.cache
def _token(number: int) -> bytes:
    return f"data: {number:>200}\n\n".encode()  # the size of one of vLLM's chunks


async def _serve(port: int) -> None:
    streaming: dict[asyncio.StreamWriter, int] = {}
    pause = 0.0

    async def generate() -> None:
        """As an engine does: at each step, one token for every request."""
        due = time.monotonic()
        while streaming:
            for writer, number in list(streaming.items()):
                writer.write(_token(number))
                streaming[writer] += 1
                if number + 1 == TOKENS:
                    del streaming[writer]
                    writer.close()
            due += pause
            await asyncio.sleep(max(due - time.monotonic(), 0))

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal pause
        kind, _, amount = (await reader.readline()).decode().partition(" ")
        if kind == "stream":
            await reader.readexactly(len(_PROMPT))
            pause, streaming[writer] = float(amount), 0
            if len(streaming) == 1:
                await generate()
            return
        writer.transport.pause_reading()  # type: ignore[attr-defined]
        with cast(socket.socket, writer.get_extra_info("socket").dup()) as sock:
            writer.close()
            sock.setblocking(True)
            sock.sendall(b"!")
            if kind in ("up", "down"):
                (_send if kind == "down" else _receive)(sock, int(amount))
                sock.sendall(b"!")

    server = await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


async def _delay(port: int, onward: int, seconds: float) -> None:
    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while data := await reader.read(1 << 16):
            loop.call_later(seconds, writer.write, data)
        loop.call_later(seconds, writer.close)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", onward)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

    await (await asyncio.start_server(join, "127.0.0.1", port)).serve_forever()


def _send(sock: socket.socket, size: int) -> None:
    for _ in range(size // len(_BLOCK)):
        sock.sendall(_BLOCK)


def _receive(sock: socket.socket, size: int) -> None:
    space = bytearray(len(_BLOCK))
    while size:
        if not (count := sock.recv_into(space, min(size, len(space)))):
            raise ConnectionError(f"{size} bytes are missing")
        size -= count


def transfer(port: int, kind: str, size: int = 0) -> None:
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.sendall(f"{kind} {size}\n".encode())
        _receive(sock, 1)
        if kind != "ping":
            (_receive if kind == "down" else _send)(sock, size)
            _receive(sock, 1)


def streams(port: int, count: int, pause: float) -> int:
    """How many did not arrive whole and exact."""
    expected, failed = b"".join(map(_token, range(TOKENS))), 0
    with selectors.DefaultSelector() as selector:
        for _ in range(count):
            sock = socket.create_connection(("127.0.0.1", port))
            sock.sendall(f"stream {pause}\n".encode() + _PROMPT)
            selector.register(sock, selectors.EVENT_READ, (sock, bytearray()))
        while selector.get_map() and (ready := selector.select(60)):
            for key, _events in ready:
                sock, received = key.data
                try:
                    data = sock.recv(1 << 16)
                except ConnectionError:
                    data = b""
                received += data
                if not data:
                    failed += received != expected
                    selector.unregister(sock)
                    sock.close()
        return failed + len(selector.get_map())


if __name__ == "__main__":
    ports = [int(port) for port in sys.argv[2:]]
    asyncio.run(_serve(ports[0]) if sys.argv[1] == "serve" else _delay(ports[0], ports[1], 0.025))
