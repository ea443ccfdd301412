"""Whether the user and the controller's account may do what a service needs. It only ever warns."""

from tpuctl.cloud.hints import grant_command
from tpuctl.cloud.provider import Grant, Survey
from tpuctl.errors import TpuctlError
from tpuctl.preflight import permissions
from tpuctl.preflight.check import Check
from tpuctl.recipe.models import Recipe

_SECRETS = "roles/secretmanager.secretAccessor"
_USERS_ROLES = (
    "roles/compute.instanceAdmin.v1",
    "roles/compute.publicIpAdmin",
    "roles/compute.securityAdmin",
    "roles/iam.serviceAccountUser",
)


def check_user(survey: Survey) -> Check:
    features = [feature for feature in permissions.FEATURES if feature.role in _USERS_ROLES]
    granted = survey.granted([name for feature in features for name in feature.permissions])
    if missing := [feature.role for feature in features if not granted.issuperset(feature.permissions)]:
        return Check(
            "roles",
            "warning",
            f"To make a service's controller, address and rules, you lack some of {', '.join(missing)}.",
            "A grant on a single resource, or in the host project of a Shared VPC, would not show here.",
        )
    return Check("roles", "pass", "You may make the controller, its address and the firewall rules.")


def check_controller(survey: Survey, recipe: Recipe) -> Check:
    account = recipe.controller_account or survey.default_account()
    grants = [grant for grant in survey.grants_to(account) if not grant.is_conditional]
    needed = _needs(recipe, survey.enforces("compute.requireOsLogin"))
    missing = [
        role
        for role, permission in needed.items()
        if not any(_gives(survey, one, role, permission) for one in grants)
    ]
    if not missing and (elsewhere := _needs_elsewhere(recipe)):
        return Check.not_made(
            "roles", f"that the controller's account {account} has {' and '.join(elsewhere)}."
        )
    if not missing:
        return Check("roles", "pass", f"The controller's account {account} may look after the replicas.")
    commands = [grant_command(str(recipe.tpu.project), f"serviceAccount:{account}", role) for role in missing]
    return Check(
        "roles",
        "warning",
        f"The controller's account {account} lacks {', '.join(missing)} on the project. "
        "A role from a folder or a group, or on one account or secret, would not show here.",
        "\n".join(["To grant them:", *commands]),
    )


def _needs(recipe: Recipe, has_os_login: bool) -> dict[str, str]:
    """Return the controller's roles, each with a permission that shows a custom role to stand for it."""
    needed = {
        "roles/compute.instanceAdmin.v1": "compute.instances.delete",  # also to end itself
        "roles/iam.serviceAccountUser": "iam.serviceAccounts.actAs",
    }
    if recipe.tpu.api == "tpu":
        needed["roles/tpu.admin"] = "tpu.nodes.create"
    if recipe.limits.lifetime or recipe.limits.budget:
        needed["roles/compute.publicIpAdmin"] = "compute.addresses.delete"
    if any(secret.version_in("") for secret in recipe.secrets):
        needed[_SECRETS] = "secretmanager.versions.access"
    if has_os_login:
        needed["roles/compute.osAdminLogin"] = "compute.instances.osAdminLogin"
    return needed


def _needs_elsewhere(recipe: Recipe) -> list[str]:
    """Return the controller's roles in other projects, whose policies are not read."""
    tpu = recipe.tpu
    usual = (f"projects/{tpu.project}/", "projects/ubuntu-os-")
    used = {
        "roles/compute.networkUser on the shared subnet": tpu.network,
        "roles/compute.imageUser in the image's project": tpu.runtime_version,
    }
    return [
        role
        for role, name in used.items()
        if name and "projects/" in name and not any(one in name for one in usual)
    ]


def _gives(survey: Survey, grant: Grant, role: str, permission: str) -> bool:
    wider = ["roles/owner", "roles/secretmanager.admin" if role == _SECRETS else "roles/editor"]
    if role.startswith("roles/compute."):
        wider.append("roles/compute.admin")
    if grant.role.startswith("roles/"):
        return grant.role in (role, *wider)
    try:
        return permission in survey.permissions_of(grant.role)
    except TpuctlError:
        return False
