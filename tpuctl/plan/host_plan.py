"""A plan as the agent's steps and servers. It does no I/O, and pins what it chooses."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from pydantic import JsonValue

from tpuctl.agent.model_files import ADAPTER_CONFIG
from tpuctl.agent.protocol import (
    RAY_VOLUME,
    Json,
    ServerSpec,
    StepSpec,
    Surroundings,
    TaskResult,
    fingerprint,
)
from tpuctl.engines.registry import engine_of
from tpuctl.errors import RecipeError
from tpuctl.plan import defaults, own_folders, server_settings
from tpuctl.plan.resolved import Resolved, model_pin, rank_pin
from tpuctl.preflight.adapters import rank_in
from tpuctl.preflight.model_facts import read_facts
from tpuctl.preflight.packing import Seats
from tpuctl.recipe import accelerators, sharing
from tpuctl.recipe.install import Install
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.serve import Server
from tpuctl.recipe.server_args import Args
from tpuctl.recipe.values import name_of_source

Results = Mapping[str, TaskResult]  # by step name
# The server's container must be as if it were inside Ray's: they share sockets, memory and process ids.
_FOR_RAY = ["--ipc", "host", "--pid", "host", "--volume", RAY_VOLUME]
DEVICES_STEP = "devices"
FLAGS_STEP = "flags"
CACHE_STEP = "cache"
KEEP_STEP = "keep-weights"


def task_name(server: Server) -> str:
    if server.kind.shares_a_process:
        return server.engine
    readable = re.sub(r"[^a-z0-9]+", "-", server.served_name.rstrip("/").rpartition("/")[2].lower())
    return f"{readable[:40].strip('-')}-{fingerprint(server.served_name)[:4]}"


def weights_step(server: Server) -> str:
    which = fingerprint(server.model, server.revision, _load_format(server), server.download_dir)
    return f"weights-{which[:8]}"


def sent_name(server: Server) -> str:
    """Return what the folders of a local model's versions start with, on the VM."""
    return re.sub(r"[^\w.]+", "-", name_of_source(server.model), flags=re.ASCII)[:60]


def weights_format(resolved: Resolved, server: Server) -> str:
    """Return which copy to download of a model that has both Mistral's own files and Hugging Face's."""
    asked = _formats(server.args)
    if "load-format" in asked or set(map(str, asked.values())) != {"mistral"}:
        return _load_format(server)
    # A server that has worked with these flags and no pin is an earlier tpuctl's, and keeps its files.
    before = resolved.before
    servers = zip(before.effective.serve, before.servers, strict=False) if before and before.servers else ()
    has_worked = any(
        recorded.verified_run and (entry.model, _formats(entry.args)) == (server.model, asked)
        for entry, recorded in servers
    )
    chosen = "auto" if has_worked else "mistral"
    return str(resolved.pins.keep(f"format:{server.model}", asked, chosen))


def _formats(args: Args) -> Args:
    flags = ("load-format", "config-format", "tokenizer-mode")
    return {flag: args[flag] for flag in flags if args.get(flag, "auto") != "auto"}


def _load_format(server: Server) -> str:
    return "mistral" if server.args.get("load-format") == "mistral" else "auto"


def cache_folder(recipe: Recipe) -> str:
    """Return the compile cache's folder. A container writes as root, so it has one of its own."""
    return f"cache/{'container' if recipe.install.method == 'docker' else 'host'}"


def own_chips(chips: Sequence[int]) -> dict[str, str]:
    """Return the variables that give a process these chips alone, as tpu-inference's workers set them."""
    port = 8476 + chips[0]
    return {
        "TPU_VISIBLE_CHIPS": ",".join(map(str, chips)),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": f"1,{len(chips)},1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": str(port),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "CLOUD_TPU_TASK_ID": "0",
    }


def surroundings(recipe: Recipe) -> Surroundings:
    install = recipe.install
    shared = _FOR_RAY if accelerators.hosts_of(recipe.tpu.type) > 1 else []
    mounted = [disk.mount for disk in recipe.tpu.disks] + [folder for _, folder, _ in install.bucket_mounts]
    taken = [mount.split(":")[1].rstrip("/") for mount in install.mounts if mount.startswith("/")]
    mounted = [folder for folder in mounted if folder not in taken]
    mounts = [f"{folder}:{folder}" for folder in mounted] + [m for m in install.mounts if m.startswith("/")]
    args = [*shared, *install.docker_args]
    return {"env": recipe.env, "docker": {"shm_size": install.shm_size, "mounts": mounts, "args": args}}


def steps(resolved: Resolved) -> list[StepSpec]:
    """Return the steps, each after those that it waits for. Weights download beside the install."""
    install = resolved.recipe.install
    planned: list[StepSpec] = []

    def add(
        name: str, kind: str, params: Json, hints: Json, uses: Sequence[str], after: Sequence[str]
    ) -> None:
        there = [step["name"] for step in planned]
        uses = [other for other in uses if other in there]
        after = [other for other in after if other in there]
        planned.append(StepSpec(name=name, kind=kind, params=params, hints=hints, uses=uses, after=after))

    first = ["files", "setup-host"]
    if disks := [disk.model_dump() for disk in resolved.recipe.tpu.disks]:
        add("disks", "disks", {"disks": disks}, {}, [], [])
    if install.files:
        uploads = zip(install.files, resolved.plan.upload_digests, strict=True)
        files = [{"to": upload.to, "digest": digest} for upload, digest in uploads]
        add("files", "files", {"files": files}, {}, [], ["disks"])
    if install.setup.host:
        add("setup-host", "host_script", {"script": install.setup.host}, {}, ["files"], ["disks"])
    if install.bucket_mounts:  # after the script, which may install gcsfuse
        options = install.model_dump(include={"gcsfuse_args"})
        add(
            "buckets",
            "buckets",
            {"mounts": install.bucket_mounts, **options},
            {},
            [],
            ["disks", "setup-host"],
        )
    ready = [*first, "disks", "buckets"]
    wheels = ["files"] if _installs_uploads(install) else []
    packages = {"packages": install.packages, "find_links": install.find_links}
    # Only those that are set, since a new key would redo the installs of earlier releases.
    packages |= install.model_dump(include={"constraints", "exclude", "overrides"}, exclude_defaults=True)
    params, hints = _installer(resolved)
    if install.method == "docker":
        add("install", "docker", params, hints, [], ready)
        if install.packages:
            add("packages", "docker_packages", packages, {}, [*wheels, "install"], [])
    else:
        add("install", install.method, {**params, **packages}, hints, wheels, ready)
    if install.setup.runtime:
        script = {"script": install.setup.runtime}
        add("setup-runtime", "runtime_script", script, {}, ["files", "install", "packages"], [])
    runtime = ["install", "packages", "setup-runtime"]
    asked = [server for server in resolved.recipe.serve if server.kind.is_vllm and not server.launcher]
    if resolved.plan.checks_flags and asked:
        lines = [engine_of(server).command(server, server.model, {}) for server in asked]
        add(FLAGS_STEP, "flags", {"command_lines": lines}, {}, runtime, [])
    bucket = resolved.recipe.cache.bucket
    if bucket and resolved.recipe.serve:
        recipe = resolved.recipe
        where = {"bucket": bucket, "tpu": recipe.tpu.type, "folder": cache_folder(recipe)}
        add(CACHE_STEP, "compile_cache", where, {}, runtime, [])
    if install.check_devices:
        shape = accelerators.lookup(resolved.recipe.tpu.type)
        count: Json = {"count": shape and shape.devices_per_host, "library": resolved.engine.device_library}
        if shape and shape.hosts > 1:  # each host alone, so that none waits for the others
            count |= {"env": own_chips(range(shape.chips // shape.hosts))}
        add(DEVICES_STEP, "devices", count, {}, runtime, [FLAGS_STEP])  # it stops the servers
    for server in {weights_step(server): server for server in resolved.recipe.models_and_adapters}.values():
        if server.from_hub:
            which = weights_format(resolved, server)
            wanted = {"repo": server.model, "revision": server.revision, "format": which}
            if server.download_dir:
                wanted["into"] = server.download_dir
            pinned = resolved.pins.get(*model_pin(server)) or {}
            sources = {"endpoint": resolved.plan.hub, **({"bucket": bucket} if bucket else {})}
            add(weights_step(server), "hub_weights", wanted, {**pinned, **sources}, [], ready)
        elif server.is_local:
            snapshot = own_folders.snapshot_of(resolved, server)
            assert snapshot
            sent = {"name": sent_name(server), "files": snapshot["files"], "into": server.download_dir}
            add(weights_step(server), "sent_weights", sent, {"bucket": snapshot["bucket"]}, [], ready)
        elif server.in_a_bucket:
            which = weights_format(resolved, server)
            wanted = {"url": server.model, "format": which, "into": server.download_dir}
            add(weights_step(server), "bucket_weights", wanted, {}, [], ready)
        else:
            uses = [*first, "buckets"] if server_settings.is_in_a_mounted_bucket(resolved, server) else first
            after = [*ready, "setup-runtime"]
            add(weights_step(server), "local_weights", {"path": server.model}, {}, uses, after)
    from_the_hub = [step["name"] for step in planned if step["kind"] == "hub_weights"]
    if bucket and from_the_hub:
        add(KEEP_STEP, "keep_weights", {"bucket": bucket}, {}, from_the_hub, [])
    return planned


def pin_results(resolved: Resolved, results: Results) -> None:
    """Keep what the VM resolved, so that a later TPU gets the same."""
    install = resolved.recipe.install
    installed = results.get("install", {})
    if install.method == "docker":
        resolved.pins.keep("image", defaults.image(install, resolved.pins), installed.get("digest"))
    if install.method == "source":
        resolved.pins.keep("sources", _sources(install), installed.get("commits"))
    for server in resolved.recipe.models_and_adapters:
        if commit := results.get(weights_step(server), {}).get("commit"):
            known = resolved.pins.get(*model_pin(server)) or {"needs_token": None}
            resolved.pins.replace(
                *model_pin(server), {**known, "commit": commit}
            )  # what the VM has is the truth
        if weights := results.get(weights_step(server)):
            _learn_facts(resolved, server, weights)
            if rank := rank_in(weights.get("beside_config", {}).get(ADAPTER_CONFIG)):
                resolved.pins.replace(*rank_pin(server), rank)
    if KEEP_STEP in results:
        pin_saved_weights(resolved, results[KEEP_STEP])


def pin_saved_weights(resolved: Resolved, kept: TaskResult) -> None:
    """Keep which models have a whole copy in `cache.bucket`, as the step that saves them reports."""
    saved = kept.get("saved", []) if kept.get("url") == resolved.recipe.cache.bucket else []
    for server in resolved.recipe.models_and_adapters:
        key, inputs = _saved_pin(resolved, server)
        if weights_step(server) in saved:
            resolved.pins.replace(key, inputs, resolved.recipe.cache.bucket)
        else:
            resolved.pins.forget(key)


def has_saved_weights(resolved: Resolved, server: Server) -> bool:
    """Whether a VM has reported a whole copy of this model in `cache.bucket`."""
    return bool(resolved.pins.get(*_saved_pin(resolved, server)))


def _saved_pin(resolved: Resolved, server: Server) -> tuple[str, str]:
    which = resolved.commit_of(server), _formats(server.args), resolved.plan.hub
    return f"saved:{weights_step(server)}", fingerprint(resolved.recipe.cache.bucket, *which)


def server_specs(resolved: Resolved, root: str, results: Results) -> list[ServerSpec]:
    """Return a spec for each server process."""
    seats = defaults.assign_chips(resolved)
    if seats is None:
        raise RecipeError("The models need more chips than the TPU has.", "Lower a model's `chips`.")
    groups = sharing.processes(resolved.recipe.serve)
    return [_server_spec(resolved, group, root, results, seats) for group in groups]


def weights_path(server: Server, results: Results) -> str:
    return results[weights_step(server)]["path"] if server.model else ""


def _server_spec(
    resolved: Resolved, group: list[Server], root: str, results: Results, seats: Seats
) -> ServerSpec:
    server = group[0]
    engine = engine_of(group[0])
    path = weights_path(group[0], results)
    cache = f"{root}/{cache_folder(resolved.recipe)}"
    affecting = ["files", "setup-host", "install", "packages", "setup-runtime"]  # weights are in argv
    if server.kind.is_vllm and results[weights_step(server)].get("has_parts"):
        affecting.append(weights_step(server))  # parts can join a folder later
    shape = accelerators.lookup(resolved.recipe.tpu.type)
    chips = seats.get(server.served_name)
    has_all = not chips or (shape and len(chips) == shape.chips)
    members = [*group, *server.adapter_entries]
    outside = (_outside_paths(member, weights_path(member, results)) for member in members if member.model)
    adapters = {one.served_name: weights_path(one, results) for one in server.adapter_entries}
    settings = server_settings.final(resolved, server, len(results.get("devices", {}).get("devices", [None])))
    if settings.follows_buckets:
        affecting.append("buckets")
    env = engine.environment(server, path, cache) | ({} if has_all or not chips else own_chips(chips))
    if resolved.pins.get(*model_flag_pin(server)):
        server = server.model_copy(update={"launcher": [*server.launcher, "--model"]})
    return {
        "name": task_name(server),
        "argv": engine.command(server, path, settings.args | lora_modules(adapters)),
        "env": env | settings.env,
        "files": engine.files([(member, weights_path(member, results)) for member in group]),
        "port": server.port,
        "health_path": server.health or "/health",
        "health_patience": engine.health_patience,
        "metrics": {"gauges": list(engine.idle_gauges), "counters": list(engine.work_counters)},
        "phases": [list(phase) for phase in engine.phases],
        "uses": [name for name in affecting if name in results],
        "folders": [cache],
        "paths": sorted(
            {path for paths in (*outside, _unmounted(resolved, settings.paths)) for path in paths}
        ),
    }


def lora_modules(paths: Mapping[str, str]) -> Args:
    """Return the flag that serves the adapter at each path under its name."""
    pairs = paths.items()
    listed: list[JsonValue] = [
        {"name": name, "path": path} if re.search("[,=]", path) else f"{name}={path}" for name, path in pairs
    ]
    return {"lora-modules": listed} if listed else {}


def model_flag_pin(server: Server) -> tuple[str, list[str]]:
    """Return the pin which says that this launcher was found to need `--model` before the path."""
    return f"model-flag:{server.served_name}", server.launcher


def _unmounted(resolved: Resolved, paths: list[str]) -> list[str]:
    """Return the paths that lie in none of the recipe's own mounts."""
    targets = [mount.split(":")[1] for mount in surroundings(resolved.recipe)["docker"]["mounts"]]
    return [path for path in paths if not any(PurePosixPath(path).is_relative_to(t) for t in targets)]


def _outside_paths(server: Server, weights: str) -> list[str]:
    if server.is_downloaded:
        return [weights] if server.download_dir else []
    # The files of a snapshot in a Hub cache are links into the folder above it.
    return [server.model.partition("/snapshots/")[0].rstrip("/")]


def _installer(resolved: Resolved) -> tuple[Json, Json]:
    """Return the install step's parameters, and the hints that are outside its fingerprint."""
    install = resolved.recipe.install
    if install.method == "none":
        return {}, {}
    if install.method == "docker":
        return {"image": defaults.image(install, resolved.pins)}, {
            "digest": resolved.pins.get("image", defaults.image(install, resolved.pins))
        }
    python = defaults.python(install, resolved.pins)
    if install.method == "source":
        sources = _sources(install)
        return {"python": python, "sources": sources}, {"commits": resolved.pins.get("sources", sources)}
    return {"python": python, "requirements": defaults.requirements(resolved)}, {
        "bounds": defaults.bounds(resolved)
    }


def _sources(install: Install) -> list[Json]:
    return [source.model_dump() for source in install.sources]


def _installs_uploads(install: Install) -> bool:
    """Whether an upload is installed. A changed wheel must cost a reinstall, and a chat template must not."""
    targets = [posixpath.normpath(upload.to) for upload in install.files]
    named = [
        posixpath.normpath(entry.partition("[")[0]) for entry in [*install.packages, *install.find_links]
    ]
    return any(
        a == "." or f"{a}/".startswith(f"{b}/") or b.startswith(f"{a}/") for a in named for b in targets
    )


def _learn_facts(resolved: Resolved, server: Server, weights: TaskResult) -> None:
    """Take the facts from the model's files on the VM, unless the Hub has given them all."""
    known = resolved.facts.get(resolved.version_of(server))
    if known and known.task and (server.from_hub or server.is_local):  # their files never change unseen
        return
    parameters = known.parameters if known and known.counted else None
    beside = weights.get("beside_config", {}).get
    if facts := read_facts(weights["config"], parameters, weights["weight_bytes"], beside):
        resolved.facts[resolved.version_of(server)] = facts
