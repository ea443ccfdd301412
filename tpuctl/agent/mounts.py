"""The steps that mount data disks and buckets."""

import os
import shutil
import sys
import time
from pathlib import Path

from . import web
from .environment import apt_install
from .layout import read_json, write_json
from .machine import as_root
from .protocol import AgentError, Json, StepSpec, TaskResult
from .worker import Worker, require_success

_DEVICES = Path("/dev/disk/by-id")
_GCSFUSE = "https://github.com/GoogleCloudPlatform/gcsfuse/releases/download/v2.5.3/gcsfuse_2.5.3_amd64.deb"
_NO_SIGNATURE = 2  # blkid's status
_WITHOUT_ITS_LOG = {"ext3": ",noload", "ext4": ",noload", "xfs": ",norecovery"}  # replaying one would write


def mount_disks(worker: Worker, step: StepSpec) -> TaskResult:
    disks = step["params"]["disks"]
    notes = []
    for number, disk in enumerate(disks, start=1):
        device = _DEVICES / f"google-persistent-disk-{number}"
        is_new = not os.path.ismount(disk["mount"]) and _mount_disk(worker, disk, device)
        formatted = " (it was blank, and is now ext4)" if is_new else ""
        notes.append(f"{disk['name']} at {disk['mount']}{formatted}")
    return {"mounts": [disk["mount"] for disk in disks], "summary": ", ".join(notes)}


def mount_buckets(worker: Worker, step: StepSpec) -> TaskResult:
    if not shutil.which("gcsfuse"):
        _install_gcsfuse(worker)
    mounts = step["params"]["mounts"]
    for source, folder, read_only in mounts:
        bucket, _, inside = source.partition("/")
        if os.path.ismount(folder):
            _unmount_gcsfuse(worker, folder)
        _require_empty(worker, folder)
        write_json(worker.layout.mounts, [*read_json(worker.layout.mounts, []), folder])
        owner = [f"--uid={os.getuid()}", f"--gid={os.getgid()}"]
        argv = ["gcsfuse", "--implicit-dirs", *owner, "-o", "allow_other"]
        argv += step["params"].get("gcsfuse_args", [])
        if read_only:
            argv += ["-o", "ro"]
        if inside:
            argv.append(f"--only-dir={inside.strip('/')}")
        role = "objectViewer" if read_only else "objectUser"
        require_success(
            f"Mounting gs://{source}",
            worker.run(_root([*argv, bucket, folder]), keep_children=True),
            f"The bucket must exist, and the VM's service account needs roles/storage.{role} on it.",
        )
    return {
        "mounts": [folder for _, folder, _ in mounts],
        "summary": ", ".join(f"gs://{s} at {f}" for s, f, _ in mounts),
    }


def _mount_disk(worker: Worker, disk: Json, device: Path) -> bool:
    """Mount a disk, and return whether it was blank and had to be formatted."""
    for _ in range(150):
        if device.exists():
            break
        time.sleep(0.2)
    else:
        raise AgentError(f"The VM has no {device}, so disk {disk['name']} is not attached.")
    status, found = _probe(worker, device)
    partitions = sorted(device.parent.glob(f"{device.name}-part*"))
    if "PTTYPE" in found and len(partitions) == 1:
        device = partitions[0]
        found = _probe(worker, partitions[0])[1]
    read_only = disk["mode"] == "read-only"
    is_new = False
    if status == _NO_SIGNATURE and not read_only and _is_blank(worker, device):
        worker.check(f"Formatting {disk['name']}", _root(["mkfs.ext4", "-q", "-m", "0", str(device)]))
        is_new = True
    elif found.get("USAGE") != "filesystem":
        raise AgentError(
            f"Disk {disk['name']} has no one file system to mount, and is not blank or not writable. "
            "It is left as it is.",
            "Mount or format it yourself, on another VM.",
        )
    _require_empty(worker, disk["mount"])
    options = f"ro{_WITHOUT_ITS_LOG.get(found.get('TYPE', ''), '')}" if read_only else "defaults"
    worker.check(f"Mounting {disk['name']}", _root(["mount", "-o", options, str(device), disk["mount"]]))
    if is_new:
        worker.check("chown", _root(["chown", f"{os.getuid()}:{os.getgid()}", disk["mount"]]))
    return is_new


def _probe(worker: Worker, device: Path) -> tuple[int, dict[str, str]]:
    lines: list[str] = []
    status = worker.run(_root(["blkid", "-p", "-o", "export", str(device)]), on_line=lines.append)
    return status, dict(line.partition("=")[::2] for line in lines)


def _is_blank(worker: Worker, device: Path) -> bool:
    agent = f"PYTHONPATH={os.path.abspath(sys.argv[0])}"
    return worker.run(_root([agent, sys.executable, "-m", f"{__package__}.blank_disk", str(device)])) == 0


def _require_empty(worker: Worker, folder: str) -> None:
    worker.check(f"Making {folder}", _root(["mkdir", "-p", folder]))
    if worker.check(f"Reading {folder}", _root(["ls", "-A", folder])):
        raise AgentError(
            f"{folder} on the VM is not empty, and a mount would hide what it has.", "Choose another folder."
        )


def _unmount_gcsfuse(worker: Worker, folder: str) -> None:
    """Unmount a bucket that an earlier recipe mounted. Any other mount is an error."""
    if folder not in read_json(worker.layout.mounts, []):
        raise AgentError(f"Something is mounted at {folder} on the VM already.", "Choose another folder.")
    worker.check(f"Unmounting {folder}", _root(["umount", "-l", folder]))


def _install_gcsfuse(worker: Worker) -> None:
    worker.progress("gcsfuse")
    package = worker.task.folder / "gcsfuse.deb"
    try:
        with web.request(_GCSFUSE, {}, 60) as reply:
            content = reply.read()
    except web.Failure as failure:
        raise AgentError(
            f"The VM has no gcsfuse, and cannot download it from {failure.host}: {failure}.",
            "Install it in install.setup.host.",
        ) from None
    package.write_bytes(content)
    apt_install(worker, str(package))


def _root(argv: list[str]) -> list[str]:
    if command := as_root(["env", f"PATH={os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin", *argv]):
        return command
    raise AgentError(
        "Mounting needs root, and the VM's user has no sudo.",
        "With OS Login, that takes roles/compute.osAdminLogin.",
    )
