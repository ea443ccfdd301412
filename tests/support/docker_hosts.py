"""Hosts whose agents run beside a real Docker engine, with no cloud or SSH in between."""

import dataclasses
import json
import os
import subprocess
import sys

from tpuctl.agent.protocol import MARKER
from tpuctl.clock import Clock
from tpuctl.deployment.hosts.agent import Agent
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.registration import new_deployment
from tpuctl.deployment.serving import setup
from tpuctl.deployment.serving.sender import Sender
from tpuctl.plan import host_plan
from tpuctl.ssh import agent_client
from tpuctl.state.record import HostRecord

_PATIENCE_SECONDS = 1200
_WITH_DOCKER = [
    "install.method=docker",
    "install.check_devices=false",
    "install.docker_args=--privileged=false",  # a CI machine may have too few capabilities to grant them all
]


class DockerHost:
    def __init__(self, engine, home, worker):
        self.worker = worker
        self._engine = engine
        self._home = home
        self._name = f"host-{worker}"  # they share a home, where this keeps their folders apart
        self.root = home / ".tpuctl" / self._name
        self._agent = engine.folder / "agent.pyz"
        self._agent.write_bytes(agent_client.archive())

    agent = property(Agent)

    def call(self, operation, request, timeout):
        env = {
            **os.environ,
            "HOME": str(self._home),
            "DOCKER_HOST": f"unix://{self._engine.socket}",
            "PATH": f"{self._engine.folder}/bin:{os.environ['PATH']}",
        }
        argv = self._engine.beside(sys.executable, self._agent, operation, self._name)
        output = subprocess.check_output(argv, input=agent_client.encode(request), env=env)
        reply = json.loads(output.partition(MARKER)[2])
        assert "error" not in reply, reply
        return reply

    def log(self, group, name):
        return subprocess.check_output(
            self._engine.beside("cat", self.root / group / name / "output.log"), text=True, errors="replace"
        )

    def stop_waiting(self):
        pass


class DockerFleet(Hosts):
    def __init__(self, engine, home, bench, count=1):
        self.vms = [DockerHost(engine, home, worker) for worker in range(count)]
        self.head = self.vms[0]
        self.deployment = None
        self._bench = bench
        bench.context = dataclasses.replace(bench.context, clock=Clock())
        self.deadline = bench.context.clock.monotonic() + _PATIENCE_SECONDS

    def set_up(self, *sets):
        """Run a recipe's steps as `up` does, and return its server's spec."""
        self.plan = self._bench.plan(*_WITH_DOCKER, *sets)
        self.deployment = self.deployment or new_deployment(
            self._bench.context, self.plan.freeze(), self._bench.target
        )
        with self._bench.context.store.edit(self.deployment.record.id) as record:
            record.hosts = [
                HostRecord(resource_id="", node_uid="", worker=n, address=f"127.0.0.{n + 2}", port=22)
                for n in range(len(self.vms))
            ]
        self.deployment.reload()
        started = setup.begin(self.deployment, self.plan, self)
        sender = Sender(self.deployment, self.plan, self)
        root, results = setup.finish(self.deployment, self.plan, self, started, self.deadline, sender)
        return host_plan.server_specs(self.plan, root, results)[0]

    def close(self):
        self.each(lambda host: host.agent.leave())
