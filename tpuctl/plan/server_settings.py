"""What tpuctl adds to a vLLM server: its sizes, and the flags, variables and mounts that it needs.

Both are pinned, so that a later release with other defaults restarts no server.
"""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from tpuctl.agent.protocol import Json, fingerprint
from tpuctl.engines import vllm
from tpuctl.plan import config_file, defaults
from tpuctl.plan.resolved import Resolved, rank_pin
from tpuctl.preflight import lora, memory, parallelism, parsers, sizing
from tpuctl.preflight.backends import Backend, nearest_backend
from tpuctl.preflight.check import Check
from tpuctl.preflight.needs import Needs
from tpuctl.preflight.support import Support
from tpuctl.recipe.serve import Server, name_of
from tpuctl.recipe.server_args import Args

PIN_PREFIXES = ("args:", "settings:", "lora:")
_CHANGE_THE_MODEL = ("config", "hf-overrides", "hf-config-path")


@dataclass(frozen=True)
class Settings:
    args: Args = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)  # of the VM, which a container must see
    checks: list[Check] = field(default_factory=list)
    follows_buckets: bool = False  # its model is in a mounted bucket, so another bucket is another model


def planned(resolved: Resolved, server: Server) -> Settings:
    """Return the settings as far as they are known before the VM has the model."""
    if not server.kind.is_vllm:
        return Settings()
    if _runs_as_first_released(resolved, server) and not _seems_to_work(resolved, server):
        # Show what a new start would get, and pin none of it until the VM says that one is due.
        resolved = Resolved(replace(resolved.freeze(), starts_anew=True))
    sizes = planned_sizes(resolved, server)
    if sizes is None:
        sizes = _choose_sizes(resolved, server, 1)
    return _settings(resolved, server, sizes, is_final=False)


def final(resolved: Resolved, server: Server, devices_seen: int) -> Settings:
    """Return the settings once the VM has reported its devices and the model's files."""
    if not server.kind.is_vllm:
        return Settings()
    return _settings(resolved, server, _sizes(resolved, server, devices_seen), is_final=True)


def planned_sizes(resolved: Resolved, server: Server) -> Args | None:
    """Return the parallelism and context that tpuctl chooses, or None if they must wait for the VM."""
    if not server.kind.is_vllm:
        return {}
    facts = resolved.facts_of(server)
    if facts and facts.task and defaults.shape_for(resolved, server):
        return _sizes(resolved, server, 1)
    return _pinned_sizes(resolved, server)


def is_in_a_mounted_bucket(resolved: Resolved, server: Server) -> bool:
    folders = [folder for _, folder, _ in resolved.recipe.install.bucket_mounts]
    return any(PurePosixPath(server.model).is_relative_to(folder) for folder in folders)


def backend_of(resolved: Resolved) -> Backend:
    return nearest_backend(defaults.certain_version(resolved.recipe.install, resolved.pins))


def _settings(resolved: Resolved, server: Server, sizes: Args, is_final: bool) -> Settings:
    facts = resolved.facts_of(server)
    stated = config_file.stated_args(server, resolved.recipe.install)
    needs = Needs({**sizes, **stated}, resolved.recipe.env)
    shape = defaults.shape_for(resolved, server)
    backend = backend_of(resolved)
    if shape:
        parallelism.review(shape, facts.layers if facts else 0, needs)
    ranks = {one.served_name: resolved.pins.get(*rank_pin(one)) or 0 for one in server.adapter_entries}
    room = _room_for_adapters(resolved, server, list(ranks.values()))
    is_one_host = not (resolved.recipe.service or (shape and shape.hosts > 1))
    lora.review(needs, ranks, room, may_change=is_one_host and "config" not in server.args)
    Support(server.label, facts, shape, backend, needs).review()
    install = resolved.recipe.install
    may_have_plugins = bool(install.packages or install.image or install.setup.runtime)
    needs.checks += parsers.check(stated, backend.version, may_have_plugins)
    checks = needs.checks
    if doubt := _doubt(resolved, server, stated, backend):
        checks = [check.softened(doubt) for check in checks]
    version = defaults.certain_version(resolved.recipe.install, resolved.pins)
    checks += config_file.check(server, resolved.recipe.install, version)
    if _runs_as_first_released(resolved, server):
        return Settings(sizes, checks=[check for check in checks if check.name != "settings"])
    in_a_container = resolved.recipe.install.method == "docker"
    paths = vllm.paths_in(stated) if in_a_container else []
    inputs = fingerprint(
        server.model_dump(exclude={"port"}),
        [resolved.recipe.env, resolved.recipe.tpu.type, backend.version, in_a_container],
        [sizes, _config_digests(resolved, server)],
        facts and [facts.task, facts.architectures, facts.attention, facts.quantised_bits, facts.dtype],
        *([room] if room else []),
    )
    kept: Json = {"args": needs.args, "env": needs.env, "paths": paths}
    if (
        facts or is_final or _has_no_settings(resolved, server)
    ):  # else a pin from the VM's facts would be lost
        kept = resolved.pins.keep(f"settings:{server.served_name}", inputs, kept)
    follows_buckets = is_in_a_mounted_bucket(resolved, server)
    return Settings({**sizes, **kept["args"]}, kept["env"], kept["paths"], checks, follows_buckets)


def _room_for_adapters(resolved: Resolved, server: Server, ranks: list[int]) -> Args:
    """Return the sizes for its adapters. A running server keeps its own for as long as they suffice."""
    key = f"lora:{server.served_name}"
    kept: Args | None = None if resolved.plan.starts_anew else resolved.pins.get(key, server.model)
    if not ranks:
        return kept or {}
    if not (kept and int(str(kept[lora.RANK_FLAG])) >= max(ranks)):
        kept = lora.room_for(ranks)
        resolved.pins.replace(key, server.model, kept)
    return kept


def _doubt(resolved: Resolved, server: Server, stated: Args, backend: Backend) -> str | None:
    """Return why the table may not speak for this server."""
    if defaults.certain_version(resolved.recipe.install, resolved.pins) != backend.version:
        return f"by vLLM {backend.version}, the nearest version that is known"
    changers = [f"--{name}" for name in stated if name.partition(".")[0] in _CHANGE_THE_MODEL]
    if server.launcher and not vllm.is_vllms_own(server.launcher):
        changers.append("serve.launcher")
    return f"unless {changers[0]} changes that" if changers else None


def _sizes(resolved: Resolved, server: Server, devices_seen: int) -> Args:
    pinned = _pinned_sizes(resolved, server)
    if pinned is None:
        pinned = _choose_sizes(resolved, server, devices_seen)
        resolved.pins.replace(*_sizes_pin(resolved, server), pinned)
    return pinned


def _choose_sizes(resolved: Resolved, server: Server, devices_seen: int) -> Args:
    facts = resolved.facts_of(server)
    stated = config_file.stated_args(server, resolved.recipe.install)
    shape = defaults.shape_for(resolved, server)
    if not shape:
        return sizing.default_args(stated, facts, server.chips or devices_seen, None)
    hbm_gib = shape.family.hbm_gib
    return sizing.default_args(
        stated, facts, shape.devices_per_host, hbm_gib, shape.hosts, resolved.recipe.env
    )


def _pinned_sizes(resolved: Resolved, server: Server) -> Args | None:
    key, inputs = _sizes_pin(resolved, server)
    inherited = (
        resolved.before.pins.get(key) if resolved.before and _has_no_settings(resolved, server) else None
    )
    if inherited and _runs_as_first_released(resolved, server):
        resolved.pins.replace(key, inherited.inputs, inherited.value)
        inputs = inherited.inputs
    elif inherited and resolved.pins.all().get(key) == inherited:
        resolved.pins.forget(key)  # 0.1.0 chose some that cannot work
    pinned: Args | None = resolved.pins.get(key, inputs)
    return pinned


def _sizes_pin(resolved: Resolved, server: Server) -> tuple[str, list[object]]:
    stated = [*(server.args.get(name) for name in sizing.DEPENDS_ON), server.chips]
    inputs: list[object] = [server.model, server.revision, resolved.recipe.tpu.type, stated]
    further = {name: value for name, value in server.args.items() if name.startswith(sizing.ALSO_DEPENDS_ON)}
    # Only where there are any, so that a teammate's 0.1.0 finds the same pin.
    if further or memory.REQUANTISE in resolved.recipe.env:
        requantises = resolved.recipe.env.get(memory.REQUANTISE)
        inputs.append(fingerprint(further, requantises, _config_digests(resolved, server)))
    return f"args:{server.served_name}", inputs


def _config_digests(resolved: Resolved, server: Server) -> list[str]:
    return list(resolved.plan.upload_digests) if "config" in server.args else []


def _has_no_settings(resolved: Resolved, server: Server) -> bool:
    return bool(resolved.before and f"settings:{server.served_name}" not in resolved.before.pins)


def _runs_as_first_released(resolved: Resolved, server: Server) -> bool:
    """Whether 0.1.0, which added only sizes, started this server, and it is to stay as it is."""
    before = resolved.before
    name = server.served_name
    if not before or resolved.plan.starts_anew or not _has_no_settings(resolved, server):
        return False
    if name not in (
        {recorded.name for recorded in before.servers} if resolved.working is None else resolved.working
    ):
        return False
    wanted = resolved.plan.requested.to_json()
    entry = next((one for one in wanted["serve"] if name_of(one) == name), None)
    return (
        entry in before.requested_json["serve"]
        and wanted["env"] == before.requested_json["env"]
        # Another checkout has the same files at other paths.
        and {**wanted["install"], "files": None} == {**before.requested_json["install"], "files": None}
        and list(resolved.plan.upload_digests) == before.upload_digests
    )


def _seems_to_work(resolved: Resolved, server: Server) -> bool:
    """Whether the record says that the server has answered, and that nothing has failed since."""
    assert resolved.before
    has_answered = any(one.name == server.served_name and one.verified_run for one in resolved.before.servers)
    return has_answered and resolved.before.state not in ("failed", "stopped")
