"""Everything that is settled before a TPU is requested."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tpuctl.errors import ModelAccessError, RecipeError
from tpuctl.lifecycle.context import Context
from tpuctl.lifecycle.pins import Pins
from tpuctl.preflight.model_access import check_access, find_token, hub_endpoint
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Record

HF_TOKEN = "HF_TOKEN"


@dataclass
class Plan:
    requested: Recipe
    recipe: Recipe  # what runs
    pins: Pins
    hub: str
    secret_names: list[str] = field(default_factory=list)
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    upload_digests: list[str] = field(default_factory=list)
    needs_token: list[str] = field(default_factory=list)  # models

    @property
    def can_set_up_a_new_tpu(self) -> bool:
        optional = set() if self.needs_token else {HF_TOKEN}
        return set(self.secret_names) - optional <= set(self.secret_values)

    def require_token(self) -> None:
        """For a new TPU. One that is set up has the token already."""
        if self.needs_token and HF_TOKEN not in self.secret_values:
            raise ModelAccessError(
                f"{self.needs_token[0]} is gated or private, and there is no HF_TOKEN.",
                "Export HF_TOKEN, or run `hf auth login`.",
            )


def model_pin(server: Server) -> tuple[str, list[str | None]]:
    return f"model:{server.model}", [server.model, server.revision]


def make_plan(
    context: Context, requested: Recipe, recipe: Recipe, existing: Record | None, vm_has_secrets: bool = False
) -> Plan:
    hub = recipe.env.get("HF_ENDPOINT") or hub_endpoint()
    plan = Plan(requested, recipe, Pins(existing.pins if existing else {}), hub.rstrip("/"))
    plan.upload_digests = _upload_digests(recipe, existing)
    _read_secrets(plan, existing.effective["secrets"] if existing and vm_has_secrets else [])
    may_need_token = [_check_model(context, plan, server) for server in recipe.serve if server.from_hub]
    if any(may_need_token) or HF_TOKEN in recipe.secrets:
        plan.secret_names.append(HF_TOKEN)
        if token := find_token():
            plan.secret_values[HF_TOKEN] = token
    return plan


def _read_secrets(plan: Plan, on_the_vm: list[str]) -> None:
    plan.secret_names = [name for name in dict.fromkeys(plan.recipe.secrets) if name != HF_TOKEN]
    plan.secret_values = {name: os.environ[name] for name in plan.secret_names if os.environ.get(name)}
    missing = [name for name in plan.secret_names if name not in plan.secret_values and name not in on_the_vm]
    key = plan.secret_values.get("VLLM_API_KEY", "")
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise RecipeError(
            "VLLM_API_KEY holds a character that no HTTP header can.", "Look for a stray line end."
        )
    if missing:
        raise RecipeError(
            f"The recipe lists secrets that are not in your environment: {', '.join(missing)}.",
            f"Set each before running tpuctl: export {missing[0]}=...",
        )


def _check_model(context: Context, plan: Plan, server: Server) -> bool:
    """Whether the VM may need the token: also when the Hub could not be asked."""
    model = plan.pins.get(*model_pin(server))
    if model is None:
        access = check_access(server.model, server.revision, find_token(), plan.hub)
        if access.warning:
            context.warn(access.warning)
        if access.commit:
            model = plan.pins.keep(
                *model_pin(server), {"commit": access.commit, "needs_token": access.needs_token}
            )
    if model and model["needs_token"]:
        plan.needs_token.append(server.model)
    return not model or model["needs_token"] is not False


def _upload_digests(recipe: Recipe, existing: Record | None) -> list[str]:
    """An attached machine need not have the files that the VM has already."""
    sources = [Path(upload.source) for upload in recipe.install.files]
    unchanged = (
        existing
        and existing.effective.get("install", {}).get("files") == recipe.to_json()["install"]["files"]
    )
    if existing and existing.attached and unchanged and not all(source.exists() for source in sources):
        return existing.upload_digests
    return [_digest(source) for source in sources]


def _digest(source: Path) -> str:
    digest = hashlib.sha256()
    try:
        for path in _files_in(source):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(os.fsencode(f"{path.relative_to(source)} {path.stat().st_mode:o} {content}\n"))
    except OSError as error:
        raise RecipeError(
            f"install.files: cannot read {error.filename}: {error.strerror}.",
            "A relative path starts at the recipe's folder.",
        ) from None
    return digest.hexdigest()


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files_in(child)
    else:
        yield path
