"""Gathering what a plan needs from outside: secrets, the digests of uploads, and the Hub's word."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tpuctl.agent import file_tree
from tpuctl.errors import RecipeError
from tpuctl.plan import secret_values
from tpuctl.plan.look_up import OpenBuckets, look_up_models
from tpuctl.plan.plan import HF_TOKEN, Plan
from tpuctl.plan.resolved import Resolved, model_pin
from tpuctl.preflight.check import Check
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Record


def gather(
    draft: Plan,
    read_secret: secret_values.ReadSecret,
    *,
    has_tpu: bool = False,
    vm_has_what_was_sent: bool = False,
    with_files: bool = True,
    buckets: OpenBuckets | None = None,
) -> tuple[Plan, list[Check]]:
    """Return the complete plan, and the checks of access to its models."""
    recipe = draft.effective
    before = draft.before
    on_the_vm = before.effective.secret_names if before and vm_has_what_was_sent else []
    resolved = Resolved(replace(draft, secret_values=secret_values.read(recipe, read_secret, on_the_vm)))
    access = look_up_models(resolved, has_tpu, buckets)
    if before and (not with_files or (has_tpu and _vms_files_stay(recipe, before, vm_has_what_was_sent))):
        digests = before.upload_digests
    else:
        digests = [_digest(Path(upload.source)) for upload in recipe.install.files]
    _require_secrets(resolved.plan, on_the_vm)
    return replace(_with_token(resolved), upload_digests=digests), access


def _with_token(resolved: Resolved) -> Plan:
    """Return the plan with its secrets' names, and with HF_TOKEN if it is listed or may be needed."""
    recipe = resolved.recipe
    # None where the Hub could not be asked: the VM may need the token then.
    pins = {
        server.model: resolved.pins.get(*model_pin(server))
        for server in recipe.models_and_adapters
        if server.from_hub
    }
    needs = {model: (pin or {}).get("needs_token") for model, pin in pins.items()}
    names = [name for name in recipe.secret_names if name != HF_TOKEN]
    values = dict(resolved.plan.secret_values)
    if HF_TOKEN in recipe.secret_names or any(needed is not False for needed in needs.values()):
        names.append(HF_TOKEN)
        if token := resolved.plan.token:
            values[HF_TOKEN] = token
    needs_token = [model for model, needed in needs.items() if needed]
    return replace(resolved.freeze(), secret_names=names, secret_values=values, needs_token=needs_token)


def _require_secrets(plan: Plan, on_the_vm: list[str]) -> None:
    at_hand = [HF_TOKEN, *plan.secret_values, *on_the_vm]
    missing = [secret.source for secret in plan.effective.secrets if secret.name not in at_hand]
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


def _vms_files_stay(recipe: Recipe, before: Record, is_from_record: bool) -> bool:
    """Whether the VM keeps files that another machine sent, in place of this one's older or missing ones."""
    if not (before.has_recipe and before.effective.install.files == recipe.install.files):
        return False
    lacks_some = not all(Path(upload.source).exists() for upload in recipe.install.files)
    return (before.uploaded_elsewhere and is_from_record) or (before.attached and lacks_some)


def _digest(source: Path) -> str:
    digest = hashlib.sha256()
    try:
        for path in files_in(source):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(os.fsencode(f"{path.relative_to(source)} {path.stat().st_mode:o} {content}\n"))
    except OSError as error:
        raise RecipeError(
            f"install.files: cannot read {error.filename}: {error.strerror}.",
            "A relative path starts at the recipe's folder.",
        ) from None
    return digest.hexdigest()


def files_in(source: Path) -> Iterator[Path]:
    """Yield the files that an upload sends, and what cannot be read, so that opening it says why."""
    for path, kind in file_tree.walk(source):
        if kind in ("file", "dangling", "unreadable") or (kind == "special" and path == source):
            yield path
