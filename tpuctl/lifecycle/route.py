"""The way to a host's SSH port, and what to check when it is closed."""

import re
import shlex

from tpuctl.errors import UsageError
from tpuctl.lifecycle.deployment import Deployment
from tpuctl.recipe.ssh import JUMP_HOST, Via
from tpuctl.ssh.connection import Address
from tpuctl.state.record import HostRecord, Record

_IAP_RANGE = "35.235.240.0/20"


def address_of(deployment: Deployment, host: HostRecord, user: str) -> Address:
    record, via = deployment.record, _via(deployment.record, host)
    if via == "direct":
        if not host.is_public:
            raise UsageError(
                f"The VM of {record.name} has no public address.",
                "Set ssh.via to iap, internal or a jump host.",
            )
        return Address(host.address, host.port, user, deployment.key_file)
    inside, proxy = host.internal_address or host.address, []
    if via == "iap":
        proxy = deployment.provider.iap_command(record.attempt(host.resource_id).ref, host.worker, host.port)
    elif isinstance(via, dict) and (jump := JUMP_HOST.fullmatch(via.get("jump", ""))):
        port = ["-p", jump[2]] if jump[2] else []
        proxy = ["ssh", "-oBatchMode=yes", *port, "-W", f"{inside}:{host.port}", jump[1]]
    elif isinstance(via, dict):
        tokens = {"h": shlex.quote(inside), "p": str(host.port), "r": shlex.quote(user), "%": "%"}
        proxy = ["sh", "-c", re.sub("%([hpr%])", lambda match: tokens[match[1]], via["command"])]
    return Address(inside, host.port, user, deployment.key_file, proxy)


def hint(record: Record, host: HostRecord) -> str:
    via, network = _via(record, host), record.effective["tpu"].get("network", "default")
    source = _IAP_RANGE if via == "iap" else "YOUR_ADDRESS/32" if via == "direct" else "SOURCE_RANGE"
    owner = re.search(r"projects/([^/]+)", network)
    rule = (
        f"If port {host.port} is closed: gcloud compute firewall-rules create allow-ssh-to-tpus "
        f"--project {owner[1] if owner else record.project} --network {network.rpartition('/')[2]} "
        f"--allow tcp:{host.port} --source-ranges {source}"
    )
    if via == "iap":
        return f"IAP needs roles/iap.tunnelResourceAccessor, and gcloud with its alpha component.\n{rule}"
    if via == "direct":
        return f"{rule}\nWhere this machine may not use SSH to the internet, set ssh.via: iap."
    if via == "internal":
        return f"`ssh.via: internal` works from inside the VPC, or through a VPN.\n{rule}"
    return f"The jump host or command of ssh.via must work without asking for anything.\n{rule}"


def _via(record: Record, host: HostRecord) -> Via:
    via: Via = record.effective["ssh"].get("via") or ("direct" if host.is_public else "iap")
    return "internal" if via == "iap" and record.sandbox else via
