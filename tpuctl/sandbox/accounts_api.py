"""The routes of OS Login, Secret Manager and Resource Manager."""

import base64
import hashlib
import re

from tpuctl.sandbox.calls import Refusal
from tpuctl.sandbox.cloud import Cloud, Json, posix_name

_OS_LOGIN = re.compile(r"/v1/users/([^/:]+)(/loginProfile|:importSshPublicKey|/sshPublicKeys/\w+)")
_PROJECT = re.compile(r"/v1/projects/[^/]+:(getEffectiveOrgPolicy|testIamPermissions)")
_SECRET = re.compile(r"/v1/projects/[^/]+/secrets/([^/]+)/versions/[^/]+:access")


def handle(cloud: Cloud, method: str, path: str, body: Json) -> Json | None:
    """None for a path that is not theirs."""
    if match := _OS_LOGIN.fullmatch(path):
        reply = _os_login(cloud, method, match[1], match[2], body)
        cloud.advance()
        return reply
    if match := _SECRET.fullmatch(path):
        return {"payload": {"data": base64.b64encode(f"sandbox-value-of-{match[1]}".encode()).decode()}}
    if not (match := _PROJECT.fullmatch(path)):
        return None
    if match[1] == "testIamPermissions":
        denied = "compute.firewalls." if cloud.faults.is_on("firewall-forbidden") else " "
        return {"permissions": [name for name in body["permissions"] if not name.startswith(denied)]}
    if cloud.faults.is_on("no-project-access"):
        raise Refusal(403, "The caller does not have permission")
    return {"constraint": body["constraint"], "booleanPolicy": {"enforced": cloud.faults.is_on("os-login")}}


def _os_login(cloud: Cloud, method: str, account: str, route: str, body: Json) -> Json:
    keys, user = cloud.login_keys, f"users/{account}"
    if route.startswith("/sshPublicKeys/"):
        if user + route not in keys:
            raise Refusal(404, "Requested entity was not found.")
        if method == "DELETE":
            del keys[user + route]
            return {}
        keys[user + route] = {**keys[user + route], **body}
        return keys[user + route]
    if method == "POST":
        fingerprint = hashlib.sha256(body["key"].encode()).hexdigest()
        keys.setdefault(f"{user}/sshPublicKeys/{fingerprint}", {**body, "fingerprint": fingerprint})
    profile = {
        "name": account,
        "posixAccounts": [{"username": posix_name(account), "primary": True, "operatingSystemType": "LINUX"}],
        "sshPublicKeys": {
            held["fingerprint"]: held for name, held in keys.items() if name.startswith(f"{user}/")
        },
    }
    return {"loginProfile": profile} if method == "POST" else profile
