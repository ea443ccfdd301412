"""Whether the project can have this TPU: the login, the API, the zones, quota and buckets."""

import functools
import json
import math
import re
from collections.abc import Callable

from tpuctl.cloud.dialects import DIALECTS
from tpuctl.cloud.provider import ApiDisabledError, Provider, Survey, ZoneBarredError
from tpuctl.errors import CredentialsError, QuotaError, TpuctlError
from tpuctl.preflight import network, self_delete, service_roles
from tpuctl.preflight.check import Check, Started
from tpuctl.recipe import accelerators
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.service import Service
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
    work: dict[str, Callable[[], Check]] = {
        "zone": functools.partial(_zones, survey, tpu),
        "quota": functools.partial(_quota, survey, tpu, recipe.service),
        **({} if tpu.public_ip else {"nat": functools.partial(network.check_nat, survey, tpu)}),
        **{f"data-disk {disk.name}": functools.partial(_disk, survey, disk, tpu) for disk in tpu.disks},
        **{f"bucket {name}": functools.partial(_bucket, survey, name, tpu.zones) for name in buckets},
    }
    if tpu.api == "tpu" and not tpu.public_ip:
        work["subnet"] = functools.partial(network.check_private_access, survey, tpu)
    if self_delete.is_needed(recipe):
        work[f"{self_delete.NAME} permission"] = functools.partial(
            self_delete.check_for_recipe, survey, recipe
        )
    if recipe.service:
        work["api of the controller"] = lambda: check_login(
            provider, str(tpu.project), tpu.zones[0], "compute"
        )[0][-1]
        work["roles that you have"] = functools.partial(service_roles.check_user, survey)
        work["roles of the controller"] = functools.partial(service_roles.check_controller, survey, recipe)
    if tpu.existing:
        del work["zone"], work["quota"]
    started = {
        what: Started(functools.partial(_or_warning, what, one), SECONDS / 2) for what, one in work.items()
    }
    found += [*_capacity_doubts(tpu), *network.subnet_doubts(tpu)]
    late = {what: _unchecked(what, "Google did not answer in time.") for what in started}
    late[f"{self_delete.NAME} permission"] = self_delete.unanswered(recipe)
    return found + [one.result() or late[what] for what, one in started.items()]


def check_login(provider: Provider, project: str, zone: str, api: str) -> tuple[list[Check], Survey | None]:
    """Check the credentials and that the API is on, with one call. Return a survey too, if both pass."""
    account = provider.account()
    survey = provider.survey(api)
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
    """Check that the VM's image suits the TPU. Google accepts any, and JAX fails on a wrong one later."""
    shape = accelerators.lookup(tpu.type)
    runtime = tpu.runtime_version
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
    mismatch = f"Runtime {runtime} is for another generation"
    if shape.generation == "v6e":  # the one mismatch that is known to fail
        return Check("runtime", "fail", f"{mismatch}: JAX finds no v6e on it.", hint)
    return Check("runtime", "warning", f"{mismatch}, so JAX may find no TPU.", hint)


def _or_warning(what: str, check: Callable[[], Check]) -> Check:
    try:
        return check()
    except TpuctlError as error:
        return _unchecked(what, error.message, error.hint)


def _unchecked(what: str, why: str, hint: str | None = None) -> Check:
    return Check.not_made(what.split()[0], f"the {what}. {why}", hint)


def _offers(survey: Survey, zones: list[str]) -> dict[str, frozenset[str] | None]:
    """Return the types that each zone offers, or None for a zone that could not be read."""

    def types_in(zone: str) -> frozenset[str] | None:
        try:
            return survey.types_in(zone)
        except TpuctlError as error:
            return frozenset() if isinstance(error, ZoneBarredError) else None

    started = {zone: Started(functools.partial(types_in, zone), SECONDS / 4) for zone in zones}
    return {zone: answer.result() for zone, answer in started.items()}


def _zones(survey: Survey, tpu: Tpu) -> Check:
    offers = _offers(survey, tpu.zones)
    lacking = [zone for zone, types in offers.items() if types is not None and tpu.type not in types]
    if not lacking:
        if unread := [zone for zone, types in offers.items() if types is None]:
            return _unchecked("zone", f"Google did not say what {', '.join(unread)} offers.")
        return Check("zone", "pass", f"{tpu.type} is offered in {', '.join(tpu.zones)}.")
    shape = accelerators.lookup(tpu.type)
    offers |= _offers(survey, [zone for zone in (shape.family.zones if shape else ()) if zone not in offers])
    elsewhere = [zone for zone, types in offers.items() if types is None or tpu.type in types]
    if tpu.capacity == ["flex-start"]:
        elsewhere = [zone for zone in elsewhere if zone in accelerators.zones_for(tpu.type, "flex-start")]
    sure = lacking == tpu.zones and any(offers.values())  # lists that are all empty prove nothing
    return Check(
        "zone",
        "fail" if sure else "warning",
        f"{tpu.type} is not offered to this project in {', '.join(lacking)}.",
        f"Try --zone with one of: {', '.join(elsewhere)}." if elsewhere else "Check tpu.type and tpu.zones.",
    )


def _capacity_doubts(tpu: Tpu) -> list[Check]:
    """Return warnings about kinds of capacity that Google may not give here. No call tells that."""
    found = []
    if gated := [capacity for capacity in tpu.capacity if accelerators.needs_allowlist(tpu.type, capacity)]:
        message = f"Google grants {' and '.join(gated)} TPU7x only to projects on its allowlist."
        found.append(Check("capacity", "warning", message, "If yours is not, ask your account team first."))
    listed = accelerators.zones_for(tpu.type, "flex-start")
    unlisted = [zone for zone in tpu.zones if zone not in listed]
    if "flex-start" in tpu.capacity and unlisted and accelerators.lookup(tpu.type):
        message = f"Google does not list flex-start for {tpu.type} in {', '.join(unlisted)}."
        hint = f"It is offered in {', '.join(listed)}." if listed else "Choose another tpu.capacity."
        found.append(Check("capacity", "warning", message, hint))
    return found


def _quota(survey: Survey, tpu: Tpu, service: Service | None = None) -> Check:
    """Check the quota's limit, not what is left of it. A refused create tells that, at no cost."""
    if tpu.capacity == ["reserved"]:
        return Check("quota", "pass", "A reservation brings its own quota.")
    needed = int(tpu.type.partition("-")[2])
    limits = {
        f"{capacity} in {zone}": pools
        for capacity in tpu.capacity
        if capacity != "reserved"
        for zone, pools in survey.quota(tpu.type, capacity, tpu.zones).items()
    }
    short = {
        where: pools
        for where, pools in limits.items()
        if any(limit is None or 0 <= limit < needed for limit in pools)
    }
    tpus = service.replicas.max + service.surge if service else 1
    room = sum(
        min(math.inf if limit == -1 else (limit or 0) // needed for limit in pools)
        for pools in limits.values()
        if pools
    )
    if not short and room < tpus and "reserved" not in tpu.capacity:
        message = f"The service may need {tpus} of {tpu.type} (max and surge), and the quota allows {room:g}."
        return Check(
            "quota", "warning", message, "An update needs room for one more. Add zones, or ask for more."
        )
    if not short:
        return Check("quota", "pass", f"The project's limit allows {tpu.type}: {', '.join(limits)}.")
    listed = ", ".join(f"{_in_words(pools)} for {where}" for where, pools in short.items())
    every = [limit for pools in limits.values() for limit in pools]
    sure = "reserved" not in tpu.capacity and all(
        limit is not None and 0 <= limit < needed for limit in every
    )
    return Check(
        "quota",
        "fail" if sure else "warning",
        f"{tpu.type} needs a quota of {needed}, and the project has {listed}.",
        f"Try another zone or capacity, or ask at https://console.cloud.google.com/iam-admin/quotas?project={tpu.project}",
        QuotaError,
    )


def _in_words(pools: list[int | None]) -> str:
    """Return a zone's limit, or both where a v5e may draw on the serving or the training quota."""
    words = [{None: "none stated", -1: "no limit"}.get(limit, str(limit)) for limit in pools]
    return words[0] if len(words) == 1 else f"{words[0]} to serve and {words[1]} to train"


def _disk(survey: Survey, disk: Disk, tpu: Tpu) -> Check:
    zone = tpu.zones[0]
    if not (found := survey.disk(zone, disk.name)):
        hint = "Set tpu.zone to the disk's own, which `gcloud compute disks list` shows."
        return Check("data-disk", "fail", f"There is no disk called {disk.name} in {zone}.", hint)
    if found.kind.startswith("pd-") and accelerators.takes_only_hyperdisk(tpu.type):
        message = f"The disk {disk.name} is a {found.kind}, and a {tpu.type} takes no Persistent Disk."
        return Check("data-disk", "fail", message, "Copy it to a hyperdisk-balanced or hyperdisk-ml disk.")
    if found.users and disk.mode == "read-write":
        message = f"The disk {disk.name} is attached to {found.users[0]}, and only one VM can write to it."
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
