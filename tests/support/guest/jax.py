"""A JAX that sees the devices named in FAKE_DEVICES."""

import os
from types import SimpleNamespace


def local_devices():
    platforms = os.environ.get("FAKE_DEVICES", "tpu").split(",")
    return [SimpleNamespace(platform=platform, device_kind="TPU v6 lite") for platform in platforms]
