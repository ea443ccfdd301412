"""Changing a recipe so that it runs in the sandbox, and describing each change."""

import importlib.util
import os
import re
import socket
import sys
from collections.abc import Collection

from tpuctl.recipe import sharing
from tpuctl.recipe.accelerators import hosts_of
from tpuctl.recipe.bench import Bench
from tpuctl.recipe.install import Install
from tpuctl.recipe.models import Cache, Recipe
from tpuctl.recipe.serve import Server
from tpuctl.state.record import Record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_NO_ADAPTER = os.devnull  # a path that every VM has
_STOOD_IN_FOR = ("vllm", "tpu-inference-server")
_REQUESTS = 8
_INPUT_TOKENS = 64
_OUTPUT_TOKENS = 16
# With these, a recipe could run its own code, write outside the sandbox, or divert the user's token.
_POTENT = re.compile(
    r"PATH|HOME|ENV|IFS|SHELL.*|BASH.*|PS4|TE?MP(DIR)?|GCONV_PATH|HF_ENDPOINT|GCE_.*|CLOUDSDK_.*|.*_PROXY"
    r"|(PYTHON|LD_|DYLD_|GLIBC_|MALLOC_|XDG_|OPENSSL_|SSL|MKL_|KMP_|GOMP_|INTEL_|TPUCTL_).*",
    re.IGNORECASE,
)


def overlay(
    recipe: Recipe, existing: Record | None, run_commands: bool, embedders: Collection[str] = ()
) -> tuple[Recipe, list[str]]:
    """Return the recipe to run, and a line for each thing that was swapped."""
    install = recipe.install
    swaps = [
        f"TPU: a folder and processes on this machine stand in for {recipe.tpu.type}",
        f"install: {install.method} is skipped, and a small CPU server stands in for the real one",
    ]
    models = {
        server.served_name: EMBEDDER if server.served_name in embedders or server.model == EMBEDDER else MODEL
        for server in recipe.serve
    }
    swaps += [f"model: {model} answers under the name {name}" for name, model in models.items()]
    if adapters := [name for server in recipe.serve for name in server.adapters]:
        swaps.append(f"adapters: {', '.join(adapters)} can be asked for, and change no answer")
    if recipe.serve and hosts_of(recipe.tpu.type) > 1:
        skipped = "Ray: skipped. On Linux, `pip install ray` gives a real one"
        swaps.append("Ray: real, on loopback" if _has_ray() else skipped)
    if recipe.service:
        swaps.append("controller: the same, with this machine's HAProxy, and a stand-in for systemd")
    held_back = {
        "install.setup": install.setup.host or install.setup.runtime,
        "install.files": install.files,
        "serve.launcher": any(server.launcher for server in recipe.serve),
        "serve.command": any(server.command for server in recipe.serve),
        "ssh.via": isinstance(recipe.ssh.via, dict),
        **{f"env.{name}": True for name in recipe.env if _POTENT.fullmatch(name)},
    }
    if named := [field for field, used in held_back.items() if used]:
        verb = "run on this machine, as asked" if run_commands else "dropped (--run-setup runs them here)"
        swaps.append(f"{verb}: {', '.join(named)}")
    unused = [
        f"install.{field}" for field in ("mounts", "docker_args", "packages") if getattr(install, field)
    ]
    unused += ["serve.download_dir" for server in recipe.serve if server.download_dir]
    storage = {
        "cache.bucket": recipe.cache.bucket,
        "cache.weights": recipe.cache.weights,
        "tpu.disks": recipe.tpu.disks,
    }
    unused += [field for field, used in storage.items() if used]
    if recipe.ssh.via == "iap" or not (recipe.ssh.via or recipe.tpu.public_ip):
        swaps.append("ssh.via: the internal address stands in for IAP")
    managed = [secret.name for secret in recipe.secrets if secret.version_in("")]
    if managed:
        swaps.append(
            f"Secret Manager: made-up values for {', '.join(managed)}, but your own HF_TOKEN if you have one"
        )
    bench = _small(recipe.bench)
    if recipe.bench not in (bench, Bench()):
        swaps.append(
            f"bench: at most {_REQUESTS} requests of {_INPUT_TOKENS} tokens in and {_OUTPUT_TOKENS} out"
        )
    if unused:
        swaps.append(f"dropped: {', '.join(unused)}")

    kept = {"setup": install.setup, "files": install.files} if run_commands else {}
    had = existing.model_ports if existing else {}
    ports: dict[str, int] = {}
    for group in sharing.processes(recipe.serve):
        names = [server.served_name for server in group]
        port = next((had[name] for name in names if name in had and had[name] not in ports.values()), None)
        ports |= dict.fromkeys(names, port or free_port())
    swapped = {
        "install": Install(method="none", check_devices=False).model_copy(update=kept),
        "serve": [
            _server(server, models[server.served_name], ports[server.served_name], run_commands)
            for server in recipe.serve
        ],
        "cache": Cache(),
        "tpu": recipe.tpu.model_copy(update={"disks": []}),
        "ssh": recipe.ssh.model_copy(
            update={"via": "internal"} if held_back["ssh.via"] and not run_commands else {}
        ),
        "secrets": [
            secret.model_copy(update={"source": secret.name})
            if secret.name == "HF_TOKEN" and secret.name in managed
            else secret
            for secret in recipe.secrets
        ],
        "bench": bench,
        "env": {
            name: value for name, value in recipe.env.items() if run_commands or not _POTENT.fullmatch(name)
        },
    }
    return recipe.model_copy(update=swapped), swaps


def ray_port(existing: Record | None) -> int | None:
    """Return the deployment's Ray port or a free one, or None where the sandbox has no Ray."""
    if not _has_ray():
        return None
    return (existing and existing.ray_port) or free_port()


def _has_ray() -> bool:
    return sys.platform == "linux" and importlib.util.find_spec("ray") is not None


def _small(bench: Bench) -> Bench:
    """Shrink the workload, since a TPU's would take a CPU hours."""
    smaller = {
        "requests": min(bench.requests or _REQUESTS, _REQUESTS),
        "input_tokens": list(dict.fromkeys(min(length, _INPUT_TOKENS) for length in bench.input_tokens)),
        "output_tokens": min(bench.output_tokens, _OUTPUT_TOKENS),
    }
    return bench.model_copy(update=smaller)


def _server(server: Server, model: str, port: int, run_commands: bool) -> Server:
    adapters = dict.fromkeys(server.adapters, _NO_ADAPTER)
    small = {
        "model": model,
        "name": server.served_name,
        "revision": None,
        "download_dir": None,
        "adapters": adapters,
    }
    if server.command and run_commands:  # it may not heed $PORT
        return server.model_copy(update={**small, "model": server.model and model})
    if server.engine not in _STOOD_IN_FOR:
        server = server.model_copy(update={"engine": "vllm", "command": None, "health": None, "args": {}})
    launcher = server.launcher if run_commands else []
    # The VM's loopback is this machine's, so the recipe's port would collide with the tunnel's.
    return server.model_copy(update={**small, "port": port, "launcher": launcher})


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port
