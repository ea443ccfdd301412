"""Exporting recipes for GKE in this process, and finding things in the manifests."""

from unittest import mock

from tpuctl.app import gke_export
from tpuctl.recipe.loader import Overrides, load
from tpuctl.recipe.shipped import shipped_recipes

EXPORTABLE = [name for name in shipped_recipes() if len(load(name, Overrides()).serve) == 1]


def export(name, *sets, image=None):
    """As on a machine that cannot reach the Hub."""
    with mock.patch.object(gke_export, "look_up_models", return_value=[]):
        return gke_export.export(load(name, Overrides(list(sets))), None, image, skip_checks=True)


def of_kind(objects, kind):
    return next((one for one in objects if one["kind"] == kind), None)


def serving_pod(objects):
    if deployment := of_kind(objects, "Deployment"):
        return deployment["spec"]["template"]
    return of_kind(objects, "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]["leaderTemplate"]


def vllm_command(objects):
    (container,) = serving_pod(objects)["spec"]["containers"]
    return ([] if container["command"][0] == "sh" else container["command"]) + container["args"]
