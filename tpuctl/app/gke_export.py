"""`export --format gke`: planning a recipe as `up` would, with no account, for the renderer."""

from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from tpuctl.app import checks
from tpuctl.engines.vllm import PINNED_VERSION
from tpuctl.gke import gaps, objects, text
from tpuctl.gke.nodes import nodes_for
from tpuctl.gke.pod import DRAIN_SECONDS, SHUTDOWN_FLAG
from tpuctl.gke.workload import RAY_TOKEN, Workload
from tpuctl.plan import defaults, host_plan, image_check, server_settings
from tpuctl.plan.look_up import look_up_models
from tpuctl.plan.resolved import Resolved, model_pin
from tpuctl.preflight import lora
from tpuctl.preflight.check import Check, refusal
from tpuctl.preflight.known_models import is_known_to_be_gated
from tpuctl.preflight.prices import Prices
from tpuctl.recipe.install import Install
from tpuctl.recipe.loader import warnings_for
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Record

_DRAINS_SINCE = Version("0.28.0")  # the oldest that is known to have the flag
_HF_TOKEN = "HF_TOKEN"


@dataclass(frozen=True)
class Exported:
    text: str
    objects: list[dict[str, Any]]
    warnings: list[str]


def export(recipe: Recipe, record: Record | None, image: str | None, skip_checks: bool) -> Exported:
    """Render a recipe. With `record`, it is that deployment's, whose model is not looked up again."""
    if error := refusal(gaps.errors(recipe, has_own_image=bool(image)), can_skip=False):
        raise error
    nodes = nodes_for(recipe.tpu.type)
    in_an_image, found = checks.settle_flags(_in_an_image(recipe, image), None)
    resolved = Resolved.of_recipe(in_an_image)
    image_checks = image_check.no_checks if skip_checks else image_check.start(resolved, has_tpu=False)
    found += _look_up_the_model(resolved, record)
    found += [*checks.check_fit(resolved, Prices()), *image_checks()]
    if skip_checks:
        found = [check.softened("--skip-checks") for check in found]
    if error := refusal(found):
        raise error
    server = in_an_image.serve[0]
    settings = server_settings.planned(resolved, server)
    facts = resolved.facts_of(server)
    version = defaults.certain_version(in_an_image.install, resolved.pins)
    can_drain = version and Version(version) >= _DRAINS_SINCE
    is_a_commit = len(server.revision or "") == 40
    workload = Workload(
        in_an_image,
        nodes,
        defaults.image(in_an_image.install, resolved.pins),
        args=settings.args
        | ({SHUTDOWN_FLAG: DRAIN_SECONDS} if can_drain and SHUTDOWN_FLAG not in server.args else {}),
        # Nothing guards a Service's routes.
        env={name: value for name, value in settings.env.items() if name != lora.RUNTIME_SWITCH},
        commit=resolved.commit_of(server) or (server.revision if is_a_commit else None),
        weights_format=host_plan.weights_format(resolved, server),
        weights_bytes=facts.download_bytes if facts and server.from_hub else 0,
        secrets=_secrets(resolved, record) | ({RAY_TOKEN: True} if nodes.hosts > 1 else {}),
    )
    warnings = gaps.warnings(recipe, workload, has_own_image=bool(image)) + warnings_for(recipe)
    if not facts:
        warnings.append(
            "The model's shape is unknown, so check tensor-parallel-size, max-model-len and the disk's size."
        )
    warnings += [
        check.text.replace(" The VM will try.", "")
        for check in found
        if check.status == "warning" and (check.made or check.name not in ("fit", "disk"))
    ]
    rendered = objects.objects(workload)
    return Exported(text.as_text(workload, rendered, warnings), rendered, warnings)


def _in_an_image(recipe: Recipe, image: str | None) -> Recipe:
    """Return the recipe with vLLM's image of the same version, or the user's, in place of its install."""
    install = recipe.install
    is_the_default = install.method == "pip" and install.version == PINNED_VERSION  # its image may be older
    kept = {"image": image or install.image, "version": None if image or is_the_default else install.version}
    mounts = [mount for mount in install.mounts if mount.startswith("gs://")]
    in_an_image = Install.model_validate(
        {"method": "docker", **kept, "shm_size": install.shm_size, "mounts": mounts}
    )
    return recipe.model_copy(update={"install": in_an_image})


def _look_up_the_model(resolved: Resolved, record: Record | None) -> list[Check]:
    server = resolved.recipe.serve[0]
    known = record and record.model_facts.get(f"{server.model}@{server.revision}")
    if known:
        resolved.facts[resolved.version_of(server)] = known
        return []
    # The token that matters is the cluster's.
    return [
        replace(check, status="warning")
        if is_known_to_be_gated(server.model) or "is gated" in check.message
        else check
        for check in look_up_models(resolved)
        if check.status != "pass"
    ]


def _secrets(resolved: Resolved, record: Record | None) -> dict[str, bool]:
    """Return each secret's name, and whether a pod must not start without it."""
    recipe = resolved.recipe
    server = recipe.serve[0]
    found = dict.fromkeys(recipe.secret_names, True)
    pinned = resolved.pins.get(*model_pin(server))
    if record and not pinned and record.requested.serve:
        pinned = Resolved.of_record(record, record.requested).pins.get(*model_pin(record.requested.serve[0]))
    needs_token = (pinned or {}).get("needs_token")
    if server.from_hub and needs_token is not False:
        found.setdefault(_HF_TOKEN, bool(needs_token) or is_known_to_be_gated(server.model))
    return found
