"""Serving other machines: the door first, and only then a hole in the firewall."""

import contextlib
import hashlib
import secrets
from dataclasses import dataclass

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.controller import Controller
from tpuctl.deployment.hosts.vm import Hosts
from tpuctl.deployment.serving import firewall, gateway
from tpuctl.deployment.serving.doors import door_of
from tpuctl.deployment.tpu.ownership import ownership_of
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.state import transitions
from tpuctl.state.record import DEFAULT_KEY, Exposure, NamedKey


@dataclass(frozen=True)
class Wanted:
    """The options of `expose`. What is left out stays as it is."""

    allow: list[str]
    port: int | None
    own_files: list[str]
    new_key: bool


def expose(deployment: Deployment, wanted: Wanted) -> str | None:
    """Open the deployment to other machines, and return the API key if it is new.

    After a failure the door is as it was.
    """
    with deployment.exclusive(), Hosts(deployment) as hosts:
        door = door_of(deployment, hosts.head)
        ownership_of(deployment).require_network_tag()
        held = door.read()
        before = held if held and held.allow else None
        if not (allow := wanted.allow or (before and before.allow)):
            raise UsageError(
                "Say who may reach it, with --allow.", "Example: tpuctl expose <id> --allow 203.0.113.0/24"
            )
        key = new_key() if wanted.new_key or not before else None
        port = wanted.port or (before.port if before else deployment.platform.public_port())
        exposure = held or Exposure(allow=allow, port=port, key_hashes=[])
        own_files = wanted.own_files or exposure.own_files
        exposure = exposure.model_copy(update={"allow": allow, "port": port, "own_files": own_files})
        tls = None
        if wanted.own_files or not before:
            exposure, tls = gateway.with_certificate(deployment, exposure)
        # What clients depend on changes last, so that no key is in force that was never shown.
        first = before.model_copy(update={"port": port}) if before else exposure
        last = exposure
        if key:
            last = exposure.with_keys([NamedKey(name=DEFAULT_KEY, hash=hashed(key)), *exposure.keys])
        try:
            with deployment.step("gateway", door.title) as line:
                door.apply(first, None if before else tls)
                line.outcome = f"TLS on port {port}"
            open_the_firewall(deployment, before, last)
            door.apply(last, tls)
        except BaseException:
            with contextlib.suppress(TpuctlError):
                door.apply(held)
            raise
        return key


def restore(deployment: Deployment, controller: Controller, known: Exposure) -> None:
    """Give a service's new controller the keys and the exposure that this machine knew of the last one."""
    if not (known.allow and firewall.is_for(deployment, known.key_hashes)):
        deployment.context.warn(
            "The new controller is not exposed, and has no keys: another machine may have changed them. "
            "If it was exposed, `tpuctl up <id>` on the machine that changed them last brings them back."
        )
        return
    exposure, tls = gateway.with_certificate(deployment, known)
    controller.expose(exposure, tls, before=None)
    gateway.note_exposure(deployment, exposure)
    if exposure.certificate:
        path = gateway.certificate_file(deployment)
        deployment.context.warn(f"The new controller has the same keys. Clients must trust {path} anew.")


def open_the_firewall(deployment: Deployment, before: Exposure | None, wanted: Exposure) -> None:
    try:
        firewall.open_to(deployment, wanted.allow, wanted.port, wanted.key_hashes)
    except TpuctlError as error:
        if not (before and (before.allow, before.port) == (wanted.allow, wanted.port)):
            raise
        # A leaked key must not outlive a missing permission.
        deployment.context.warn(
            f"The firewall rule could not be checked or told of a new key. {error.message} "
            "Run `tpuctl expose <id>` once it can: until then, "
            "a VM that replaces this one may get the old key or none."
        )


def stop(deployment: Deployment) -> bool:
    """Close the door and delete the rule, each whatever becomes of the other. False if it was closed."""
    with deployment.exclusive(), Hosts(deployment) as hosts:
        door = door_of(deployment, hosts.head)
        firewall.look_for_unrecorded(deployment)
        was_open = bool(gateway.public_url(deployment.record) or deployment.record.rule)
        deployment.apply(transitions.set_exposure, None)
        try:
            found = deployment.refresh()
            if found and found.node and not found.is_dead:
                held = door.read() if door.keeps_keys_when_closed else None
                door.apply(closed(deployment, held.keys) if held else None)
        finally:
            firewall.remove(deployment)
        return was_open


def closed(deployment: Deployment, keys: list[NamedKey]) -> Exposure:
    """Return the exposure of a service that has these keys, and lets nobody in."""
    return Exposure(allow=[], port=deployment.platform.public_port(), key_hashes=[]).with_keys(keys)


def new_key() -> str:
    return f"tpuctl-{secrets.token_urlsafe(32)}"


def hashed(key: str) -> str:
    """Return a key's hash. The key is 256 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(key.encode()).hexdigest()
