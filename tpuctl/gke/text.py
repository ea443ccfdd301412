"""The exported text: a header with the commands that must come first, and the manifests."""

import math
import shlex
import textwrap

import yaml

from tpuctl.gke.pod import Json
from tpuctl.gke.workload import RAY_TOKEN, Workload
from tpuctl.recipe.accelerators import region_of
from tpuctl.version import __version__

BILLING = (
    "tpuctl's billing limits do not follow these manifests. Nothing ends them: the TPUs bill until you "
    "delete the pods and their nodes are gone. `tpuctl list`, `gc` and `down` do not see them."
)
_CAPACITY_FLAGS = {
    "on-demand": ["--reservation-affinity=none"],
    "spot": ["--spot"],
    "flex-start": [
        "--flex-start",
        "--reservation-affinity=none",
        "--no-enable-autorepair",
        "--location-policy=ANY",
    ],
    "reserved": ["--reservation-affinity=any"],
}
_SYSTEM_GB = 200  # of a node's disk: the image, and what GKE keeps for itself


class _Dumper(yaml.SafeDumper):
    """It writes scripts as blocks, and no aliases, so that the manifests can be read and edited."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Go's YAML takes more words for numbers and booleans than PyYAML does, such as 1e3 and y.
        style = "|" if "\n" in text else None
        is_doubtful = text.lower() in ("y", "n") or (
            text[:1] in "+-.0123456789" and not text.startswith("--")
        )
        return self.represent_scalar("tag:yaml.org,2002:str", text, style or ("'" if is_doubtful else None))


_Dumper.add_representer(str, _Dumper.represent_text)


def as_text(workload: Workload, objects: list[Json], warnings: list[str]) -> str:
    prose = [f"{workload.recipe.name} for GKE, from tpuctl {__version__}.", BILLING, *warnings]
    fill = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False).fill
    parts = [fill(text) for text in prose]
    parts += [
        f"{fill(what)}:\n{textwrap.indent(command, '  ')}" for what, command in commands(workload).items()
    ]
    header = "".join(f"# {line}".rstrip() + "\n" for line in "\n\n".join(parts).splitlines())
    return header + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=200)


def commands(workload: Workload) -> dict[str, str]:
    """Return the shell commands that must run before `kubectl apply`, by what they are for."""
    pools = "\n".join(_node_pool(workload, capacity) for capacity in workload.recipe.tpu.capacity)
    region = region_of(workload.zones[0])
    found = {f"With CLUSTER set to a Standard cluster in {region}, make the node pools": pools}
    if workload.secrets:
        needed = (
            "Make the secret" if any(workload.secrets.values()) else "If the model is gated, make the secret"
        )
        found[f"{needed}, in bash"] = _secret(workload)
    if workload.buckets:
        needs = "The cluster needs Workload Identity and the GcsFuseCsiDriver add-on"
        found[f"{needs}. With PROJECT_ID, PROJECT_NUMBER and NAMESPACE set, open the buckets"] = _grants(
            workload
        )
    if workload.is_a_slice:
        found["Install LeaderWorkerSet, unless the cluster has it"] = (
            "kubectl apply --server-side -f https://github.com/kubernetes-sigs/lws/releases/download/v0.9.0/manifests.yaml"
        )
    if len(set(workload.replicas)) > 1:
        adapter = "the Custom Metrics Stackdriver Adapter with roles/monitoring.viewer"
        found[f"The autoscaler needs Managed Prometheus, and {adapter}"] = (
            "kubectl apply -f https://raw.githubusercontent.com/GoogleCloudPlatform/k8s-stackdriver/master/"
            "custom-metrics-stackdriver-adapter/deploy/production/adapter_new_resource_model.yaml"
        )
    return found


def _node_pool(workload: Workload, capacity: str) -> str:
    """Return the command for pools that start empty and grow up to the replicas and the surge."""
    tpu = workload.recipe.tpu
    nodes = workload.nodes
    count = workload.replicas[1] + workload.surge
    name = f"{workload.name[:24].rstrip('-')}-{capacity}"
    sizes = [
        f"--node-locations={','.join(workload.zones)}",
        "--total-min-nodes=0",
        f"--total-max-nodes={count}",
    ]
    if workload.is_a_slice:
        sizes = [
            f"--node-locations={workload.zones[0]}",
            f"--tpu-topology={nodes.topology}",
            "--min-nodes=0",
            f"--max-nodes={nodes.hosts}",
        ]
    bought = _CAPACITY_FLAGS[capacity]
    if capacity == "reserved" and tpu.reservation:
        bought = ["--reservation-affinity=specific", f"--reservation={tpu.reservation}"]
    labels = ",".join(f"{key}={value}" for key, value in tpu.labels.items())
    disk = _SYSTEM_GB + math.ceil(workload.weights_bytes * 1.25 / 1e9)
    groups = [
        [
            f"--location={region_of(workload.zones[0])}",
            *([f"--project={tpu.project}"] if tpu.project else []),
        ],
        [
            f"--machine-type={nodes.machine_type}",
            f"--disk-size={disk}GB",
            "--num-nodes=0",
            "--enable-autoscaling",
        ],
        sizes,
        [*bought, *([f"--labels={labels}"] if labels else [])],
    ]
    flags = " \\\n  ".join(['--cluster="$CLUSTER"', *map(shlex.join, groups)])
    if workload.is_a_slice:  # each is a pool of its own
        return f'for n in $(seq {count}); do gcloud container node-pools create "{name}-$n" {flags}\ndone'
    return f"gcloud container node-pools create {name} {flags}"


def _secret(workload: Workload) -> str:
    """Return the command, which passes each value through a pipe and so keeps it out of any command line."""
    listed = {secret.name: secret for secret in workload.recipe.secrets}
    reading = []  # first, since kubectl would store an empty value where the pipe fails
    parts = [f"kubectl create secret generic {workload.secret_name}"]
    for name in workload.secrets:
        secret = listed.get(name)
        variable = secret.source if secret else name
        if secret and (version := secret.version_in(workload.recipe.tpu.project or "-")):
            _, project, _, stored, _, number = version.split("/")
            where = [] if project == "-" else [f"--project={project}"]
            access = ["gcloud", "secrets", "versions", "access", number, f"--secret={stored}", *where]
            variable = f"value_of_{name}"
            reading.append(f"{variable}=$({shlex.join(access)})")
        elif name == RAY_TOKEN and not secret:
            reading.append(f"{variable}=$(openssl rand -hex 24)")
        else:
            reading.append(f': "${{{variable}:?}}"')
        parts.append(f'--from-file={name}=<(printf %s "${variable}")')
    return " &&\n".join([*reading, " \\\n  ".join(parts)])


def _grants(workload: Workload) -> str:
    pool = "projects/$PROJECT_NUMBER/locations/global/workloadIdentityPools/$PROJECT_ID.svc.id.goog"
    member = f'"principal://iam.googleapis.com/{pool}/subject/ns/$NAMESPACE/sa/{workload.name}"'
    grants = {(one.name, "objectViewer" if one.is_read_only else "objectUser") for one in workload.buckets}
    return "\n".join(
        f"gcloud storage buckets add-iam-policy-binding gs://{name} --role=roles/storage.{role} \\\n"
        f"  --member={member}"
        for name, role in sorted(grants)
    )
