"""All checks of a recipe before anything is spent: the offline ones, the Hub's and the cloud's."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import ForeignAnswerError, Provider, Target
from tpuctl.deployment.core.context import Context
from tpuctl.engines.registry import engine_of
from tpuctl.errors import CredentialsError, TpuctlError
from tpuctl.plan import config_file, defaults, server_settings
from tpuctl.plan.look_up import look_up_models, review_folder
from tpuctl.plan.pins import Pins
from tpuctl.plan.plan import Plan
from tpuctl.plan.platform import Platform
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight import fit, flags, packing, project
from tpuctl.preflight.check import Check, Started
from tpuctl.preflight.fit import Fit, without_facts
from tpuctl.preflight.model_access import hub_endpoint
from tpuctl.preflight.prices import Prices
from tpuctl.recipe import accelerators, sharing
from tpuctl.recipe.accelerators import Accelerator
from tpuctl.recipe.install import Install
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.problems import Problem
from tpuctl.recipe.serve import Server
from tpuctl.recipe.tree import is_null
from tpuctl.state.record import Record

Pending = Callable[[], list[Check]]  # waits for checks that are under way


def settle_flags(
    recipe: Recipe, existing: Record | None, only: str | None = None
) -> tuple[Recipe, list[Check]]:
    """Return the recipe with its flags as its vLLM takes them, and the checks of those flags."""
    version = defaults.certain_version(recipe.install, Pins(existing.pins if existing else {}))
    reviews = [flags.review(s, version) if only in (None, s.served_name) else (s, []) for s in recipe.serve]
    settled = recipe.model_copy(update={"serve": [server for server, _ in reviews]})
    return settled, [check for _, checks in reviews for check in checks]


def flag_problems(typed: dict[str, Any], pins_of: Callable[[str], Pins]) -> list[Problem]:
    """Return the flags that fail, for the loader, which knows their lines. `typed` is not validated yet."""
    found: list[Problem] = []
    with contextlib.suppress(ValidationError, TypeError):
        install = Install() if is_null(typed.get("install")) else Install.model_validate(typed["install"])
        version = defaults.certain_version(install, pins_of(str(typed.get("name"))))
        for index, server in enumerate(typed.get("serve") or []):
            failed = [
                c for c in flags.review(Server.model_validate(server), version)[1] if c.status == "fail"
            ]
            found += [
                (("serve", index, "args"), f"{check.text} (--skip-checks overrides this)") for check in failed
            ]
    return found


def check_offline(recipe: Recipe) -> tuple[Recipe, list[Check]]:
    """Check a recipe with no network. One that does not fit its TPU only gets a warning here."""
    recipe, found = settle_flags(recipe, None)
    local = [server for server in recipe.serve if server.is_local]
    resolved = Resolved.of_recipe(recipe)
    sums = [check for server in local for check in review_folder(resolved, server, None)]
    sums += [*check_fit(resolved, Prices()), project.check_runtime(recipe.tpu)]
    doubts = [check for check in sums if check.status != "pass" and check.made]
    return recipe, found + [check.softened("`up` refuses it") for check in doubts]


def check_fit(resolved: Resolved, prices: Prices, only: str | None = None) -> list[Check]:
    """Check that the models fit the TPU, or `only` the one that joins others which are running."""
    tpu = resolved.recipe.tpu
    servers = resolved.recipe.serve
    if not (shape := accelerators.lookup(tpu.type)):
        unsized = [Check.not_made("fit", f"the fit: the memory of a {tpu.type} is not known.")]
        supported = [
            check for server in servers for check in server_settings.planned(resolved, server).checks
        ]
        return unsized + supported if servers else []
    price = prices.of_chip(tpu.type, tpu.zones[0], tpu.capacity[0]) if tpu.zones else None
    chip_hour = price.chip_hour if price else None
    found = [] if only else packing.check(servers, shape, chip_hour)
    for group in sharing.processes(servers):
        server = group[0]
        if only and only not in [member.served_name for member in group]:
            continue
        if not server.kind.is_vllm:
            found += engine_of(server).check_fit(
                [(member, resolved.facts_of(member)) for member in group], shape
            )
            continue
        checks = _check_vllm(resolved, server, replace(shape, share=server.chips), chip_hour)
        key = f"--set serve.{servers.index(server)}." if len(servers) > 1 and not only else "--set serve."
        found += [replace(c, hint=c.hint and c.hint.replace("--set serve.", key)) for c in checks]
    return found


def fewest_chips(recipe: Recipe, record: Record, platform: Platform) -> int:
    """Return the chips that the recipe's one model needs. If no count holds it, its check will say so."""
    server = recipe.serve[0]
    shape = accelerators.lookup(recipe.tpu.type)
    least = sharing.chips_for_its_flags(server, shape)
    if not (shape and server.kind.is_vllm):
        return least
    plan = Plan.of(recipe, recipe, record)
    resolved = Resolved(plan if platform.has_real_hosts else replace(plan, hub=hub_endpoint()))
    look_up_models(resolved)
    if not (facts := resolved.facts_of(server)):
        return least
    return fit.fewest_chips(facts, server.args, shape, recipe.env) or shape.chips


def _check_vllm(
    resolved: Resolved, server: Server, shape: Accelerator, chip_hour: float | None
) -> list[Check]:
    settings = server_settings.planned(resolved, server)
    stated = server.model_copy(update={"args": config_file.stated_args(server, resolved.recipe.install)})
    if not (facts := resolved.facts_of(server)):
        return [*without_facts(stated, shape), *settings.checks]
    args = {**stated.args, **settings.args}
    backend = server_settings.backend_of(resolved)
    sizes_the_disk = DIALECTS[resolved.recipe.tpu.api].sizes_the_boot_disk
    sums = Fit(
        stated,
        facts,
        shape,
        args,
        backend,
        resolved.recipe.env,
        sizes_the_disk,
        resolved.recipe.tpu.boot_disk,
    )
    return [*sums.checks(chip_hour), *settings.checks]


def check_way_in(recipe: Recipe) -> list[Check]:
    ssh = recipe.ssh
    found = []
    via = ssh.via or ("direct" if recipe.tpu.public_ip else "iap")
    program = "gcloud" if via == "iap" else None
    if isinstance(via, dict) and "jump" in via:
        program = "ssh"
    if program and not shutil.which(program):
        message = f"This ssh.via needs {program}, which is not on your PATH."
        found.append(Check("ssh", "fail", message, "Install it, or choose another way."))
    if ssh.key_file:
        from tpuctl.ssh.keys import public_half

        public_half(Path(ssh.key_file))
    return found


def check_own_certificate(recipe: Recipe) -> list[Check]:
    """Check the files of `service.expose`, which are otherwise first read when the TPUs already bill."""
    from tpuctl.deployment.serving import certificates

    wanted = recipe.service and recipe.service.expose
    if not (wanted and wanted.cert and wanted.key):
        return []
    try:
        certificates.read_own(wanted.cert, wanted.key)
    except TpuctlError as error:
        return [Check("certificate", "fail", error.message, "Check `cert` and `key` under service.expose.")]
    return [Check("certificate", "pass", f"{wanted.cert} and its key can be served.")]


def ask_google(context: Context, target: Target, work: Callable[[Provider], list[Check]]) -> Pending:
    """Start the checks beside the caller's own work, and return the function that waits for them."""
    try:
        provider = context.cloud(target)
    except CredentialsError as error:
        failed = [Check.failed("credentials", error)]
        return lambda: failed

    def check() -> list[Check]:
        try:
            found = work(provider)
        except LookupError:
            if doubt := _doubt_about_the_answers(provider, target):
                return doubt
            raise
        has_failed = any(one.status == "fail" for one in found)
        return (has_failed and _doubt_about_the_answers(provider, target)) or found

    started = Started(check, project.SECONDS)
    unanswered = Check.not_made("api", f"project {target.project}: Google did not answer in time.")
    return lambda: started.result() or [unanswered]


def _doubt_about_the_answers(provider: Provider, target: Target) -> list[Check]:
    """Return a warning if it is not Google that answers, since a proxy's `{}` looks like a lack."""
    with contextlib.suppress(TpuctlError):
        try:
            provider.require_google()
        except ForeignAnswerError as error:
            return [Check.not_made("api", f"project {target.project}: {error.message}")]
    return []
