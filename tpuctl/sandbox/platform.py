"""What the sandbox does differently from Google Cloud, beside having its own endpoint and credentials."""

import os
import shutil
from collections.abc import Collection

from tpuctl.errors import UsageError
from tpuctl.plan.platform import Platform
from tpuctl.recipe.models import Recipe
from tpuctl.sandbox import overlay
from tpuctl.sandbox.control import require_extra
from tpuctl.state.record import Record

PROJECT = "sandbox"


class SandboxPlatform(Platform):
    has_real_hosts = False
    is_free = True
    iap_route = "internal"
    exported_fields = ("zones", "runtime_version")

    def default_project(self) -> str:
        return PROJECT

    def default_zone(self) -> None:
        return None

    def adapt(
        self, recipe: Recipe, before: Record | None, run_setup: bool, embedders: Collection[str] = ()
    ) -> tuple[Recipe, str]:
        require_extra()
        if recipe.service:
            self.haproxy()
        swapped, swaps = overlay.overlay(recipe, before, run_setup, embedders)
        return swapped, "\n  ".join(["This is the sandbox: no Google Cloud, no TPU and no cost.", *swaps])

    def ray_port(self, before: Record | None) -> int | None:
        return overlay.ray_port(before)

    def public_port(self) -> int:
        return overlay.free_port()

    def haproxy(self) -> str:
        if found := shutil.which("haproxy", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
            return os.path.abspath(found)
        raise UsageError(
            "A service in the sandbox runs the real HAProxy, and there is none on the PATH.",
            "Install version 2.6 or later: `sudo apt-get install haproxy`, or `brew install haproxy`.",
        )
