"""The pod that runs vLLM, or on a slice one host's part of Ray."""

import math
import re
from pathlib import PurePosixPath
from typing import Any

from tpuctl.engines.registry import engine_of
from tpuctl.engines.vllm import is_vllms_own
from tpuctl.gke.nodes import capacity_labels
from tpuctl.gke.workload import CACHE_FOLDER, MODEL_FOLDER, Bucket, Workload
from tpuctl.preflight.model_config import Fields

Json = dict[str, Any]
APP = "app.kubernetes.io/name"
SERVES = "app.kubernetes.io/component"
SHUTDOWN_FLAG = "shutdown-timeout"
DRAIN_SECONDS = 600
_UNLISTING_SECONDS = 15  # for the Service to stop sending requests, before vLLM hears of its end
_PROBE_SECONDS = 10
_TPU = "google.com/tpu"

# vLLM is given a folder, since its JAX loader ignores --revision. Many repositories hold several copies.
_DOWNLOAD = """\
import sys
from huggingface_hub import list_repo_files, snapshot_download
repo, revision, form, folder = sys.argv[1:]
weights = [name for name in list_repo_files(repo, revision=revision) if name.endswith(".safetensors")]
mistrals = [name for name in weights if name.startswith("consolidated")]
others = [name for name in weights if "/" not in name and name not in mistrals]
skip = ["original/*", "metal/*", "onnx/*", "openvino/*", "*.pth", "*.gguf"]
skip += ["*.h5", "*.msgpack", "*.ot", "*.tflite"]
skip += ["pytorch_model*.bin"] if weights else []
skip += (others if form == "mistral" else mistrals) if mistrals and others else []
snapshot_download(repo, revision=revision, local_dir=folder, ignore_patterns=skip)
"""
# For a vLLM that may lack the flag, and would cut its answers on SIGTERM.
_WAIT_FOR_ANSWERS = """\
import re, sys, time, urllib.request
port, first, most = map(int, sys.argv[1:])
time.sleep(first)
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for _ in range(most):
    figures = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10).read().decode()
    if not any(map(float, re.findall(r"(?m)^vllm:num_requests_(?:running|waiting){.*} (.+)", figures))):
        break
    time.sleep(1)
"""
_FOR_THE_DOWNLOAD = ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_RAY = 'ray start --node-ip-address="$VLLM_HOST_IP" --disable-usage-stats'
_LEADER = f"""\
set -e
{_RAY} --head --port=6379 --include-dashboard=false
python3 - <<'END'
import os, time, ray
ray.init(address="auto", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["LWS_GROUP_SIZE"]):
    time.sleep(2)
END
exec "$@"
"""
_WORKER = f"""\
connect='import socket, sys; socket.create_connection((sys.argv[1], 6379), 5)'
until python3 -c "$connect" "$LWS_LEADER_ADDRESS" 2>/dev/null; do sleep 2; done
exec {_RAY} --block --address="$LWS_LEADER_ADDRESS:6379"
"""


def command_line(workload: Workload) -> list[str]:
    """Return `up`'s own command line, but listening on the pod's address."""
    server = workload.server
    argv = engine_of(server).command(
        server, MODEL_FOLDER if server.is_downloaded else server.model, workload.args
    )
    argv[argv.index("127.0.0.1", -4)] = "0.0.0.0"
    if is_vllms_own(server.launcher or argv):  # its folder on the VM is not in the image
        argv[0] = PurePosixPath(argv[0]).name
    return argv


def template(workload: Workload, serves: bool = True) -> Json:
    """Return a pod template. One that does not serve is a slice's further host."""
    spec = {
        "serviceAccountName": workload.name,
        "enableServiceLinks": False,  # a Service called vllm would set VLLM_PORT
        "terminationGracePeriodSeconds": (_vllms_own_wait(workload) or DRAIN_SECONDS)
        + 3 * _UNLISTING_SECONDS,
        **_placement(workload),
        **({"initContainers": [_download(workload)]} if workload.server.from_hub else {}),
        "containers": [_container(workload) | (_server(workload) if serves else _ray_worker())],
        "volumes": [{"name": name, **source} for name, _, source in _volumes(workload)],
    }
    metadata: Json = {"labels": {APP: workload.name, SERVES: "server" if serves else "worker"}}
    if workload.buckets:  # with no limits on the sidecar, which reads the weights
        unlimited = {f"gke-gcsfuse/{what}-limit": "0" for what in ("cpu", "memory", "ephemeral-storage")}
        metadata["annotations"] = {"gke-gcsfuse/volumes": "true", **unlimited}
    return {"metadata": metadata, "spec": spec}


def _vllms_own_wait(workload: Workload) -> int:
    return Fields({**workload.server.args, **workload.args}).number(SHUTDOWN_FLAG)


def _placement(workload: Workload) -> Json:
    tpu = workload.recipe.tpu
    selector = {
        "cloud.google.com/gke-tpu-accelerator": workload.nodes.accelerator,
        "cloud.google.com/gke-tpu-topology": workload.nodes.topology,
    }
    first = capacity_labels(tpu, tpu.capacity[0])
    found: Json = {"nodeSelector": selector | (first if len(tpu.capacity) == 1 else {})}
    if first and len(tpu.capacity) > 1:
        terms = [{"key": key, "operator": "In", "values": [value]} for key, value in first.items()]
        preferred = [{"weight": 100, "preference": {"matchExpressions": terms}}]
        found["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    taints = [_TPU, *(["cloud.google.com/gke-spot"] if "spot" in tpu.capacity else [])]
    found["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    if len(workload.zones) > 1 and not workload.is_a_slice:
        found["topologySpreadConstraints"] = [
            {
                "maxSkew": 1,
                "topologyKey": "topology.kubernetes.io/zone",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {APP: workload.name}},
            }
        ]
    return found


def _container(workload: Workload) -> Json:
    server = workload.server
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        **engine_of(server).environment(server, MODEL_FOLDER, CACHE_FOLDER),
        **workload.env,
        **workload.recipe.env,
    }
    own_address = []
    if workload.is_a_slice:
        env |= {"TPU_MULTIHOST_BACKEND": "ray", "JAX_PLATFORMS": "", "RAY_AUTH_MODE": "token"}
        own_address = [{"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    return {
        "name": "vllm",
        "image": workload.image,
        "env": [*_variables(workload, env), *own_address],
        "resources": {kind: {_TPU: workload.nodes.chips} for kind in ("requests", "limits")},
        "volumeMounts": [{"name": name, "mountPath": folder} for name, folder, _ in _volumes(workload)],
    }


def _server(workload: Workload) -> Json:
    argv = command_line(workload)
    start = ["sh", "-c", _LEADER, "sh"] if workload.is_a_slice else [argv.pop(0)]

    waits = [workload.server.port, _UNLISTING_SECONDS, 0 if _vllms_own_wait(workload) else DRAIN_SECONDS]
    before_the_end = (
        ["python3", "-c", _WAIT_FOR_ANSWERS, *map(str, waits)] if waits[-1] else ["sleep", str(waits[1])]
    )

    def probe(seconds: float) -> Json:
        return {
            "httpGet": {"path": "/health", "port": "http"},
            "periodSeconds": _PROBE_SECONDS,
            "timeoutSeconds": _PROBE_SECONDS,
            "failureThreshold": math.ceil(seconds / _PROBE_SECONDS),
        }

    return {
        "command": list(map(_literal, start)),
        "args": list(map(_literal, argv)),
        "ports": [{"name": "http", "containerPort": workload.server.port}],
        "startupProbe": probe(workload.recipe.limits.ready),
        "readinessProbe": probe(30),
        "livenessProbe": probe(600),  # a new shape can be compiled while it serves
        "lifecycle": {"preStop": {"exec": {"command": before_the_end}}},
    }


def _ray_worker() -> Json:
    return {"command": ["sh", "-c", _WORKER]}


def _download(workload: Workload) -> Json:
    server = workload.server
    env = {name: value for name, value in workload.recipe.env.items() if name.upper() in _FOR_THE_DOWNLOAD}
    words = [
        server.model,
        workload.commit or server.revision or "main",
        workload.weights_format,
        MODEL_FOLDER,
    ]
    return {
        "name": "weights",
        "image": workload.image,
        "command": ["python3", "-c", _DOWNLOAD],
        "args": list(map(_literal, words)),
        "env": _variables(workload, env),
        "volumeMounts": [{"name": "model", "mountPath": MODEL_FOLDER}],
    }


def _variables(workload: Workload, env: dict[str, str]) -> list[Json]:
    plain = {name: value for name, value in env.items() if name not in workload.secrets}
    return [
        *({"name": name, "value": _literal(value)} for name, value in plain.items()),
        *(
            {
                "name": name,
                "valueFrom": {
                    "secretKeyRef": {"name": workload.secret_name, "key": name, "optional": not is_required}
                },
            }
            for name, is_required in workload.secrets.items()
        ),
    ]


def _volumes(workload: Workload) -> list[tuple[str, str, Json]]:
    """Return each volume's name, its folder in the container, and its source."""
    found: list[tuple[str, str, Json]] = [
        (
            "shm",
            "/dev/shm",
            {
                "emptyDir": {
                    "medium": "Memory",
                    "sizeLimit": _quantity(workload.recipe.install.shm_size or "16gb"),
                }
            },
        )
    ]
    if workload.server.from_hub:
        found.append(("model", MODEL_FOLDER, {"emptyDir": {}}))
    if not workload.recipe.cache.bucket:  # it outlives a restart of the container
        found.append(("cache", CACHE_FOLDER, {"emptyDir": {}}))
    return found + [
        (f"bucket-{n}", one.folder, _fuse(one)) for n, one in enumerate(workload.buckets, start=1)
    ]


def _fuse(bucket: Bucket) -> Json:
    folder = bucket.url.partition("/")[2].strip("/")
    options = ",".join(["implicit-dirs", *([f"only-dir={folder}"] if folder else [])])
    attributes = {"bucketName": bucket.name, "mountOptions": options}
    return {
        "csi": {
            "driver": "gcsfuse.csi.storage.gke.io",
            "readOnly": bucket.is_read_only,
            "volumeAttributes": attributes,
        }
    }


def _quantity(size: str) -> str:
    """Return one of Docker's sizes, whose units are binary, as Kubernetes writes it."""
    amount, unit = re.findall(r"([\d.]+)([kmgt]?)", size.lower())[0]
    return f"{amount}{unit.upper()}i" if unit else str(amount)


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and takes $$ for $."""
    return text.replace("$", "$$") if re.search(r"\$[$(]", text) else text
