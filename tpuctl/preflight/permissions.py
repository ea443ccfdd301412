"""The least IAM permissions of each feature. docs/permissions.md has the same table."""

from dataclasses import dataclass

from tpuctl.cloud.provider import Survey
from tpuctl.errors import TpuctlError
from tpuctl.preflight.check import Check


@dataclass(frozen=True)
class Feature:
    name: str
    role: str
    permissions: tuple[str, ...]


def _each(resource: str, verbs: str) -> tuple[str, ...]:
    return tuple(f"{resource}.{verb}" for verb in verbs.split())


FEATURES = (
    Feature(
        "the TPU API",
        "roles/tpu.admin",
        (*_each("tpu.nodes", "create get list update delete"), "tpu.operations.get"),
    ),
    Feature("using a service account", "roles/iam.serviceAccountUser", ("iam.serviceAccounts.actAs",)),
    Feature(
        "finding all leftovers",
        "roles/compute.viewer",
        ("compute.instances.list", "compute.firewalls.list", "compute.projects.get"),
    ),
    Feature(
        "the checks of disks and the network",
        "roles/compute.viewer",
        ("compute.disks.get", "compute.routers.list", "compute.subnetworks.get"),
    ),
    Feature(
        "`tpu.api: compute`",
        "roles/compute.instanceAdmin.v1",
        (
            *_each(
                "compute.instances",
                "create get delete setMetadata setLabels setTags setServiceAccount getGuestAttributes",
            ),
            *_each("compute.disks", "create use useReadOnly"),
            *_each("compute.subnetworks", "use useExternalIp"),
            *_each("compute.zoneOperations", "get list"),
        ),
    ),
    Feature("OS Login", "roles/compute.osAdminLogin", ("compute.instances.osAdminLogin",)),
    Feature("`ssh.via: iap`", "roles/iap.tunnelResourceAccessor", ("iap.tunnelInstances.accessViaIAP",)),
    Feature(
        "`expose`",
        "roles/compute.securityAdmin",
        (
            *_each("compute.firewalls", "create get update delete"),
            "compute.networks.updatePolicy",
            "compute.globalOperations.get",
        ),
    ),
    Feature(
        "a service's address",
        "roles/compute.publicIpAdmin",
        (*_each("compute.addresses", "create get list use delete"), "compute.regionOperations.get"),
    ),
    Feature("Secret Manager", "roles/secretmanager.secretAccessor", ("secretmanager.versions.access",)),
)


def check(survey: Survey) -> list[Check]:
    """Check the caller's permissions for each feature.

    It only warns: a feature may go unused, and a permission may be granted on one resource alone.
    """
    try:
        granted = survey.granted([name for feature in FEATURES for name in feature.permissions])
    except TpuctlError as error:
        return [Check.not_made("iam", f"your permissions. {error.message}", error.hint)]
    found = []
    for feature in FEATURES:
        if missing := [name for name in feature.permissions if name not in granted]:
            lacks = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if missing[3:] else "")
            message = f"For {feature.name}, you lack {lacks} on the project."
            found.append(Check("iam", "warning", message, f"{feature.role} would do."))
    usable = [feature.name for feature in FEATURES if granted.issuperset(feature.permissions)]
    return [Check("iam", "pass", f"Granted for {', '.join(usable)}."), *found] if usable else found
