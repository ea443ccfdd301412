"""Looking at each model and adapter where it lies: its commit, its facts, and whether it can be served."""

import functools
from collections.abc import Callable

from tpuctl.agent.model_files import ADAPTER_CONFIG
from tpuctl.cloud.provider import Buckets
from tpuctl.errors import TpuctlError
from tpuctl.plan import host_plan, own_folders
from tpuctl.plan.resolved import Resolved, model_pin, rank_pin
from tpuctl.preflight import adapters, model_access, own_weights
from tpuctl.preflight.check import Check, Started
from tpuctl.preflight.model_access import hub_endpoint
from tpuctl.preflight.model_folder import BucketFolder, HubFolder, LocalFolder, ModelFolder, UnusableError
from tpuctl.recipe.serve import Server

OpenBuckets = Callable[[], Buckets]  # it is called only for a gs:// folder, since it needs an account
_FOLDER_SECONDS = 60


def look_up_models(
    resolved: Resolved, has_tpu: bool = False, buckets: OpenBuckets | None = None
) -> list[Check]:
    """Resolve each model's commit and facts, and each adapter's rank. Return the checks of them."""
    before = resolved.before
    found = []
    for server in resolved.recipe.serve:
        recorded = before and before.model_facts.get(resolved.version_of(server))
        if recorded and server.is_downloaded:  # this plan may put other files at a path on the VM
            resolved.facts[resolved.version_of(server)] = recorded
        if server.from_hub and not _is_settled(resolved, server, has_tpu):
            found += _ask_the_hub(resolved, server, is_a_model=True)
        elif server.from_hub and recorded and not recorded.task:  # 0.1.0 kept fewer facts
            _ask_the_hub(resolved, server, is_a_model=True)  # whose verdict no longer matters
        elif server.is_local or (server.in_a_bucket and not recorded):
            found += review_folder(resolved, server, buckets)
        for adapter in server.adapter_entries:
            found += _look_up_adapter(resolved, server, adapter, has_tpu, buckets)
    return found


def review_folder(resolved: Resolved, server: Server, buckets: OpenBuckets | None) -> list[Check]:
    """Check a model that is a folder here or in a bucket, and take its facts."""
    return _review(resolved, server, buckets, functools.partial(_review_model, resolved, server))


def folder_of(resolved: Resolved, entry: Server, buckets: OpenBuckets | None) -> ModelFolder | None:
    """Return an entry's files, or None if this machine cannot look at them."""
    if entry.from_hub:
        revision = resolved.commit_of(entry) or entry.revision
        return HubFolder(entry.model, revision, resolved.plan.token, resolved.plan.hub)
    if entry.is_local:
        return LocalFolder(entry.label) if own_folders.is_read_here(resolved, entry) else None
    return BucketFolder(entry.model, buckets()) if entry.in_a_bucket and buckets else None


def _is_settled(resolved: Resolved, entry: Server, has_tpu: bool) -> bool:
    """Whether the Hub need not be asked. A replacement must not wait for one that is down."""
    before = resolved.before
    served = before.requested.models_and_adapters if before and before.ready_at and before.has_recipe else []
    was_served = any((one.model, one.revision) == (entry.model, entry.revision) for one in served)
    if has_tpu and (resolved.pins.get(*model_pin(entry)) or was_served):
        return True
    is_known = resolved.version_of(entry) in resolved.facts or resolved.pins.get(*rank_pin(entry))
    return bool(was_served and host_plan.has_saved_weights(resolved, entry) and is_known)


def _ask_the_hub(resolved: Resolved, entry: Server, is_a_model: bool) -> list[Check]:
    hub = resolved.plan.hub
    token = resolved.plan.token
    revision = resolved.commit_of(entry) or entry.revision
    ask = functools.partial(model_access.check_access, entry.model, revision, token, hub)
    access = Started(ask, model_access.SECONDS).result()
    access = access or model_access.could_not_check(entry.model, "no answer", token)
    if access.commit:
        resolved.pins.keep(*model_pin(entry), {"commit": access.commit, "needs_token": access.needs_token})
    if access.facts and is_a_model:
        resolved.facts[resolved.version_of(entry)] = access.facts
    found = [access.check]
    if access.only_an_adapter and is_a_model and entry.kind.is_vllm:
        found += _review(resolved, entry, None, _refuse_as_a_model)
    if hub != hub_endpoint():
        sent = "It gets your HF_TOKEN." if token else "It gets your HF_TOKEN only if `secrets` lists it."
        found.append(Check("access", "warning", f"The recipe's Hub is {hub}. {sent}"))
    return found


def _look_up_adapter(
    resolved: Resolved, base: Server, adapter: Server, has_tpu: bool, buckets: OpenBuckets | None
) -> list[Check]:
    def review(folder: ModelFolder) -> list[Check]:
        rank, checks = adapters.review(folder, base, resolved.facts_of(base))
        resolved.pins.replace(*rank_pin(adapter), rank)
        return checks

    before = resolved.before.requested.serve if resolved.before and resolved.before.has_recipe else []
    was_on_this_base = any(one.model == base.model and adapter in one.adapter_entries for one in before)
    is_known = was_on_this_base and resolved.pins.get(*rank_pin(adapter))
    found = []
    if adapter.from_hub and not _is_settled(resolved, adapter, has_tpu):
        found = _ask_the_hub(resolved, adapter, is_a_model=False)
        if found[0].status == "fail" or not found[0].made:
            return found
    if is_known and not adapter.is_local:
        return found
    return found + _review(resolved, adapter, buckets, review)


def _review(
    resolved: Resolved,
    entry: Server,
    buckets: OpenBuckets | None,
    review: Callable[[ModelFolder], list[Check]],
) -> list[Check]:
    """Return the checks of an entry's files. A bucket is read as the user, who may see less than the VM."""
    try:
        if not (folder := folder_of(resolved, entry, buckets)):
            return []
        found = Started(lambda: review(folder), _FOLDER_SECONDS).result()
    except UnusableError as error:
        return [Check.failed(own_weights.NAME, error)]
    except TpuctlError as error:
        return [Check.not_made("access", f"{entry.label}. {error.message}", "The VM will try.")]
    return [Check.not_made("access", f"{entry.label}: reading it took too long.")] if found is None else found


def _review_model(resolved: Resolved, server: Server, folder: ModelFolder) -> list[Check]:
    reviewed = own_weights.review(folder, server, host_plan.weights_format(resolved, server))
    if reviewed.facts:
        resolved.facts[resolved.version_of(server)] = reviewed.facts
    return reviewed.checks


def _refuse_as_a_model(folder: ModelFolder) -> list[Check]:
    raise own_weights.only_an_adapter(folder.label, folder.json(ADAPTER_CONFIG))
