"""Bringing the VM to a plan: each step that is missing runs as its own task, beside the others."""

import importlib
import os
import shutil
import time
from pathlib import Path

from . import docker
from .layout import Layout
from .machine import sync_disks
from .protocol import AgentError, StepSpec, TaskResult, TaskState, fingerprint
from .tasks import Task
from .worker import Worker

# A kind's module is imported only by the task that runs it, which keeps every status poll quick.
_KINDS = {
    "files": ("setup", "place_files"),
    "host_script": ("setup", "run_host_script"),
    "runtime_script": ("setup", "run_runtime_script"),
    "none": ("setup", "use_host"),
    "pip": ("install_pip", "install"),
    "source": ("install_source", "install"),
    "docker": ("install_docker", "pull"),
    "docker_packages": ("install_docker", "add_packages"),
    "flags": ("flags", "check"),
    "compile_cache": ("compile_cache", "restore"),
    "devices": ("chip_numbers", "check_devices"),
    "hub_weights": ("weights", "download"),
    "keep_weights": ("keep_weights", "save"),
    "disks": ("mounts", "mount_disks"),
    "buckets": ("mounts", "mount_buckets"),
    "bucket_weights": ("weights", "copy_from_bucket"),
    "sent_weights": ("sent_weights", "receive"),
    "local_weights": ("weights", "find"),
    "controller": ("install_controller", "install"),
}
_WRITE_WITHOUT_SYNC = (
    "files",
    "host_script",
    "runtime_script",
    "pip",
    "source",
    "docker",
    "docker_packages",
    "controller",
)


def stale(layout: Layout, steps: list[StepSpec]) -> dict[str, str]:
    """Return the steps that must be started, each with the fingerprint that it should have."""
    wanted: dict[str, str] = {}
    due: dict[str, str] = {}
    for step in steps:
        name = step["name"]
        wanted[name] = fingerprint(step["kind"], step["params"], [wanted[used] for used in step["uses"]])
        task = Task(layout, "steps", name)
        state = task.state()
        same = state.get("fingerprint") == wanted[name] and not any(used in due for used in step["uses"])
        if not (same and (state["status"] == "running" or _is_still_done(task, state))):
            due[name] = wanted[name]
    return due


def apply(layout: Layout, steps: list[StepSpec], only: list[str] | None = None) -> list[str]:
    """Start what is missing, or `only` those of it, and return the names of the steps that were started."""
    for step in steps:
        if step["kind"] not in _KINDS:
            raise AgentError(f"This agent has no step of kind {step['kind']}.")
    due = {name: wanted for name, wanted in stale(layout, steps).items() if only is None or name in only}
    planned = {step["name"] for step in steps}
    for task in Task.all(layout, "steps"):
        if task.name in due or task.name not in planned:
            task.stop()  # all of them first: none may go on with what another is about to replace
        if task.name not in planned:
            shutil.rmtree(task.folder)
    for step in steps:
        if step["name"] in due:
            Task(layout, "steps", step["name"]).start(step, due[step["name"]])
    return list(due)


def perform(worker: Worker) -> TaskResult | None:
    step: StepSpec = worker.task.spec()
    for name in [*step["uses"], *step["after"]]:
        earlier = Task(worker.layout, "steps", name)
        while (status := earlier.state()["status"]) == "running":
            time.sleep(0.05)
        if status != "done":
            return None
    worker.progress("")
    module, function = _KINDS[step["kind"]]
    result: TaskResult = getattr(importlib.import_module(f"{__package__}.{module}"), function)(worker, step)
    if step["kind"] in _WRITE_WITHOUT_SYNC:
        sync_disks()
    return result


def _is_still_done(task: Task, state: TaskState) -> bool:
    """Whether a step is done and what it made is still there. A reboot or a user may have removed it."""
    if state["status"] != "done":
        return False
    result = state["result"]
    if "not_saved" in result or (result.get("is_saving") and not task.alive()):
        return False
    image = result.get("runtime", {}).get("image")
    if image and not docker.inspect_image(image):
        return False
    if not all(map(os.path.ismount, result.get("mounts", []))):
        return False
    if _was_downloaded_in_part(result):
        return False
    return all(Path(path).exists() for path in result.get("made", []))


def _was_downloaded_in_part(result: TaskResult) -> bool:
    """Whether the model needs weights in subfolders, which an earlier tpuctl did not fetch."""
    if "weight_bytes" not in result or "beside_config" in result or result["made"] == [result["path"]]:
        return False
    from .model_files import missing_parts

    return bool(missing_parts(Path(result["path"])))
