"""Whether the project can have this TPU: the login, the API, the zones, quota and buckets."""

import functools
import json
import re
from collections.abc import Callable

from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import ApiDisabledError, Provider, Survey, ZoneBarredError
from tpuctl.errors import CredentialsError, QuotaError, TpuctlError
from tpuctl.preflight.check import Check, Started
from tpuctl.recipe import accelerators
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.tpu import Disk, Tpu

SECONDS = 12
_BUCKET = re.compile(r"gs://([a-z0-9][\w.-]{1,220}[a-z0-9])")
_MOST_BUCKETS = 8


def check_project(provider: Provider, recipe: Recipe) -> list[Check]:
    tpu = recipe.tpu
    found, survey = check_login(provider, str(tpu.project), tpu.zones[0], tpu.api)
    if not survey:
        return found
    buckets = list(dict.fromkeys(_BUCKET.findall(json.dumps(recipe.to_json()))))[:_MOST_BUCKETS]
    work = {
        "zone": functools.partial(_zones, survey, tpu),
        "quota": functools.partial(_quota, survey, tpu),
        **({} if tpu.public_ip else {"nat": functools.partial(_nat, survey, tpu)}),
        **{
            f"data-disk {disk.name}": functools.partial(_disk, survey, disk, tpu.zones[0])
            for disk in tpu.disks
        },
        **{f"bucket {name}": functools.partial(_bucket, survey, name, tpu.zones) for name in buckets},
    }
    if tpu.existing:
        del work["zone"], work["quota"]
    started = {
        what: Started(functools.partial(_or_warning, what, one), SECONDS / 2) for what, one in work.items()
    }
    return found + [
        one.result() or _unchecked(what, "Google did not answer in time.") for what, one in started.items()
    ]


def check_login(provider: Provider, project: str, zone: str, api: str) -> tuple[list[Check], Survey | None]:
    """One call shows both that the credentials are good and that the API is on."""
    account, survey = provider.account(), provider.survey(api)
    login = Check("credentials", "pass", f"Signed in as {account}.")
    try:
        survey.types_in(zone)
    except ZoneBarredError:
        pass
    except CredentialsError as error:
        return [Check.failed("credentials", error)], None
    except ApiDisabledError as error:
        return [login, Check.failed("api", error)], None
    except TpuctlError as error:
        return [Check.not_made("api", f"project {project}, as {account}. {error.message}", error.hint)], None
    return [login, Check("api", "pass", f"The {DIALECTS[api].title} is on in project {project}.")], survey


def check_runtime(tpu: Tpu) -> Check:
    """Google accepts a runtime of another generation, and JAX fails on it later."""
    shape, runtime = accelerators.lookup(tpu.type), tpu.runtime_version
    if tpu.existing:
        return Check("runtime", "pass", f"That of {tpu.existing}, as it is.")
    if not shape:
        return Check.not_made("runtime", f"{runtime} for a generation that tpuctl does not know.")
    right = accelerators.runtime_of(shape, tpu.api)
    if runtime in (None, right):
        return Check("runtime", "pass", f"{right} is the runtime for {tpu.type}.")
    hint = f"Remove tpu.runtime_version, and tpuctl uses {right}."
    if (tpu.api == "compute") != ("/" in str(runtime)):
        return Check(
            "runtime", "fail", f"{runtime} is not how the {DIALECTS[tpu.api].title} names an image.", hint
        )
    if runtime not in {family.runtime for family in accelerators.FAMILIES.values()}:
        return Check.not_made("runtime", f"that runtime {runtime} suits {tpu.type}.", hint)
    if shape.generation == "v6e":  # the one mismatch that is known to fail
        return Check(
            "runtime", "fail", f"Runtime {runtime} is for another generation: JAX finds no v6e on it.", hint
        )
    return Check(
        "runtime", "warning", f"Runtime {runtime} is for another generation, so JAX may find no TPU.", hint
    )


def _or_warning(what: str, check: Callable[[], Check]) -> Check:
    try:
        return check()
    except TpuctlError as error:
        return _unchecked(what, error.message, error.hint)


def _unchecked(what: str, why: str, hint: str | None = None) -> Check:
    return Check.not_made(what.split()[0], f"the {what}. {why}", hint)


def _offers(survey: Survey, zones: list[str]) -> dict[str, frozenset[str] | None]:
    """The types in each zone, or None where that could not be read."""

    def types_in(zone: str) -> frozenset[str] | None:
        try:
            return survey.types_in(zone)
        except TpuctlError as error:
            return frozenset() if isinstance(error, ZoneBarredError) else None

    started = {zone: Started(functools.partial(types_in, zone), SECONDS / 4) for zone in zones}
    return {zone: answer.result() for zone, answer in started.items()}


def _zones(survey: Survey, tpu: Tpu) -> Check:
    offers = _offers(survey, tpu.zones)
    if not (
        lacking := [zone for zone, types in offers.items() if types is not None and tpu.type not in types]
    ):
        if unread := [zone for zone, types in offers.items() if types is None]:
            return _unchecked("zone", f"Google did not say what {', '.join(unread)} offers.")
        return Check("zone", "pass", f"{tpu.type} is offered in {', '.join(tpu.zones)}.")
    shape = accelerators.lookup(tpu.type)
    offers |= _offers(survey, [zone for zone in (shape.family.zones if shape else ()) if zone not in offers])
    elsewhere = [zone for zone, types in offers.items() if types is None or tpu.type in types]
    sure = lacking == tpu.zones and any(offers.values())  # lists that are all empty prove nothing
    return Check(
        "zone",
        "fail" if sure else "warning",
        f"{tpu.type} is not offered to this project in {', '.join(lacking)}.",
        f"Try --zone with one of: {', '.join(elsewhere)}." if elsewhere else "Check tpu.type and tpu.zones.",
    )


def _quota(survey: Survey, tpu: Tpu) -> Check:
    """The limit, not what is left of it: Google's refusal of a create says that, at no cost."""
    if tpu.capacity == ["reserved"]:
        return Check("quota", "pass", "A reservation brings its own quota.")
    needed = int(tpu.type.partition("-")[2])
    limits = {
        f"{capacity} in {zone}": limit
        for capacity in tpu.capacity
        if capacity != "reserved"
        for zone, limit in survey.quota(tpu.type, capacity, tpu.zones).items()
    }
    short = {where: limit for where, limit in limits.items() if limit is None or 0 <= limit < needed}
    if not short:
        return Check("quota", "pass", f"The project's limit allows {tpu.type}: {', '.join(limits)}.")
    listed = ", ".join(
        f"{'none stated' if limit is None else limit} for {where}" for where, limit in short.items()
    )
    sure = short == limits and None not in short.values() and "reserved" not in tpu.capacity
    return Check(
        "quota",
        "fail" if sure else "warning",
        f"{tpu.type} needs a quota of {needed}, and the project has {listed}.",
        f"Try another zone or capacity, or ask at https://console.cloud.google.com/iam-admin/quotas?project={tpu.project}",
        QuotaError,
    )


def nat_hint(network: str, region: str) -> str:
    return (
        f"Add Cloud NAT: gcloud compute routers create nat --network {network.rpartition('/')[2]} --region "
        f"{region} && "
        f"gcloud compute routers nats create nat --router nat --region {region} "
        "--auto-allocate-nat-external-ips "
        "--nat-all-subnet-ip-ranges\nOr give the VM a proxy in env.HTTPS_PROXY. Docker's engine and the "
        "watchdog do not use it, so choose install.method: pip, and turn on Private Google Access."
    )


def _nat(survey: Survey, tpu: Tpu) -> Check:
    """Only a warning: a proxy, a mirror or a route to another network would do as well."""
    regions = list(dict.fromkeys(map(accelerators.region_of, tpu.zones)))
    if lacking := [region for region in regions if not survey.has_nat(tpu.network, region)]:
        message = (
            f"The network has no Cloud NAT in {lacking[0]}, "
            "so a VM with no public address can download nothing."
        )
        return Check("nat", "warning", message, nat_hint(tpu.network, lacking[0]))
    return Check("nat", "pass", f"The network has Cloud NAT in {', '.join(regions)}.")


def _disk(survey: Survey, disk: Disk, zone: str) -> Check:
    if (users := survey.disk_users(zone, disk.name)) is None:
        hint = "Set tpu.zone to the disk's own, which `gcloud compute disks list` shows."
        return Check("data-disk", "fail", f"There is no disk called {disk.name} in {zone}.", hint)
    if users and disk.mode == "read-write":
        message = f"The disk {disk.name} is attached to {users[0]}, and only one VM can write to it."
        return Check("data-disk", "warning", message, "Detach it before the TPU is granted.")
    return Check("data-disk", "pass", f"The disk {disk.name} is in {zone}.")


def _bucket(survey: Survey, name: str, zones: list[str]) -> Check:
    regions = survey.bucket_regions(name)
    if not (far := [zone for zone in zones if accelerators.region_of(zone) not in regions]):
        return Check("bucket", "pass", f"gs://{name} is in the TPU's region.")
    return Check(
        "bucket",
        "warning",
        f"gs://{name} is in {' and '.join(regions)}, "
        f"so every byte that a TPU in {', '.join(far)} reads is billed as transfer.",
        f"Use a bucket in {accelerators.region_of(far[0])}.",
    )
