"""Where a deployment runs. This is Google Cloud; the sandbox overrides what it does differently."""

from collections.abc import Collection

from tpuctl.cloud import gcloud_config
from tpuctl.plan.plan import RAY_PORT
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.ssh import Via
from tpuctl.state.record import Record

DEFAULT_PUBLIC_PORT = 8443


class Platform:
    has_real_hosts = True  # with images, buckets, a way in and an installed vLLM, all of which can be checked
    is_free = False
    iap_route: Via = "iap"  # what `ssh.via: iap` comes to
    exported_fields: tuple[str, ...] = ("zones", "runtime_version", "project")  # of `tpu`

    def default_project(self) -> str | None:
        return gcloud_config.project()

    def default_zone(self) -> str | None:
        return gcloud_config.setting("compute", "zone")

    def adapt(
        self, recipe: Recipe, before: Record | None, run_setup: bool, embedders: Collection[str] = ()
    ) -> tuple[Recipe, str | None]:
        """Return the recipe as it runs here, and a notice of the changes. `embedders` are served names."""
        return recipe, None

    def ray_port(self, before: Record | None) -> int | None:
        return RAY_PORT

    def public_port(self) -> int:
        """Return the port of `expose` when the user names none."""
        return DEFAULT_PUBLIC_PORT

    def haproxy(self) -> str | None:
        """Return the HAProxy that a service's controller runs, or None if it installs Debian's."""
        return None
