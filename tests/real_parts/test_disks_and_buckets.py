"""Real block devices, a bucket's weights, and the mount of a bucket."""

import contextlib
import json
import subprocess

import pytest

from tests.support.hub import CONFIG
from tests.support.project import Project, steps_of
from tests.support.storage import FakeStorage
from tests.support.tools import need_program


@pytest.fixture
def disk(project, tmp_path):
    """Makes the next of the VM's disks, and gives its image."""
    losetup, devices = need_program("losetup", "mount"), []

    def make():
        image = tmp_path / f"disk-{len(devices)}"
        with image.open("wb") as file:
            file.truncate(200 << 20)
        devices.append(subprocess.check_output([losetup, "--find", "--show", image], text=True).strip())
        project.machines.disks = devices
        return image

    yield make
    for device in devices:
        subprocess.run([losetup, "--detach", device], check=True)


def test_a_blank_disk_is_formatted_once_and_keeps_the_weights(project, cli, disk, hub):
    disk()
    recipe = project.recipe(
        tpu={"type": "v6e-1", "disks": "data"}, cache={"weights": "/mnt/disks/data/weights"}
    )
    assert "it was blank" in cli("up", recipe, "--no-tunnel").err
    assert project.server()["argv"][1].startswith("/mnt/disks/data/weights/")
    downloads = len(hub.downloads())

    project.cloud.reboot()
    again = cli("up", recipe, "--no-tunnel")
    assert "Disks" in steps_of(again, "done") and "blank" not in again.err
    cli("down", "--force")
    cli("up", recipe, "--no-tunnel", "--set=tpu.disks=data:/mnt/disks/data:ro")
    assert "model.safetensors" in project.server()["weights"] and len(hub.downloads()) == downloads


def test_a_disk_with_data_and_no_file_system_is_not_touched(project, cli, disk):
    image = disk()
    with image.open("r+b") as file:
        file.seek(100 << 20)
        file.write(b"precious")
    before = image.read_bytes()

    assert (
        "It is left as it is" in cli("up", project.recipe(tpu={"type": "v6e-1", "disks": "data"}), code=5).err
    )
    assert image.read_bytes() == before


def test_weights_from_a_bucket_and_a_mounted_one(cli):
    with (
        contextlib.closing(FakeStorage()) as storage,
        contextlib.closing(Project(cli, env=storage.env)) as project,
    ):
        cli.env.update(storage.env)
        gcsfuse = (
            'printf \'#!/bin/sh\\nfor last; do :; done; mount -t tmpfs none $last; echo "$@" > '
            "$last/asked' > /tmp/g$$"
        )
        setup = {"host": f'{gcsfuse}; sudo install /tmp/g$$ "${{PATH%%:*}}/gcsfuse"; rm /tmp/g$$'}
        install = {"method": "none", "mounts": "gs://bucket/in:/mnt/in:ro", "setup": setup}
        install["gcsfuse_args"] = "--max-conns-per-host=0"
        recipe = project.recipe(install, {"model": "gs://bucket/model"})
        assert "There is no gs://bucket/model/config.json" in cli("up", recipe, code=2).err
        files = {
            "config.json": json.dumps(CONFIG).encode(),
            "model.safetensors": b"w" * 99,
            "pytorch_model.bin": b"copy",
        }
        storage.objects |= {("bucket", f"model/{name}"): data for name, data in files.items()}

        cli("up", recipe, "--no-tunnel")
        assert [name for name in project.server()["weights"] if name[0] != "."] == [
            "config.json",
            "model.safetensors",
        ]
        asked = cli("ssh", "--", "cat", "/mnt/in/asked").out
        assert asked.endswith("-o ro --only-dir=in bucket /mnt/in\n")
        assert "--max-conns-per-host=0" in asked.split()
