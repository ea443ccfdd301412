"""Keeps tests to loopback, package downloads and the Hub.

As root on Linux the tests run in a network namespace that has only loopback. Everywhere, Python
processes refuse other addresses, and the one way out is a proxy that knows the allowed hosts.
"""

import contextlib
import ctypes
import fcntl
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

from pip._internal.models.index import PyPI

from tests.support.site.sitecustomize import GATEKEEPER

SITE = Path(__file__).parent / "site"
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def allowed_hosts():
    configured = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True
    )
    urls = [*configured.stdout.replace("'", " ").split(), os.environ.get("HF_ENDPOINT", "")]
    mirrors = {urlsplit(url).hostname for url in urls if url.startswith("https://")}
    return {PyPI.netloc, PyPI.file_storage_domain, "huggingface.co", "hf.co", *mirrors}


class Fence:
    def __init__(self):
        self.hosts = allowed_hosts()
        self._upstream = urlsplit(os.environ.get("HTTPS_PROXY") or os.environ.get("https_proxy") or "")
        handover = queue.Queue()
        # A namespace belongs to a thread, so one that is started first stays outside, as do its children.
        threading.Thread(target=self._accept, args=(handover,), name=GATEKEEPER, daemon=True).start()
        self.has_namespace = _enter_namespace()
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
        handover.put(listener)

    def environment(self):
        proxies = {"http_proxy": self.proxy, "https_proxy": self.proxy, "no_proxy": "127.0.0.1,localhost"}
        return {**proxies, **{name.upper(): value for name, value in proxies.items()}}

    def allows(self, host):
        return any(host == allowed or host.endswith(f".{allowed}") for allowed in self.hosts)

    def _accept(self, handover):
        listener = handover.get()
        while True:
            _in_background(self._serve, listener.accept()[0])

    def _serve(self, client):
        with client, contextlib.suppress(OSError, ValueError):
            request = b""
            while b"\r\n\r\n" not in request and (data := client.recv(4096)):
                request += data
            method, target, *_ = request.decode().split()
            host, _, port = target.rpartition(":")
            if method != "CONNECT" or not self.allows(host):
                client.sendall(b"HTTP/1.1 403 Not allowed in tests\r\nContent-Length: 0\r\n\r\n")
                return
            onward = (
                (self._upstream.hostname, self._upstream.port) if self._upstream.netloc else (host, int(port))
            )
            with socket.create_connection(onward) as server:
                if self._upstream.netloc:
                    server.sendall(request)
                else:
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                _in_background(pump, client, server)
                pump(server, client)


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _in_background(work, *args):
    threading.Thread(target=work, args=args, name=GATEKEEPER, daemon=True).start()


def _enter_namespace():
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sh14x", b"lo", _IFF_UP))
    return True
