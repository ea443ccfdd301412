"""The gateway on the VM: its routes, and its side for other machines."""

from collections.abc import Collection, Sequence
from pathlib import Path

from tpuctl.agent.messages import ExposureChange, GatewayReply, Route
from tpuctl.agent.protocol import Json
from tpuctl.deployment.core import labels
from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts.vm import Vm
from tpuctl.deployment.serving import certificates, firewall
from tpuctl.engines.registry import engine_of
from tpuctl.errors import TpuctlError, UsageError
from tpuctl.preflight.memory import context_length
from tpuctl.recipe.serve import Server
from tpuctl.state import transitions
from tpuctl.state.files import write_atomically
from tpuctl.state.record import Exposure, Record

_CLOSED_SECONDS = 15


def route(
    deployment: Deployment,
    head: Vm,
    servers: Sequence[Server],
    keep: bool = True,
    change: ExposureChange | None = None,
    closed: Collection[str] = (),
) -> GatewayReply:
    """Lead the endpoint to these servers, through a gateway if they need one.

    `keep`: a gateway stays even if it is not needed.
    `closed`: these served names take no new requests, for a little while from now.
    """
    models: dict[str, Route] = {
        name: {
            "of": server.served_name,
            "port": server.port,
            "health": server.health or "/health",
            "may_be_busy": bool(engine_of(server).health_patience),
            "routes": list(engine_of(server).routes),
            "card": _card(deployment.record, server),
        }
        for server in servers
        for name in (server.served_name, *server.adapter_names)
    }
    for model in models.values():
        if model["of"] in closed:
            model["closed_for"] = _CLOSED_SECONDS
    change = change or {}
    reply = head.agent.gateway({"models": models, "keep": keep, **change})
    if reply["port"] != deployment.record.gateway_port:
        deployment.apply(transitions.set_gateway_port, reply["port"])
    return reply


def converge(deployment: Deployment, head: Vm, servers: Sequence[Server], keep: bool) -> None:
    """Route to these servers. A TPU that replaces another is exposed as that one was."""
    is_new = not read_exposure(deployment, head)
    exposure = deployment.record.exposure
    host = deployment.record.hosts[0]
    moved = exposure and (exposure.address, exposure.bind) != (host.address, host.internal_address)
    if not (exposure and (is_new or moved)):
        route(deployment, head, servers, keep)
        return
    try:
        if is_new and not firewall.is_for(deployment, exposure.key_hashes):
            raise UsageError("Another machine has changed its key, or closed it.")
        exposure, tls = with_certificate(deployment, exposure)
    except TpuctlError as error:
        again = f"tpuctl expose <id> --allow {','.join(exposure.allow)}"
        deployment.context.warn(f"It is not exposed. {error.message} To expose it with a new key: {again}")
        set_exposure(deployment, head, servers, None)
        return
    set_exposure(deployment, head, servers, exposure, tls)
    trust = f" Clients must trust {certificate_file(deployment)} anew." if exposure.certificate else ""
    deployment.context.warn(
        f"It is now exposed at {public_url(deployment.record)}, with the same key.{trust}"
    )


def read_exposure(deployment: Deployment, head: Vm) -> bool:
    """Record the VM's exposure, which another machine may have changed. False if it never had one."""
    if known := head.agent.exposure():
        note_exposure(deployment, Exposure.model_validate(known["exposure"]) if known["exposure"] else None)
    return bool(known)


def with_certificate(deployment: Deployment, exposure: Exposure) -> tuple[Exposure, str]:
    """Return the exposure for this VM's address, and its certificate and key as one text.

    A generated key is kept on the VM alone.
    """
    host = deployment.record.hosts[0]
    certificate = None
    bind = host.internal_address or host.address  # a public address is translated to it
    if exposure.own_files:
        tls = certificates.read_own(*exposure.own_files)
    else:
        name = labels.network_tag(deployment.record)
        now = deployment.clock.now()
        certificate, key = certificates.generate(name, [host.address, bind], now)
        tls = certificate + key
    return exposure.model_copy(
        update={"certificate": certificate, "address": host.address, "bind": bind}
    ), tls


def set_exposure(
    deployment: Deployment,
    head: Vm,
    servers: Sequence[Server],
    exposure: Exposure | None,
    tls: str | None = None,
) -> None:
    stated = exposure.model_dump(mode="json") if exposure else None
    route(deployment, head, servers, change={"exposure": stated, "tls": tls})
    note_exposure(deployment, exposure)


def public_url(record: Record) -> str | None:
    exposure = record.exposure if record.hosts else None
    return f"https://{exposure.address}:{exposure.port}/v1" if exposure and exposure.allow else None


def certificate_file(deployment: Deployment) -> Path:
    return deployment.folder / "certificate.pem"


def note_exposure(deployment: Deployment, exposure: Exposure | None) -> None:
    if exposure and exposure.certificate:
        write_atomically(certificate_file(deployment), exposure.certificate.encode())
    if exposure != deployment.record.exposure:
        deployment.apply(transitions.set_exposure, exposure)


def _card(record: Record, server: Server) -> Json:
    chosen = record.pins.get(f"args:{server.served_name}")
    context = context_length({**(chosen.value if chosen else {}), **server.args})
    return {"max_model_len": context} if context else {}
