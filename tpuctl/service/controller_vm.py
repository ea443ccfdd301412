"""The VM that a service's controller runs on, as a recipe that `acquire` can request. Pure."""

from datetime import datetime

from tpuctl.deployment.tpu import limits
from tpuctl.errors import RecipeError
from tpuctl.recipe.accelerators import region_of
from tpuctl.recipe.diff import changes
from tpuctl.recipe.install import Install
from tpuctl.recipe.models import Recipe
from tpuctl.state.record import Record

IMAGE = "projects/debian-cloud/global/images/family/debian-12"
_FIXED_AT_CREATION = (
    "service.controller.machine",
    "service.controller.zone",
    "tpu.project",
    "tpu.network",
    "tpu.public_ip",
    "ssh.user",
    "ssh.key_file",
)


def recipe_for(record: Record, recipe: Recipe) -> Recipe:
    """Return a recipe whose "TPU" is the controller. It stays in the region of its address."""
    assert recipe.service and record.service
    wanted = recipe.service.controller
    zones = [wanted.zone] if wanted.zone else recipe.tpu.zones
    if address := record.service.address:
        earlier = [attempt.zone for attempt in reversed(record.resources)]
        in_its_region = [zone for zone in (*zones, *earlier) if region_of(zone) == address.region]
        zones = list(dict.fromkeys(in_its_region))
    vm = {
        "type": wanted.machine,
        "api": "compute",
        "zones": zones,
        "capacity": ["on-demand"],
        "reservation": None,
        "reservation_mode": None,
        "runtime_version": IMAGE,
        "service_account": recipe.controller_account,
        "disks": [],
    }
    return recipe.model_copy(
        update={"tpu": recipe.tpu.model_copy(update=vm), "install": Install(method="none"), "serve": []}
    )


def require_it_can_change(record: Record, recipe: Recipe, now: datetime) -> None:
    """Raise if the recipe changes what Google fixed when it made the controller, or would end it at once."""
    changed = changes(record.effective_json, recipe.to_json())
    if differences := [change for change in changed if change.key.startswith(_FIXED_AT_CREATION)]:
        listed = "".join(f"\n  {change}" for change in differences)
        raise RecipeError(
            f"{record.name} already has a controller, and these cannot change on one that exists:{listed}",
            f"Nothing was changed. Use another --name, or `tpuctl down {record.id} --force` first.",
        )
    account = record.effective.controller_account
    if account != recipe.controller_account and (account or not _names_the_default(recipe)):
        raise RecipeError(
            f"The controller runs as {account or 'the default account'}, and that cannot change.",
            "Nothing was changed. To give only the replicas another account, name the controller's "
            "in service.controller.service_account.",
        )
    limits.require_reachable_deadline(record, recipe, now)


def _names_the_default(recipe: Recipe) -> bool:
    return str(recipe.controller_account).endswith("-compute@developer.gserviceaccount.com")
