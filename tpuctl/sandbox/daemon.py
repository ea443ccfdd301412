"""The sandbox's process. It ends by itself once it has no TPU and no command is using it."""

import contextlib
import fcntl
import json
import os
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from tpuctl.sandbox.api import Api
from tpuctl.sandbox.calls import Refusal
from tpuctl.sandbox.cloud import Cloud, Json, Queued
from tpuctl.sandbox.control import ADDRESS_FILE, ALIVE_LOCK, LEASE_LOCK
from tpuctl.sandbox.faults import EVENTS, Fault
from tpuctl.sandbox.http_server import HttpServer
from tpuctl.sandbox.machines import LocalMachines
from tpuctl.state.files import write_atomically


class Daemon:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved_file = folder / "cloud.json"
        self._saved = json.loads(self._saved_file.read_bytes()) if self._saved_file.exists() else {}
        self._server = HttpServer(self._handle, secrets.token_urlsafe(24))
        self._machines = LocalMachines(folder, self._server.endpoint)
        self._cloud = Cloud(self._machines, time.time)
        self._api = Api(self._cloud)
        self._held = False  # by `tpuctl sandbox start`
        self._lease = (folder / LEASE_LOCK).open("ab")
        self._ending = False
        # After a restart of the user's machine, its TPUs are there again as if they had rebooted.
        self._cloud.resources = [Queued(**queued) for queued in self._saved.get("resources", [])]
        self._cloud.firewalls = dict(self._saved.get("firewalls", {}))
        self._cloud.addresses = dict(self._saved.get("addresses", {}))
        self._cloud.login_keys = dict(self._saved.get("login_keys", {}))
        self._cloud.vanished = [Queued(**queued) for queued in self._saved.get("vanished", [])]
        self._cloud.deletions = list(self._saved.get("deletions", []))
        for queued in self._cloud.resources:
            self._cloud.reboot(queued)

    def run(self) -> None:
        server = self._server
        server.start()
        address = {"endpoint": server.endpoint, "token": server.token}
        write_atomically(self._folder / ADDRESS_FILE, json.dumps(address).encode())
        while not self._ending:
            time.sleep(0.05)
            with server.lock:
                self._cloud.advance()
                self._save()
                self._end_if_idle()

    def _handle(self, method: str, path: str, query: Mapping[str, str], body: Json) -> Json:
        try:
            if path.startswith("/sandbox/"):
                return self._control(path.removeprefix("/sandbox/"), body)
            return self._api.handle(method, path, query, body)
        finally:
            self._save()

    def _control(self, action: str, body: Json) -> Json:
        faults = self._cloud.faults
        if action == "hold":
            self._held = True
        elif action == "stop":
            self._held = False
            faults.active.clear()
            for queued in self._cloud.resources:
                self._machines.destroy(queued)
            self._cloud.resources.clear()
            self._cloud.firewalls.clear()
            self._cloud.addresses.clear()
        elif action == "fault":
            faults.active.append(Fault(**body))
        elif action == "clear":
            faults.active = [fault for fault in faults.active if body.get("name") not in (None, fault.name)]
        elif action in EVENTS:
            self._apply_event(action, body["ids"])
        elif action == "add-tpu":
            node = {"acceleratorType": body["type"], "networkConfig": {"enableExternalIps": True}}
            request = {"tpu": {"nodeSpec": [{"nodeId": body["name"], "node": node}]}}
            if not self._cloud.find(body["project"], body["zone"], body["name"]):
                self._cloud.add(body["project"], body["zone"], body["name"], request, None)
        elif action == "release":
            self._end_if_idle()
        elif action != "status":
            raise Refusal(404, f"The sandbox has no action {action}.")
        return {
            "ending": self._ending,
            "firewalls": list(self._cloud.firewalls.values()),
            "addresses": list(self._cloud.addresses.values()),
            "faults": [asdict(fault) for fault in faults.active],
            "resources": [
                {
                    "id": q.id,
                    "zone": q.zone,
                    "state": q.state,
                    "spot": q.is_spot,
                    "labels": q.spec["node"].get("labels", {}),
                }
                for q in self._cloud.resources
            ],
        }

    def _apply_event(self, action: str, resource_ids: list[str]) -> None:
        for queued in [queued for queued in self._cloud.resources if queued.id in resource_ids]:
            if action == "preempt":
                self._cloud.suspend(queued, "SERVICE")
            elif action == "reboot":
                self._cloud.reboot(queued)
            elif action == "freeze":
                self._machines.freeze(queued)
            elif action == "lose-host":
                self._machines.lose_last_host(queued)
            else:
                self._machines.drop_connections(queued)

    def _save(self) -> None:
        current = {
            "resources": [asdict(queued) for queued in self._cloud.resources],
            "firewalls": dict(self._cloud.firewalls),
            "addresses": dict(self._cloud.addresses),
            "login_keys": dict(self._cloud.login_keys),
            "vanished": [asdict(queued) for queued in self._cloud.vanished[-10:]],
            "deletions": self._cloud.deletions[-100:],
        }
        if current != self._saved:
            write_atomically(self._saved_file, json.dumps(current).encode())
            self._saved = current

    def _end_if_idle(self) -> None:
        if not (self._held or self._cloud.resources or self._cloud.faults.active):
            with contextlib.suppress(BlockingIOError):
                # Held to the end, so a command that arrives now waits and then starts a new sandbox.
                fcntl.flock(self._lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._ending = True


def main(folder: Path) -> None:
    os.chdir(folder)
    with FileLock(folder / ALIVE_LOCK, timeout=10):
        daemon = Daemon(folder)
        daemon.run()
        os._exit(0)  # the locks end with the process, so whoever waits for them sees it gone


if __name__ == "__main__":
    main(Path(sys.argv[1]))
