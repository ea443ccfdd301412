"""What `down` must do for a service beside deleting its controller: the loop, the replicas and the rest."""

import contextlib

from tpuctl.cloud.provider import Listing
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.deployment.serving import address, firewall
from tpuctl.deployment.tpu import discovery, successors
from tpuctl.errors import CloudUnavailableError, TpuctlError
from tpuctl.state import transitions

_SSH_SECONDS = 10
_STOP_SECONDS = 30


def stop_loop(deployment: Deployment) -> None:
    """End the loop, and record its requests so that they go with the controller.

    If it does not answer, it ends with its VM, and the replicas are deleted after that.
    """
    record = deployment.record
    if not (
        record.service and record.service.may_have_replicas and record.hosts and record.hosts[0].host_key
    ):
        return
    if record.attempt(record.hosts[0].resource_id).delete_sent:
        return
    with (
        deployment.step("stop", "Stop the loop") as line,
        contextlib.closing(Vm(deployment, 0, timeout=_SSH_SECONDS)) as vm,
    ):
        line.outcome = "it does not answer, so it ends with its VM"
        with contextlib.suppress(TpuctlError):
            attempts = Controller(deployment, vm).stop(_STOP_SECONDS)
            line.outcome = "it buys nothing more"
            deployment.apply(transitions.add_replicas, attempts or [])


def find_replicas(deployment: Deployment) -> Listing | None:
    """Record the replicas that Google lists. None if another machine's controller has them now."""
    record = deployment.record
    assert record.service
    if not record.service.may_have_replicas:
        return Listing([], [])
    listing = deployment.provider.list_all()
    if any(controller.is_alive for controller in successors.in_listing(record, listing)):
        deployment.apply(transitions.leave_service_parts)
        return None
    replicas = [one for one in listing.resources if labels.is_replica_of(one, record.id)]
    deployment.apply(transitions.add_replicas, discovery.as_attempts(replicas))
    return listing


def remove_the_rest(deployment: Deployment, listing: Listing) -> None:
    """Once the controller and the listed replicas are gone, release the address and the replicas' rule."""
    record = deployment.record
    if record.attached or not record.has_recipe:
        address.look_for(deployment)
        firewall.look_for_unrecorded(deployment)
    address.release(deployment)
    firewall.remove_for_replicas(deployment)
    assert record.service
    if unread := listing.unread_of(record.service.places):
        firewall.remove(deployment)
        raise CloudUnavailableError(f"Could not look for replicas in {', '.join(unread)}.")
    deployment.apply(transitions.set_may_have_replicas, False)
