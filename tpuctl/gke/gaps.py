"""What a recipe has that the manifests cannot: an error if it changes what is served, else a warning."""

from pathlib import PurePosixPath

from tpuctl.engines import vllm
from tpuctl.gke.objects import LONGEST_WINDOW
from tpuctl.gke.workload import Workload
from tpuctl.preflight.check import Check
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.ssh import Ssh

_CACHES = ("HF_HOME", "TMPDIR")  # variables whose folder may start empty
_BUILD = "Build an image that has this, and name it with --image."


def errors(recipe: Recipe, has_own_image: bool) -> list[Check]:
    """Return why the manifests could not serve the same. The user's image has all that is installed."""
    if len(recipe.serve) != 1:
        hint = "Write a recipe for each, on a TPU that suits it." if recipe.serve else "Add `serve`."
        return [
            _error(
                f"A pod serves one model on all chips of its node, and this has {len(recipe.serve)}.", hint
            )
        ]
    server = recipe.serve[0]
    install = recipe.install
    if not server.kind.is_vllm:
        return [_error(f"Only vLLM is exported, and this is {server.engine}.", "Use engine vllm.")]
    found = []
    if server.chips:
        found.append(
            _error("serve.chips: a pod has all chips of its node.", "Leave it out, and choose tpu.type.")
        )
    if server.is_local:
        found.append(_error(f"{server.label} is on this machine.", "Copy it to a bucket, and name that."))
    if server.adapters:
        hint = "Mount their bucket with install.mounts, and name them with enable-lora and lora-modules."
        found.append(_error("serve.adapters has no counterpart.", hint))
    if install.docker_args:
        found.append(
            _error("install.docker_args has no counterpart.", "Leave it out, and edit the manifests.")
        )
    dropped = [
        mount.split(":")[1] for mount in install.mounts if ":" in mount and not mount.startswith("gs://")
    ]
    found += [
        _error(f"env.{name} is in a folder of the VM's.", "Mount a bucket there, or leave the variable out.")
        for name, value in recipe.env.items()
        if not (name.startswith(_CACHES) or "CACHE" in name or value.startswith("/dev/shm"))
        and any(PurePosixPath(value).is_relative_to(folder) for folder in dropped)
    ]
    if has_own_image:
        return found
    installed = {
        f"install.method {install.method}": install.method in ("source", "none"),
        "install.packages": install.packages,
        "install.overrides": install.overrides,
        "install.setup.runtime": install.setup.runtime,
        "install.files": install.files,
        "serve.launcher": server.launcher and not vllm.is_vllms_own(server.launcher),
    }
    found += [
        _error(f"{field} is not in vLLM's image.", _BUILD) for field, is_used in installed.items() if is_used
    ]
    mounted = [folder for _, folder, _ in install.bucket_mounts]
    paths = [*([] if server.is_downloaded else [server.model]), *vllm.paths_in(server.args)]
    paths += [value for value in map(str, server.args.values()) if value.startswith(("./", "../", "~/"))]
    return found + [
        _error(f"{path} is on the VM.", "Put it in a bucket, and name that in serve.model or install.mounts.")
        for path in paths
        if not any(PurePosixPath(path).is_relative_to(folder) for folder in mounted)
    ]


def warnings(recipe: Recipe, workload: Workload, has_own_image: bool) -> list[str]:
    """Return what does not follow, of the recipe as it was before it got its image."""
    tpu = recipe.tpu
    install = recipe.install
    service = recipe.service
    server = recipe.serve[0]
    left_out = {
        "ssh": recipe.ssh != Ssh(),
        "install.setup.host": install.setup.host,
        "install.mounts of the VM's folders": len(install.mounts) > len(install.bucket_mounts),
        "install.gcsfuse_args": install.gcsfuse_args,
        "tpu.boot_disk": tpu.boot_disk,
        "tpu.disks": tpu.disks,
        "tpu.existing": tpu.existing,
        "tpu.race": tpu.race,
        "tpu.network": tpu.network != "default" or tpu.subnetwork,
        "tpu.public_ip": not tpu.public_ip,
        "tpu.service_account": tpu.service_account,
        "cache.weights": recipe.cache.weights or server.download_dir,
        "limits.lifetime": recipe.limits.lifetime,
        "limits.idle": recipe.limits.idle,
        "limits.budget": recipe.limits.budget,
        "service.on_demand": service and service.on_demand,
    }
    fields = ", ".join(field for field, is_used in left_out.items() if is_used)
    other_zones = [
        zone for zone in tpu.zones if zone not in workload.zones[: 1 if workload.is_a_slice else None]
    ]
    notes = {
        f"These have no counterpart, and are left out: {fields}.": fields,
        f"install.method is {install.method}, and the pods run the image {workload.image}, "
        "whose vLLM or other packages may differ. Measure it again.": install.method != "docker"
        and not has_own_image,
        "The image must have all that the recipe installs, uploads or reads on the VM.": has_own_image
        and errors(recipe, False),
        f"{server.model} could not be resolved to a commit, so pods may differ. "
        "Set serve.revision to one.": server.from_hub and not workload.commit,
        "cache.bucket keeps only the compile cache. "
        "Each pod downloads the weights, unless serve.model is a gs:// folder.": recipe.cache.bucket
        and server.from_hub,
        f"The node pools leave out {', '.join(other_zones)}: "
        "a cluster is in one region, and a slice in one zone.": other_zones,
        "The order of tpu.capacity is only a preference. GKE's autoscaler chooses among the pools.": len(
            tpu.capacity
        )
        > 1,
        "Flex-start nodes end after at most seven days, and the pods then wait for new ones.": "flex-start"
        in tpu.capacity,
        "TPU7x needs GKE 1.34.0-gke.2201000 or later.": tpu.type.startswith("tpu7x"),
        "An autoscaler cannot go to zero, so one replica always runs, and no request is held.": service
        and service.replicas.min < workload.replicas[0],
        "service.scale_down_after is cut to an hour, Kubernetes' limit.": service
        and service.scale_down_after > LONGEST_WINDOW,
        "service.expose and keys do not follow. "
        "The Service is inside the cluster, with all of vLLM's routes open.": service and service.expose,
    }
    return [text for text, is_so in notes.items() if is_so]


def _error(message: str, hint: str) -> Check:
    return Check("gke", "fail", message, hint)
