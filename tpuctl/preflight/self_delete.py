"""Whether the VM's service account may delete its TPU, as far as the project shows before there is a VM.

A role can come from a folder or a group, which the project's policy does not show. So this never refuses.
"""

import contextlib

from tpuctl.cloud.dialects import DIALECTS, Dialect
from tpuctl.cloud.hints import grant_command
from tpuctl.cloud.provider import Grant, Survey
from tpuctl.errors import TpuctlError
from tpuctl.preflight.check import Check
from tpuctl.recipe.models import Recipe

NAME = "self-delete"
_NO_AUTOMATIC_ROLES = "iam.automaticIamGrantsForDefaultServiceAccounts"


def is_needed(recipe: Recipe) -> bool:
    """Whether the recipe has a limit that only the VM can enforce."""
    by_google = all(capacity in DIALECTS[recipe.tpu.api].shortest_runs for capacity in recipe.tpu.capacity)
    return bool(
        recipe.service
        or recipe.limits.idle
        or recipe.limits.budget
        or (recipe.limits.lifetime and not by_google)
    )


def check_for_recipe(survey: Survey, recipe: Recipe) -> Check:
    return _check(survey, str(recipe.tpu.project), recipe.tpu.api, recipe.tpu.service_account, _stake(recipe))


def unanswered(recipe: Recipe) -> Check:
    """Return the warning for a check that Google left unanswered, which still says how to grant the role."""
    hint = _hint(str(recipe.tpu.project), recipe.tpu.api, recipe.tpu.service_account, _stake(recipe))
    return Check.not_made(NAME, "that the VM may delete its own TPU. Google did not answer in time.", hint)


def _stake(recipe: Recipe) -> str:
    if recipe.limits.enforce == "strict":
        return "Without it, `up` fails once the TPU is granted. The grant can be made while `up` waits."
    return "Without it, the limits do not hold."


def _hint(project: str, api: str, account: str | None, stake: str) -> str:
    number = f"$(gcloud projects describe {project} --format 'value(projectNumber)')"
    member = f"serviceAccount:{account or f'{number}-compute@developer.gserviceaccount.com'}"
    return f"{stake}\nTo grant it: {grant_command(project, member, DIALECTS[api].delete_role)}"


def check_for_project(survey: Survey, project: str, api: str, account: str | None) -> Check:
    limits = "limits.idle" if api == "compute" else "limits.lifetime and limits.idle"
    return _check(survey, project, api, account, f"It is needed for {limits}.")


def _check(survey: Survey, project: str, api: str, account: str | None, stake: str) -> Check:
    dialect = DIALECTS[api]
    is_default = not account
    try:
        account = account or survey.default_account()
        grants = survey.grants_to(account)
    except TpuctlError as error:
        policy = _policy_note(survey) if is_default else ""
        what = f"that the VM may delete its own TPU. {error.message}{policy}"
        return Check.not_made(NAME, what, _hint(project, api, account, stake))
    if role := next((grant.role for grant in grants if _allows(survey, grant, dialect)), None):
        return Check(NAME, "pass", f"The VM may delete its own TPU: {account} has {role}.")
    held = ", ".join(grant.role + (" under a condition" if grant.is_conditional else "") for grant in grants)
    has = f"It has {held}, and none is known to give that" if grants else "It has no role on the project"
    return Check(
        NAME,
        "warning",
        f"To delete its own TPU, the VM's account {account} needs {dialect.delete_permission}. {has}. "
        "A role from a folder or a group would not show here.",
        _hint(project, api, account, stake),
    )


def _allows(survey: Survey, grant: Grant, dialect: Dialect) -> bool:
    if grant.is_conditional:
        return False
    if grant.role.startswith("roles/"):
        return grant.role in dialect.deleting_roles
    try:
        return dialect.delete_permission in survey.permissions_of(grant.role)
    except TpuctlError:
        return False


def _policy_note(survey: Survey) -> str:
    with contextlib.suppress(TpuctlError):
        if survey.enforces(_NO_AUTOMATIC_ROLES):
            return " Your organisation gives a new project's default account no roles."
    return ""
