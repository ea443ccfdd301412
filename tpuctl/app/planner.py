"""The one planner: from a loaded recipe to a frozen `Plan`, with all that can be checked beforehand."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from tpuctl.app import checks, uploading
from tpuctl.app.app import App
from tpuctl.cloud.provider import Provider, Target
from tpuctl.deployment.core.deployment import Deployment, ReadOnlyDeployment
from tpuctl.deployment.serving import applied
from tpuctl.deployment.tpu import borrowing
from tpuctl.errors import RecipeError, UsageError
from tpuctl.events import step
from tpuctl.plan import image_check, loaded_adapters, loaded_models, own_folders
from tpuctl.plan.gather import gather
from tpuctl.plan.image_check import no_checks
from tpuctl.plan.look_up import look_up_models
from tpuctl.plan.placement import no_project, place
from tpuctl.plan.plan import Plan
from tpuctl.plan.resolved import Resolved
from tpuctl.preflight import prices, project
from tpuctl.preflight.check import Check, refusal
from tpuctl.preflight.model_access import hub_endpoint
from tpuctl.preflight.model_traits import EMBED
from tpuctl.preflight.prices import Prices
from tpuctl.recipe.loader import Overrides, reload, warnings_for
from tpuctl.recipe.models import Recipe
from tpuctl.state import transitions
from tpuctl.state.record import Record


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What a recipe is planned for. The default is a new deployment."""

    existing: Record | None = None
    has_tpu: bool = False  # or a queued request for one
    skip_checks: bool = False
    run_setup: bool = False  # the sandbox runs the recipe's own commands
    has_project: bool = True
    is_from_record: bool = False  # the recipe is the deployment's own with changes, and not a file
    restarts: bool = False  # every server
    wants_other_tpus: bool = False  # of a service, whose replicas can change their type and place
    keeps_folders: bool = False  # local folders stay as they were sent, whatever they hold now
    new_model: str | None = None  # the served name of a model that is loaded beside the others

    @classmethod
    def of_running(cls, record: Record, skip_checks: bool, new_model: str | None = None) -> "Situation":
        return cls(
            existing=record,
            has_tpu=True,
            skip_checks=skip_checks,
            run_setup=record.sandbox_runs_commands,
            is_from_record=True,
            restarts=not new_model,
            new_model=new_model,
        )

    @property
    def vm_has_what_was_sent(self) -> bool:
        """Whether the VM's own secrets and files will do, where this machine has none or older ones."""
        was_reached = bool(self.existing and any(host.host_key for host in self.existing.hosts))
        return self.is_from_record and self.has_tpu and (was_reached or self.restarts)


@dataclass(frozen=True)
class Checked:
    plan: Plan
    real: Plan  # the same, without the sandbox's swaps
    target: Target
    checks: list[Check]
    cost: dict[str, Any]


def plan(app: App, requested: Recipe, situation: Situation) -> Checked:
    """Plan and check a recipe. Warn of what is doubtful, and refuse what cannot work."""
    checked = plan_and_check(app, requested, situation)
    for check in checked.checks:
        if check.status == "warning":
            app.warn(check.text)
        elif check.name == "settings" and not (situation.new_model and len(requested.serve) == 1):
            app.say(check.text)
    if error := refusal(checked.checks):
        app.findings = {"checks": [check.to_json() for check in checked.checks]}
        raise error
    if not (app.platform.is_free or (situation.has_tpu and not requested.service) or requested.tpu.existing):
        app.say(prices.describe(checked.cost).message)
    return replace(checked, plan=uploading.with_folders(app, checked.plan, checked.target))


def plan_from_record(deployment: Deployment) -> Plan:
    """Return the plan that the record was last given, for a background process. It was checked then.

    The secrets come from this process's environment, which it has from the command that started it.
    """
    record = deployment.record
    # `up --detach` has recorded the new recipe already, so the one that still runs is read from the VM.
    on_the_vm = ReadOnlyDeployment(deployment)
    on_the_vm.apply(transitions.set_awaits_guardian, False)
    has_tpu = record.tpu_was_ready and not record.loss
    if has_tpu:
        applied.pull(on_the_vm)
    draft = replace(
        Plan.of(record.requested, record.effective, on_the_vm.record),
        earlier_pins=record.pins,
        ray_port=record.ray_port,
        checks_flags=record.checks_flags,
        run_setup=record.sandbox_runs_commands,
    )
    return gather(draft, deployment.provider.read_secret, has_tpu=has_tpu)[0]


def plan_and_check(app: App, requested: Recipe, situation: Situation) -> Checked:
    """Return the plan and its checks. A failed check is returned; a missing secret or upload raises."""
    existing = situation.existing
    _require_the_same_kind(requested, existing)
    if existing and existing.service and existing.has_recipe and requested.tpu != existing.requested.tpu:
        situation = replace(situation, wants_other_tpus=True)
    stated = [] if situation.is_from_record else requested.serve
    in_the_file = [name for server in stated for name in (server.served_name, *server.adapters)]
    requested, results = _complete(requested, situation)
    placed = place(requested, existing, app.platform)
    target = existing.target if existing else app.wiring.new_target(str(placed.tpu.project), app.sandbox)
    cloud = functools.partial(app.context.cloud, target)
    if placed.tpu.existing:
        requested, placed = _with_the_borrowed_tpu(cloud(), requested, placed)
    keeps_folders = bool(situation.new_model or situation.keeps_folders)
    of_this_command = functools.partial(replace, in_the_file=in_the_file, keeps_folders=keeps_folders)
    real = Resolved(of_this_command(Plan.of(requested, placed, existing)))
    if not app.platform.has_real_hosts:
        real, looked_up = _look_up_for_the_sandbox(real, situation)
        results += looked_up
    draft = of_this_command(_draft(app, requested, real, situation))
    price_list = Prices(app.context.prices_file)
    with step(app.emit, "checks", "Checks") as line:
        project_checks = _start_project_checks(app, target, placed, situation)
        gathered, access = gather(
            draft,
            lambda version: cloud().read_secret(version),
            has_tpu=situation.has_tpu,
            vm_has_what_was_sent=situation.vm_has_what_was_sent,
            with_files=not situation.new_model,
            buckets=(lambda: cloud().buckets()) if situation.has_project else None,
        )
        if app.platform.has_real_hosts:
            plan, real_plan, more = _check_on_google(gathered, access, price_list, situation)
        else:
            plan, real_plan, more = _check_in_sandbox(gathered, access, real, price_list, situation)
        results += [
            *more,
            *checks.check_own_certificate(placed),
            project.check_runtime(placed.tpu),
            *project_checks(),
        ]
        zones_checked = situation.has_tpu or any(c.name == "zone" and c.status != "warning" for c in results)
        results += [Check("recipe", "warning", text) for text in warnings_for(placed, zones_checked)]
        results = _soften_allowed_failures(results, requested, situation, own_folders.have_changed(real))
        results += prices.check_budget(placed, price_list)  # which nothing softens
        if not situation.has_project:
            results.append(Check.failed("project", no_project()))
        line.changed = not (existing and situation.has_tpu and existing.requested_json == requested.to_json())
        line.failed = any(check.status == "fail" for check in results)
        line.outcome = f"{sum(check.status == 'pass' for check in results)} of {len(results)} passed"
    return Checked(plan, real_plan, target, results, price_list.estimate(placed))


def find_existing(app: App, name: str) -> Deployment | None:
    """Return the deployment that a recipe of this name would change."""
    record = app.context.store.named(name)
    if not (record and record.intent == "up"):
        return None
    sandbox = app.sandbox
    deployment = app.work_on(record)
    if record.sandbox != sandbox:
        raise UsageError(
            f"{record.name} already exists, {'in the sandbox' if record.sandbox else 'on Google Cloud'}.",
            f"{'Add' if record.sandbox else 'Leave out'} --sandbox to work on it, or choose another --name.",
        )
    return deployment


def _require_the_same_kind(requested: Recipe, existing: Record | None) -> None:
    if existing and bool(existing.service) != bool(requested.service):
        kinds = (
            "a service, and this recipe has no `service`"
            if existing.service
            else "one TPU, and cannot become a service"
        )
        raise RecipeError(
            f"{existing.name} is {kinds}.",
            f"Nothing was changed. Use another --name, or `tpuctl down {existing.id} --force` first.",
        )


def _complete(requested: Recipe, situation: Situation) -> tuple[Recipe, list[Check]]:
    """Return the recipe with the models that were loaded since, and its flags as its vLLM takes them."""
    left_out: list[str] = []
    if situation.existing and not situation.is_from_record:
        requested, left_out = loaded_models.merge(requested, situation.existing)
        requested = loaded_adapters.merge(requested, situation.existing)
    why = "stays unloaded: a loaded model has its chips."
    unloaded = [Check("models", "warning", f"{name} {why}") for name in left_out]
    requested, reviewed = checks.settle_flags(requested, situation.existing, situation.new_model)
    return requested, [*unloaded, *reviewed]


def _with_the_borrowed_tpu(cloud: Provider, requested: Recipe, recipe: Recipe) -> tuple[Recipe, Recipe]:
    """Return both recipes with the type, and the placed one with the zone, that `tpu.existing` has."""
    placed = recipe.to_json()
    placed["tpu"] |= borrowing.locate(cloud, recipe)
    recipe = reload(placed, Overrides())
    tpu = requested.tpu.model_copy(update={"type": recipe.tpu.type})
    return requested.model_copy(update={"tpu": tpu}), recipe


def _draft(app: App, requested: Recipe, real: Resolved, situation: Situation) -> Plan:
    platform = app.platform
    embedders = [one.served_name for one in real.recipe.serve if real.task_of(one) == EMBED]
    effective, notice = platform.adapt(real.recipe, situation.existing, situation.run_setup, embedders)
    if notice and not situation.is_from_record:
        app.say(notice)
    return replace(
        Plan.of(requested, effective, situation.existing),
        ray_port=platform.ray_port(situation.existing),
        starts_anew=not situation.has_tpu or situation.restarts or bool(requested.service),
        checks_flags=platform.has_real_hosts and not (situation.skip_checks or situation.new_model),
        run_setup=situation.run_setup,
    )


def _start_project_checks(app: App, target: Target, recipe: Recipe, situation: Situation) -> checks.Pending:
    if (
        (situation.has_tpu and not situation.wants_other_tpus)
        or situation.skip_checks
        or not situation.has_project
    ):
        return no_checks
    return checks.ask_google(app.context, target, functools.partial(project.check_project, recipe=recipe))


def _check_on_google(
    plan: Plan, access: list[Check], price_list: Prices, situation: Situation
) -> tuple[Plan, Plan, list[Check]]:
    """Check the models, the way in and the image. Return the plan to run, the real plan and the checks."""
    resolved = Resolved(plan)
    image_checks = no_checks if situation.skip_checks else image_check.start(resolved, situation.has_tpu)
    results = [*access, *checks.check_way_in(plan.effective)]
    results += [*checks.check_fit(resolved, price_list, situation.new_model), *image_checks()]
    return resolved.freeze(), resolved.freeze(), results


def _look_up_for_the_sandbox(real: Resolved, situation: Situation) -> tuple[Resolved, list[Check]]:
    """Look up the recipe's own models, for which the sandbox then chooses stand-ins."""
    if not situation.run_setup:  # only then does the sandbox obey env.HF_ENDPOINT
        real = Resolved(replace(real.plan, hub=hub_endpoint()))
    found = look_up_models(real, situation.has_tpu)
    return real, [
        one.softened("the sandbox does not need it") if one.name == "access" else one for one in found
    ]


def _check_in_sandbox(
    plan: Plan, access: list[Check], real: Resolved, price_list: Prices, situation: Situation
) -> tuple[Plan, Plan, list[Check]]:
    """Like `_check_on_google`. It checks the recipe's own models, so that a rehearsal refuses the same."""
    results = [check for check in access if check.status != "pass"]
    plan = replace(plan, pins={**real.pins.used, **plan.pins}, facts={**real.facts, **plan.facts})
    results += checks.check_fit(real, price_list, situation.new_model)
    return plan, real.freeze(), results


def _soften_allowed_failures(
    results: list[Check], requested: Recipe, situation: Situation, has_new_files: bool
) -> list[Check]:
    """Turn failures into warnings under --skip-checks, or if this TPU has the same `serve` and `install`."""
    before = situation.existing.requested_json if situation.existing and situation.has_tpu else {}
    if situation.skip_checks:
        return [check.softened("--skip-checks") for check in results]
    is_the_same = all(before.get(part) == requested.to_json()[part] for part in ("serve", "install"))
    # The same path may hold other files now.
    if is_the_same and not (situation.wants_other_tpus or has_new_files):
        return [check.softened("it was accepted for this TPU before") for check in results]
    return results
