"""A service's reserved address. It is the controller's own, made permanent, so it never comes before a VM."""

import functools
from datetime import datetime

from tpuctl.cloud.hints import permission_in
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.serving import recorded
from tpuctl.errors import TpuctlError
from tpuctl.recipe.accelerators import region_of
from tpuctl.state import transitions
from tpuctl.state.record import AddressRecord


def reserve(deployment: Deployment) -> None:
    record = deployment.record
    assert record.service and record.current
    controller = record.current.ref
    before = record.service.address
    addresses = deployment.provider.addresses()
    name = labels.network_tag(record)
    region = region_of(controller.zone)
    value = record.hosts[0].address

    def note(unanswered_since: datetime | None) -> None:
        held = AddressRecord(region=region, name=name, value=value, unanswered_since=unanswered_since)
        deployment.apply(transitions.set_address, held)

    with deployment.step("address", "Address") as line:
        line.outcome = f"{value} is reserved"
        line.changed = not addresses.get(region, name)
        if not line.changed:
            note(None)
            return
        try:
            recorded.create(
                deployment,
                functools.partial(addresses.reserve, controller, name, labels.labels_for(record)),
                functools.partial(addresses.get, region, name),
                note,
                functools.partial(deployment.apply, transitions.set_address, before),
            )
        except TpuctlError as error:
            if (permission_in(error.message) or "").startswith("compute.addresses."):
                error.hint = f"It needs roles/compute.publicIpAdmin in project {record.project}."
            raise


def look_for(deployment: Deployment) -> None:
    """Record the address as Google has it now: another machine may have made it, or a limit released it."""
    record = deployment.record
    assert record.service
    listed = deployment.provider.addresses().list_all()
    if found := next((one for one in listed if one.labels.get(labels.SERVICE) == record.id), None):
        held = AddressRecord(region=found.region, name=found.name, value=found.value)
        deployment.apply(transitions.set_address, held)
    elif (known := record.service.address) and not (
        known.unanswered_since or deployment.provider.addresses().get(known.region, known.name)
    ):
        deployment.apply(transitions.set_address, None)


def release(deployment: Deployment) -> None:
    if not (address := deployment.record.service and deployment.record.service.address):
        return
    addresses = deployment.provider.addresses()
    with deployment.step("address", "Address") as line:
        recorded.remove(
            deployment,
            line,
            address.value,
            functools.partial(addresses.get, address.region, address.name),
            functools.partial(addresses.delete, address.region, address.name),
            address.unanswered_since,
        )
        deployment.apply(transitions.set_address, None)
