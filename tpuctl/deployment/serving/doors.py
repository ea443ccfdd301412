"""What other machines reach: the gateway on a TPU, or HAProxy on a service's controller."""

from tpuctl import advice
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.deployment.serving import gateway
from tpuctl.errors import UsageError
from tpuctl.recipe.loader import reload
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Exposure


class GatewayDoor:
    title = "Gateway"
    keeps_keys_when_closed = False

    def __init__(self, deployment: Deployment, head: Vm) -> None:
        self._deployment = deployment
        self._head = head

    def read(self) -> Exposure | None:
        """Record and return the exposure that is in force, which another machine may have changed."""
        record = self._deployment.record
        if not (record.servers and record.ready_at):
            raise UsageError(f"{record.name} serves no model.", advice.SEE_PROGRESS)
        self._deployment.require_tpu()
        gateway.read_exposure(self._deployment, self._head)
        return self._deployment.record.exposure

    def apply(self, exposure: Exposure | None, tls: str | None = None) -> None:
        deployment = self._deployment
        gateway.set_exposure(deployment, self._head, self._servers(), exposure, tls)
        ours = deployment.record.applied()
        self._head.agent.remember(
            {key: ours[key] for key in ("exposure", "rule", "gateway_port")}, merge=True
        )

    def requests(self) -> dict[str, int] | None:
        """Return each key's count of requests, by its name. None if nothing counts or limits them."""
        counts = gateway.route(self._deployment, self._head, self._servers()).get("requests")
        exposure = self._deployment.record.exposure
        if counts is None or not exposure:
            return None
        return {key.name: counts.get(key.hash, 0) for key in exposure.all_keys}

    def _servers(self) -> list[Server]:
        # By the VM's recipe, since another machine may have loaded a model.
        on_the_vm = self._head.agent.applied() or self._deployment.record.applied()
        return reload(on_the_vm["effective"]).serve


class ControllerDoor(GatewayDoor):
    title = "HAProxy"
    keeps_keys_when_closed = True

    def read(self) -> Exposure | None:
        self._deployment.require_tpu()
        exposure = self._controller.require_report().exposure
        gateway.note_exposure(self._deployment, exposure)
        return exposure

    def apply(self, exposure: Exposure | None, tls: str | None = None) -> None:
        self._controller.expose(exposure, tls, before=self._deployment.record.exposure)
        gateway.note_exposure(self._deployment, exposure)

    def requests(self) -> dict[str, int] | None:
        return self._controller.require_report().key_requests

    @property
    def _controller(self) -> Controller:
        return Controller(self._deployment, self._head)


def door_of(deployment: Deployment, head: Vm) -> GatewayDoor:
    return (ControllerDoor if deployment.record.service else GatewayDoor)(deployment, head)
