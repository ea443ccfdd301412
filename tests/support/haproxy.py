"""The real HAProxy, started as a controller's unit starts it, in front of stand-ins for replicas."""

import configparser
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import requests

from tests.support import replica_server
from tests.support.services import Commands, make_folders, recipe_of
from tests.support.tools import eventually, free_port, is_listening, need_program
from tpuctl.agent.controller import PROXY_UNIT
from tpuctl.agent.install_controller import units
from tpuctl.clock import Clock
from tpuctl.deployment.serving import certificates
from tpuctl.deployment.serving.expose import hashed
from tpuctl.service.home import Home
from tpuctl.service.proxy import ProxyDownError
from tpuctl.service.proxy_config import REPLICA_PEM
from tpuctl.state.record import Exposure, NamedKey

KEY = "made-up-key"
CHAT = "/v1/chat/completions"


class RunningProxy:
    def __init__(self, **service):
        self.folder = Path(tempfile.mkdtemp(prefix="tpuctl-", dir="/tmp"))  # short, for its sockets
        make_folders(self.folder)
        self.home = Home(self.folder, Clock())
        self.proxy = self.home.proxy
        self.private_port = free_port()
        self.port = free_port()
        self.commands = Commands(self.home, Clock(), self.private_port)
        self.commands.up(recipe_of(service))
        self.log = self.folder / "haproxy.log"
        self.trusted = self.folder / "trusted.pem"
        certificate, key = certificates.generate("test", ["127.0.0.1"], datetime.now(UTC))
        self.trusted.write_text(certificate)
        self._tls = certificate + key
        self.replicas = {}  # each one's process and port, by its id
        self.expose({"default": KEY})
        self.start()

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}"

    def start(self):
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string(units(need_program("haproxy", "haproxy"))[PROXY_UNIT])
        with self.log.open("ab") as log:
            argv = shlex.split(unit["Service"]["ExecStart"])
            self.process = subprocess.Popen(
                argv, cwd=self.proxy.folder, stdout=log, stderr=log, process_group=0
            )

        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(ProxyDownError):
                return self.proxy.traffic()

        eventually(answers)

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not is_listening(self.private_port))

    def expose(self, keys, rates=None, **changes):
        named = [
            NamedKey(name=name, hash=hashed(key), rate=(rates or {}).get(name)) for name, key in keys.items()
        ]
        fields = {
            "allow": ["127.0.0.1/32"],
            "port": self.port,
            "key_hashes": [],
            "bind": "127.0.0.1",
            **changes,
        }
        before = self.home.wanted().exposure
        self.commands(
            "expose",
            exposure=Exposure(**fields).with_keys(named).model_dump(mode="json"),
            before=before and before.model_dump(mode="json"),
            tls=self._tls,
        )

    def start_replica(self, name, pem=None):
        port = free_port()
        pem = pem or self.proxy.folder / REPLICA_PEM
        argv = [sys.executable, "-P", replica_server.__file__, str(port), pem, self.home.wanted().replica_key]
        self.replicas[name] = (subprocess.Popen(argv, stderr=subprocess.DEVNULL), port)
        return port

    def add(self, *names, pem=None):
        ports = [
            self.replicas[name][1] if name in self.replicas else self.start_replica(name, pem)
            for name in names
        ]
        for name, port in zip(names, ports, strict=True):
            eventually(lambda port=port: is_listening(port))
            self.proxy.add(name, f"svc-{name}", "127.0.0.1", port)

    def signal(self, name, number):
        self.replicas[name][0].send_signal(number)

    def name_of(self, reply):
        return next(name for name, (_, port) in self.replicas.items() if str(port) == reply.headers["X-Port"])

    def request(self, method, path, key=KEY, headers=None, timeout=90, **how):
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        return requests.request(
            method, self.url + path, headers=headers, verify=self.trusted, timeout=timeout, **how
        )

    def chat(self, key=KEY, stream=False, timeout=90, **body):
        return self.request("POST", CHAT, key, json=body, stream=stream, timeout=timeout)

    def close(self):
        for process, _ in self.replicas.values():
            process.kill()
            process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.folder)
