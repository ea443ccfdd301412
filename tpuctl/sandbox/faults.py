"""Ways in which the sandbox's cloud can be told to misbehave."""

from dataclasses import dataclass

FAULTS = {
    "stockout": "requests wait in the queue for good, and instances that cannot wait stop and fail",
    "no-capacity": "requests are admitted, then fail for lack of capacity",
    "quota": "creates are refused for quota",
    "create-error": "the create's operation fails for lack of capacity",
    "provisioning-fails": "requests go from PROVISIONING through SUSPENDING to FAILED, with code 13",
    "no-addresses": "provisioning fails in the same way, for the region's quota of public addresses",
    "slow-provisioning": "requests stay in PROVISIONING, where they cannot be deleted",
    "rate-limit": "calls are answered with 429",
    "server-error": "calls are answered with 503",
    "lost-reply": "creates and deletes take effect, but their replies are lost",
    "expired-token": "calls are answered with 401",
    "api-disabled": "the TPU API is off in the project",
    "compute-disabled": "the Compute Engine API is off in the project",
    "firewall-forbidden": "calls about firewall rules are answered with 403",
    "address-forbidden": "addresses may not be reserved",
    "forbidden": "calls are answered with 403",
    "vm-forbidden": "the VM's service account may not delete its TPU",
    "unreachable": "the zone is missing from listings",
    "new-organisation": "the default service account has no roles, until it is granted one",
    "os-login": "a policy enforces OS Login",
    "older-project": "a policy requires OS Login, but the project is older and does not use it",
    "no-private-access": "subnets are reported to lack Private Google Access",
    "no-public-ip": "a policy forbids public addresses",
    "no-nat": "the network is reported to have no Cloud NAT",
    "no-project-access": "the project's metadata and policies may not be read",
    "no-guest-attributes": "host keys are not published",
}


EVENTS = {
    "preempt": "Google takes the TPU back",
    "reboot": "the VM restarts",
    "lose-host": "the processes of a slice's last host end, or those of a service's controller",
    "freeze": "the VM hangs, and its connections stay open",
    "drop-ssh": "the VM's SSH connections are cut",
}


@dataclass
class Fault:
    name: str
    zone: str | None = None
    count: int | None = None  # how many more times it strikes; None is until it is cleared


class Faults:
    def __init__(self) -> None:
        self.active: list[Fault] = []

    def is_on(self, name: str) -> bool:
        return any(fault.name == name for fault in self.active)

    def strikes(self, name: str, zone: str) -> bool:
        """Whether the fault applies to this call. That uses up one of its `count`."""
        for fault in self.active:
            if fault.name == name and fault.zone in (None, zone):
                if fault.count is not None:
                    fault.count -= 1
                    if fault.count <= 0:
                        self.active.remove(fault)
                return True
        return False
