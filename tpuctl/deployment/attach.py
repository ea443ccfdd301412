"""Giving this machine full use of a deployment that another one made."""

import contextlib

from tpuctl.agent.limits import Settings, settings_in
from tpuctl.agent.protocol import Json
from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import Resource, ResourceState, Target
from tpuctl.deployment import replacement
from tpuctl.deployment.core.context import Context
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import login
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import BOOT_SECONDS, Hosts
from tpuctl.deployment.serving.setup import FROZEN_FILE
from tpuctl.deployment.tpu import discovery, limits, successors
from tpuctl.deployment.tpu.discovery import Found
from tpuctl.deployment.tpu.removal import Removal
from tpuctl.errors import AccessError, CloudError, TpuctlError, UsageError
from tpuctl.recipe.ssh import Ssh
from tpuctl.state import transitions
from tpuctl.state.files import write_atomically
from tpuctl.state.record import Record

_KEY_SECONDS = 60  # for the guest agent to install a new key


def attach(context: Context, target: Target, name: str, zone: str | None, ssh: Ssh) -> Deployment:
    """Record a deployment from its labels and its VM.

    `ssh` is this machine's way in and key: a proxy command is never taken from the VM.
    """
    return attach_to(context, _find(context, target, name, zone), ssh)


def attach_to(context: Context, found: Found, ssh: Ssh) -> Deployment:
    name = found.name
    resource = context.cloud(found.target).get(found.main.ref) if found.resources else None
    if not (resource and resource.state is ResourceState.ACTIVE and resource.node):
        raise CloudError(
            f"{name} has no VM to attach to: it is {found.main.detail if found.resources else found}."
        )
    settings = settings_in(resource.node.metadata)
    if not settings:
        raise CloudError(f"The metadata of {name} does not say how to log in to it.")
    deployment = _record(context, _new_record(context, found, settings, ssh))
    with deployment.exclusive():
        if ssh.via:
            deployment.apply(transitions.set_route, ssh.via)
        _follow(deployment, resource, settings)
        applied = _read_from_the_vm(deployment)
        if not applied:
            raise _nothing_applied(deployment, found)
        deployment.apply(transitions.fill_from_vm, applied, limits.expires_at(resource.node))
    return deployment


def _new_record(context: Context, found: Found, settings: Settings, ssh: Ssh) -> Record:
    record = found.as_record(context)
    way_in = {"port": settings["ssh_port"], **ssh.model_dump(mode="json", include={"via", "key_file"})}
    attached = {"attached": True, "state": "starting", "resources": []}
    user = {"ssh_user": settings["ssh_user"], "effective_json": {**record.effective_json, "ssh": way_in}}
    return record.model_copy(update={**attached, **user})


def follow_if_replaced(deployment: Deployment) -> bool:
    """Return whether the deployment has a TPU or a request, after following another machine's new one."""
    if replacement.has_tpu(deployment.context, deployment.record):
        return True
    with contextlib.suppress(AccessError, CloudError):  # it is asked again before any request
        follow_successor(deployment)
    return replacement.has_tpu(deployment.context, deployment.record)


def follow_successor(deployment: Deployment) -> Resource | None:
    """Return the TPU or request that another machine has given the deployment. One that runs becomes ours."""
    listed = successors.find(deployment)
    resource = listed and deployment.provider.get(listed.ref)
    node = resource.node if resource and resource.state is ResourceState.ACTIVE else None
    if resource and node and deployment.record.has_recipe and (settings := settings_in(node.metadata)):
        with deployment.exclusive():
            deployment.context.say(f"Following {resource.ref.id}, which another machine has requested.")
            _follow(deployment, resource, settings)
            limits.sync(deployment, resource.ref, node)
            with contextlib.suppress(TpuctlError), Hosts(deployment, _KEY_SECONDS) as hosts:
                hosts.head.connect()
    return resource


def _follow(deployment: Deployment, resource: Resource, settings: Settings) -> None:
    """Put this machine's key on the TPU, and make it the deployment's in place of any earlier one."""
    assert resource.node
    with deployment.step("key", "Key") as line:
        line.changed = login.public_key(deployment) not in resource.node.metadata.get("ssh-keys", "")
        if line.changed:
            login.add_to_metadata(deployment, resource.ref, resource.node.metadata)
    capacity = resource.capacity
    if capacity not in DIALECTS[resource.ref.api].shortest_runs:
        capacity = "flex-start"  # the only other kind that can have a run duration
    found = discovery.as_attempts([resource])[0]
    deployment.apply(
        transitions.follow_tpu, found, settings["run_duration"], capacity, deployment.clock.now()
    )
    deployment.require_wanted()
    deployment.apply(transitions.note_resource, resource)
    for earlier in deployment.record.withdrawn:
        with contextlib.suppress(TpuctlError):
            Removal(deployment, earlier.resource_id).advance()


def _read_from_the_vm(deployment: Deployment) -> Json | None:
    """Save the VM's list of packages, and return the part of the record that it keeps."""
    with deployment.step("ssh", "SSH") as line, Hosts(deployment, BOOT_SECONDS) as hosts:
        hosts.head.connect(line.progress)
        if deployment.record.service:
            report = Controller(deployment, hosts.head).report()
            return report.applied if report else None
        if frozen := hosts.head.agent.frozen():
            write_atomically(deployment.folder / FROZEN_FILE, frozen.encode())
        return hosts.head.agent.applied()


def _nothing_applied(deployment: Deployment, found: Found) -> TpuctlError:
    name = found.name
    by_os_login = deployment.record.logs_in_by == "os-login"
    if (
        by_os_login
        and not found.is_service
        and found.owner != discovery.caller(deployment.context, found.target)
    ):
        return UsageError(
            f"With OS Login each account has its own home folder, and {name} is in its owner's.",
            "Here only `ssh`, `extend` and `down` work. "
            f"`tpuctl down {found.id} --forget --force` drops the record.",
        )
    return CloudError(
        f"No recipe has been applied to {name} yet.", "Attach again once its `up` has got further."
    )


def _find(context: Context, target: Target, name: str, zone: str | None) -> Found:
    listing = context.cloud(target).list_all(zone)
    matches = [found for found in discovery.group(target, listing, None) if name in (found.name, found.id)]
    if not matches:
        unread = f" Could not read: {', '.join(listing.unreachable)}." if listing.unreachable else ""
        raise UsageError(
            f"Found no deployment called {name} in project {target.project}.{unread}",
            f"`tpuctl list --all-owners {target.flags}` shows what is there.",
        )
    return discovery.only_match(matches, name)


def _record(context: Context, fresh: Record) -> Deployment:
    known = context.store.named(fresh.id)
    if known and known.intent == "up":
        return Deployment(context, known)
    if (namesake := context.store.named(fresh.name)) and namesake.intent == "up":
        raise UsageError(
            f"This machine has another deployment called {fresh.name} ({namesake.id}).",
            f"`tpuctl down {namesake.id} --forget --force` drops that record and leaves its TPU.",
        )
    context.store.add(fresh)
    return Deployment(context, fresh)
