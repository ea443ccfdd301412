"""Queued resources and how they move from state to state."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Protocol

from tpuctl.recipe import accelerators
from tpuctl.sandbox.faults import Faults

Json = dict[str, Any]
_SECONDS_IN = {
    "CREATING": 0.1,
    "WAITING_FOR_RESOURCES": 0.3,
    "PROVISIONING": 0.6,
    "SUSPENDING": 0.3,
    "DELETING": 0.3,
}
_DELETABLE = ("WAITING_FOR_RESOURCES", "FAILED", "SUSPENDED")
_SECONDS_TO_SSH = 0.3
_SECONDS_TO_FAIL = 2.0  # of SUSPENDING after a failure: long enough for a client to see it
DEFAULT_ACCOUNT = "compute@example.com"


@dataclass
class Queued:
    """A queued resource of the TPU API, or a Compute Engine instance in the same terms."""

    project: str
    zone: str
    id: str
    body: Json
    request_id: str | None
    created: float
    since: float
    state: str = "CREATING"
    # The request as Compute Engine got it. `body` then has it in the TPU API's terms.
    instance: Json | None = None
    initiator: str | None = None
    error: Json | None = None
    uid: str = field(default_factory=lambda: str(secrets.randbits(62)))
    ssh_ports: list[int] = field(default_factory=list)  # empty while there is no node
    host_keys: list[str] = field(default_factory=list)
    accepts_ssh: bool = False
    granted: float | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # the node's, which starts as the request's
    os_login: bool = False
    os_login_keys: list[str] = field(default_factory=list)  # those in force, each as `user:key`
    secret: str = field(default_factory=lambda: secrets.token_hex(16))  # known to its VM alone

    def vm_environment(self, endpoint: str) -> dict[str, str]:
        """Return the variables that point its VM at the sandbox's metadata server and APIs."""
        url = f"{endpoint}/vm/{self.secret}"
        return {
            "GCE_METADATA_HOST": url.removeprefix("http://"),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": url,
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}/compute/v1",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": url,
        }

    @property
    def spec(self) -> Json:
        spec: Json = self.body["tpu"]["nodeSpec"][0]
        return spec

    @property
    def is_plain_vm(self) -> bool:
        """Whether it has no TPU, so that no fault of capacity strikes it."""
        return bool(self.instance) and not accelerators.lookup(self.spec["node"]["acceleratorType"])

    @property
    def is_spot(self) -> bool:
        scheduling = (self.instance or {}).get("scheduling", {})
        return "spot" in self.body or scheduling.get("provisioningModel") == "SPOT"

    @property
    def account(self) -> str:
        return str(self.spec["node"].get("serviceAccount", {}).get("email") or DEFAULT_ACCOUNT)


class Machines(Protocol):
    """What stands in for the VMs."""

    def boot(self, queued: Queued) -> None:
        """Fill in its `ssh_ports` and `host_keys`, keeping those that it has, and run its startup script."""

    def halt(self, queued: Queued) -> None:
        """End its connections and processes."""

    def destroy(self, queued: Queued) -> None: ...


class Cloud:
    def __init__(self, machines: Machines, now: Callable[[], float], pace: float = 1) -> None:
        self.machines = machines
        self.now = now
        self.pace = pace  # multiplies the time spent in each state
        self.faults = Faults()
        self.resources: list[Queued] = []
        self.firewalls: dict[str, Json] = {}  # by path
        self.addresses: dict[str, Json] = {}  # by path
        self.login_keys: dict[str, Json] = {}  # OS Login's, by name
        self.vanished: list[Queued] = []  # instances that failed or were ended
        self.deletions: list[Json] = []  # Google remembers them as operations
        self.bindings: list[Json] | None = None  # of the IAM policy, once someone has set it

    def find(self, project: str, zone: str, name: str) -> Queued | None:
        return next((q for q in self.resources if (q.project, q.zone, q.id) == (project, zone, name)), None)

    def add(self, project: str, zone: str, name: str, body: Json, request_id: str | None) -> Queued:
        queued = Queued(project, zone, name, body, request_id, self.now(), self.now())
        self.resources.append(queued)
        return queued

    def delete(self, queued: Queued, force: bool) -> bool:
        """Start deleting the resource, and return whether its state allowed that."""
        allowed = queued.state in _DELETABLE or (force and queued.state == "ACTIVE")
        if allowed:
            self._move(queued, "DELETING")
            self.deletions.append({"place": [queued.project, queued.zone], "id": queued.id, "at": self.now()})
        return allowed

    def deletions_in(self, project: str, zone: str) -> list[tuple[str, str]]:
        """Return the id of each resource that was deleted there, with the time as Google writes it."""
        found = [one for one in self.deletions if one["place"] == [project, zone]]
        return [(one["id"], datetime.fromtimestamp(one["at"], UTC).isoformat()) for one in found]

    def suspend(self, queued: Queued, initiator: str) -> None:
        """End the node and keep the request. With the initiator SERVICE, this is a preemption."""
        if queued.state == "ACTIVE":
            queued.initiator = initiator
            queued.accepts_ssh = False
            self._move(queued, "SUSPENDING")
            self.machines.halt(queued)

    def reboot(self, queued: Queued) -> None:
        if queued.state == "ACTIVE":
            queued.accepts_ssh = False
            queued.since = self.now()
            self.machines.halt(queued)
            self.machines.boot(queued)

    def advance(self) -> None:
        for queued in list(self.resources):
            waited = (self.now() - queued.since) / self.pace
            queued.os_login_keys = self._keys_in_force() if queued.os_login else []
            if queued.state == "ACTIVE":
                queued.accepts_ssh = waited >= _SECONDS_TO_SSH
                allowed = queued.body.get("runDuration", {}).get("maxRunDuration", "infs")
                if self.now() - (queued.granted or 0) > float(allowed.removesuffix("s")):
                    self.suspend(queued, "USER" if queued.instance else "SERVICE")
            elif queued.state == "SUSPENDING" and queued.error:
                if waited >= _SECONDS_TO_FAIL:
                    self._move(queued, "FAILED")
            elif waited >= _SECONDS_IN.get(queued.state, float("inf")):
                self._leave_state(queued)

    def _keys_in_force(self) -> list[str]:
        return [
            f"{posix_name(name.split('/')[1])}:{held['key']}"
            for name, held in self.login_keys.items()
            if int(held.get("expirationTimeUsec", 10**18)) > self.now() * 10**6
        ]

    def _leave_state(self, queued: Queued) -> None:
        if queued.state == "CREATING":
            self._move(queued, "WAITING_FOR_RESOURCES")
        elif queued.state == "WAITING_FOR_RESOURCES":
            self._leave_queue(queued)
        elif queued.state == "PROVISIONING":
            self._leave_provisioning(queued)
        else:
            if queued.ssh_ports:
                self.machines.destroy(queued)
                queued.ssh_ports = []
            if queued.state == "SUSPENDING":
                self._move(queued, "SUSPENDED")
            else:
                self.resources.remove(queued)

    def _leave_queue(self, queued: Queued) -> None:
        validity = queued.body.get("queueingPolicy", {}).get("validUntilDuration", "infs")
        cannot_wait = bool(queued.instance) and "queueingPolicy" not in queued.body
        if queued.is_plain_vm:
            self._move(queued, "PROVISIONING")
        elif self.now() - queued.created > float(validity.removesuffix("s")):
            self._fail(queued, 4, "The request was not fulfilled before its valid-until time.")
        elif self.faults.strikes("no-capacity", queued.zone) or (
            cannot_wait and self.faults.strikes("stockout", queued.zone)
        ):
            self._fail(
                queued, 8, f'There is no more capacity in the zone "{queued.zone}".', slowly=cannot_wait
            )
        elif not self.faults.strikes("stockout", queued.zone):
            self._move(queued, "PROVISIONING")

    def _leave_provisioning(self, queued: Queued) -> None:
        node = queued.spec["node"]
        is_public = node.get("networkConfig", {}).get("enableExternalIps")
        if not queued.is_plain_vm and self.faults.strikes("provisioning-fails", queued.zone):
            self._fail(queued, 13, "an internal error has occurred", slowly=True)
        elif is_public and self.faults.strikes("no-addresses", queued.zone):
            self._fail(queued, 8, "You have reached IN_USE_ADDRESSES limit.", slowly=True)
        elif queued.is_plain_vm or not self.faults.strikes("slow-provisioning", queued.zone):
            queued.granted = self.now()
            queued.metadata = dict(node.get("metadata", {}))
            wants_os_login = queued.metadata.get("enable-oslogin", "").lower() == "true"
            queued.os_login = wants_os_login or self.faults.is_on("os-login")
            self.machines.boot(queued)
            self._move(queued, "ACTIVE")

    def _fail(self, queued: Queued, code: int, message: str, slowly: bool = False) -> None:
        """Fail the request. `slowly` goes through SUSPENDING, which looks like a preemption."""
        # The client library cannot parse a detail whose type it has not imported.
        detail = {"@type": "type.googleapis.com/google.cloud.tpu.internal.FailureDetail", "retryable": False}
        queued.error = {
            "code": code,
            "message": f"{message} [EID: 0x{secrets.token_hex(8)}]",
            "details": [detail],
        }
        if slowly:
            queued.initiator = "SERVICE"
        self._move(queued, "SUSPENDING" if slowly else "FAILED")

    def _move(self, queued: Queued, state: str) -> None:
        queued.state = state
        queued.since = self.now()
        if queued.instance and state in ("FAILED", "SUSPENDED"):
            self.resources.remove(queued)
            self.vanished.append(queued)


def posix_name(account: str) -> str:
    return re.sub(r"\W", "_", account)
