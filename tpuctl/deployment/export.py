"""A locked recipe, which replays a deployment: its overrides and all that was resolved for it."""

import contextlib
import re
import threading
from pathlib import Path
from typing import Any

from tpuctl.deployment.core.deployment import Deployment
from tpuctl.deployment.hosts import logs
from tpuctl.deployment.serving.setup import FROZEN_FILE
from tpuctl.errors import TpuctlError
from tpuctl.plan import defaults, server_settings
from tpuctl.plan.resolved import Resolved
from tpuctl.recipe.loader import reload
from tpuctl.recipe.writer import as_yaml
from tpuctl.state import transitions
from tpuctl.version import __version__

LOCKED_FILE = "recipe.lock.yaml"
_SAVE_SECONDS = 5
_PIN = re.compile(r"([\w.-]+==[\w.!]+)(\+.*)?")  # torch 2.10.0 is the same release as 2.10.0+cpu


def locked_recipe(deployment: Deployment) -> dict[str, Any]:
    """Return the recipe in its normal form, with every resolved value written in."""
    record = deployment.record

    recipe = record.requested
    resolved = Resolved.of_record(record, recipe)
    locked = recipe.to_json()
    locked["tpu"] |= record.effective.tpu.model_dump(
        mode="json", include=set(deployment.platform.exported_fields)
    )
    locked["install"] |= _install(resolved, frozen_packages(deployment))
    for server, entry in zip(recipe.serve, locked["serve"], strict=True):
        fixed = resolved.at_its_commits(server)
        entry["revision"] = fixed.revision
        if fixed.adapters:
            entry["adapters"] = fixed.adapters
        entry["args"] = {**(server_settings.planned_sizes(resolved, server) or {}), **server.args}
    return locked


def as_text(deployment: Deployment) -> str:
    record = deployment.record
    head = [f"# Replays {record.name} ({record.id}), as tpuctl {__version__} resolved it."]
    if record.sandbox:
        head.append(
            "# It ran in the sandbox, which installs nothing, so no image or package could be locked."
        )
    return "\n".join([*head, as_yaml(reload(locked_recipe(deployment)))])


def frozen_packages(deployment: Deployment) -> list[str]:
    path = deployment.folder / FROZEN_FILE
    return path.read_text().splitlines() if path.exists() else []


def mark_and_save(
    deployments: list[Deployment], reason: str, seconds: float = _SAVE_SECONDS
) -> dict[str, Path]:
    """Mark each deployment for deletion, and then save the locked recipe and logs of those with a VM.

    Return the folders by id. No failure here stops a deletion.
    """
    saved: dict[str, Path] = {}

    def save(deployment: Deployment) -> None:
        with contextlib.suppress(TpuctlError, OSError, ValueError):
            text = as_text(deployment)
            folder = deployment.folder / logs.FOLDER
            folder.mkdir(exist_ok=True)
            (folder / LOCKED_FILE).write_text(text, encoding="utf-8")
            saved[deployment.record.id] = folder
        logs.save(deployment, seconds)

    reached = [
        d for d in deployments if d.record.intent == "up" and any(host.host_key for host in d.record.hosts)
    ]
    for deployment in deployments:
        with contextlib.suppress(TpuctlError):
            deployment.apply(transitions.begin_deletion, reason)  # first, in case this command is killed
    threads = [threading.Thread(target=save, args=(deployment,), daemon=True) for deployment in reached]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return saved


def _install(resolved: Resolved, frozen: list[str]) -> dict[str, Any]:
    install = resolved.recipe.install
    pins = resolved.pins
    found: dict[str, Any] = {}
    if install.method == "docker":
        image = defaults.image(install, pins)
        digest = (pins.get("image", image) or "").partition("@")[2]
        # The tag stays beside the digest, since it tells which flags the image has.
        found = {"version": None, "image": f"{image.partition('@')[0]}@{digest}" if digest else image}
    elif install.method == "pip":
        found = {"version": defaults.engine_version(resolved)}
    elif install.method == "source":
        sources = [source.model_dump() for source in install.sources]
        commits = pins.get("sources", sources) or [source["ref"] for source in sources]
        found = {
            "sources": [{**source, "ref": commit} for source, commit in zip(sources, commits, strict=True)]
        }
    if install.method in ("pip", "source"):
        found["python"] = defaults.python(install, pins)
    if exact := [match[1] for line in frozen if (match := _PIN.fullmatch(line))]:
        found["constraints"] = exact
    return found
