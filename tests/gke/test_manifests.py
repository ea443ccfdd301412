"""What `export --format gke` renders, and what it refuses."""

import json
import re

import pytest
import yaml

from tests.support.manifests import EXPORTABLE, export, of_kind, serving_pod, vllm_command
from tpuctl.engines.vllm import PINNED_VERSION
from tpuctl.errors import RecipeError
from tpuctl.gke.nodes import nodes_for
from tpuctl.recipe import accelerators

# The type, and from Google's table (kubernetes-engine/docs/concepts/plan-tpus): its topology,
# machine type and number of VMs.
GOOGLES_TABLE = {
    "tpu-v6e-slice": """v6e-1 1x1 ct6e-standard-1t 1, v6e-4 2x2 ct6e-standard-4t 1,
        v6e-8 2x4 ct6e-standard-8t 1, v6e-16 4x4 ct6e-standard-4t 4, v6e-32 4x8 ct6e-standard-4t 8,
        v6e-64 8x8 ct6e-standard-4t 16, v6e-128 8x16 ct6e-standard-4t 32,
        v6e-256 16x16 ct6e-standard-4t 64""",
    "tpu-v5-lite-podslice": """v5litepod-1 1x1 ct5lp-hightpu-1t 1, v5litepod-4 2x2 ct5lp-hightpu-4t 1,
        v5litepod-8 2x4 ct5lp-hightpu-8t 1, v5litepod-16 4x4 ct5lp-hightpu-4t 4,
        v5litepod-32 4x8 ct5lp-hightpu-4t 8, v5litepod-256 16x16 ct5lp-hightpu-4t 64""",
    "tpu-v5p-slice": """v5p-8 2x2x1 ct5p-hightpu-4t 1, v5p-16 2x2x2 ct5p-hightpu-4t 2,
        v5p-32 2x2x4 ct5p-hightpu-4t 4, v5p-64 2x4x4 ct5p-hightpu-4t 8, v5p-128 4x4x4 ct5p-hightpu-4t 16""",
    "tpu-v4-podslice": "v4-8 2x2x1 ct4p-hightpu-4t 1, v4-32 2x2x4 ct4p-hightpu-4t 4",
    "tpu7x": "tpu7x-8 2x2x1 tpu7x-standard-4t 1",
}
ROWS = [(label, *row.split()) for label, rows in GOOGLES_TABLE.items() for row in rows.split(",")]


def container_of(exported):
    return serving_pod(exported.objects)["spec"]["containers"][0]


def as_kubernetes_reads(text):
    assert not re.search(r"\$\(", text.replace("$$", "")), "a variable would be expanded"
    return text.replace("$$", "$")


@pytest.mark.parametrize(("label", "tpu_type", "topology", "machine", "hosts"), ROWS)
def test_nodes_are_as_in_googles_table(label, tpu_type, topology, machine, hosts):
    assert nodes_for(tpu_type) == (label, topology, machine, int(hosts), int(machine[-2]))


def test_every_type_that_size_can_choose_has_a_topology_of_its_chips():
    for tpu in accelerators.for_serving():
        nodes = nodes_for(tpu.name)
        chips = 1
        for side in nodes.topology.split("x"):
            chips *= int(side)
        assert chips == nodes.hosts * nodes.chips == tpu.chips


@pytest.mark.parametrize("name", EXPORTABLE)
def test_the_text_holds_the_objects_and_says_that_no_limit_follows(name):
    exported = export(name)
    pod = serving_pod(exported.objects)
    service = of_kind(exported.objects, "Service")["spec"]

    assert list(yaml.safe_load_all(exported.text)) == exported.objects
    assert "billing limits do not follow" in exported.text
    assert service["type"] == "ClusterIP" and service["selector"].items() <= pod["metadata"]["labels"].items()
    assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    probe = container_of(exported)["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 1800


def test_a_slice_is_a_group_whose_leader_alone_gets_requests():
    objects = export("llama3-70b-v6e-16").objects
    group = of_kind(objects, "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    selector = of_kind(objects, "Service")["spec"]["selector"]

    assert (group["size"], of_kind(objects, "Deployment")) == (4, None)
    assert not selector.items() <= group["workerTemplate"]["metadata"]["labels"].items()
    for template in (group["leaderTemplate"], group["workerTemplate"]):
        assert template["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "4x4"
        assert template["spec"]["containers"][0]["resources"]["limits"] == {"google.com/tpu": 4}


@pytest.mark.parametrize(
    ("sets", "label"),
    [
        (["tpu.capacity=spot"], ("cloud.google.com/gke-spot", "true")),
        (["tpu.capacity=reserved", "tpu.reservation=ours"], ("cloud.google.com/reservation-name", "ours")),
    ],
)
def test_the_capacity_chooses_the_nodes(sets, label):
    assert label in serving_pod(export("qwen2-v6e", *sets).objects)["spec"]["nodeSelector"].items()


def test_a_service_gives_a_count_or_an_autoscaler():
    fixed = export("qwen2-v6e", "limits.idle=", "service.replicas=3").objects
    assert of_kind(fixed, "Deployment")["spec"]["replicas"] == 3
    assert not of_kind(fixed, "HorizontalPodAutoscaler")

    exported = export("qwen2-v6e", "limits.idle=", "service.replicas={min: 0, max: 5}")
    scaler = of_kind(exported.objects, "HorizontalPodAutoscaler")["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (1, 5)
    assert "replicas" not in of_kind(exported.objects, "Deployment")["spec"]
    assert any("cannot go to zero" in warning for warning in exported.warnings)


def test_buckets_are_mounted_and_granted():
    exported = export("qwen2-v6e", "serve.model=gs://weights/qwen/", "cache.bucket=gs://caches")
    pod = serving_pod(exported.objects)
    mounted = [one["csi"] for one in pod["spec"]["volumes"] if "csi" in one]

    assert [(one["volumeAttributes"]["bucketName"], one["readOnly"]) for one in mounted] == [
        ("weights", True),
        ("caches", False),
    ]
    assert "only-dir=qwen" in mounted[0]["volumeAttributes"]["mountOptions"]
    assert pod["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert "gs://weights --role=roles/storage.objectViewer" in exported.text


def test_secrets_are_references(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_madeUpValue0123456789")
    monkeypatch.setenv("OURS", "made-up-value-of-ours")
    exported = export("llama3-v6e", "secrets=[HF_TOKEN, OURS]")
    env = {one["name"]: one for one in container_of(exported)["env"]}

    assert "madeUpValue" not in exported.text and "made-up-value" not in exported.text
    for name in ("HF_TOKEN", "OURS"):
        assert env[name]["valueFrom"]["secretKeyRef"]["key"] == name
        assert f"--from-file={name}=" in exported.text


@pytest.mark.parametrize("name", ["qwen2-v6e", "llama3-70b-v6e-16"])
@pytest.mark.parametrize("text", ["$(HF_TOKEN)", "a $$ b $(", "1e3", 'it\'s "é"\n--- # x'])
def test_a_recipes_text_stays_text(name, text):
    exported = export(name, f"env.GREETING={text}", f"serve.args.response-role={json.dumps(text)}")
    env = {one["name"]: one.get("value") for one in container_of(exported)["env"]}
    argv = vllm_command(exported.objects)

    assert list(yaml.safe_load_all(exported.text)) == exported.objects
    assert as_kubernetes_reads(env["GREETING"]) == text
    assert as_kubernetes_reads(argv[argv.index("--response-role") + 1]) == text


@pytest.mark.parametrize(
    ("name", "sets", "why"),
    [
        ("multi-model-v5e", [], "one model"),
        (
            "qwen2-v6e",
            ["install.packages=[peft]"],
            "install.packages",
        ),
        ("qwen2-v6e", ["install.mounts=/data/m:/cfg", "env.CONFIG=/cfg/a"], "env.CONFIG"),
        ("qwen2-v6e", ["serve.args.chat-template=./own.jinja"], "own.jinja is on the VM"),
        ("qwen2-v6e", ["serve.model=/mnt/weights"], "/mnt/weights is on the VM"),
    ],
)
def test_what_would_change_the_serving_is_an_error(name, sets, why):
    with pytest.raises(RecipeError, match=why):
        export(name, *sets)


def test_what_would_not_is_a_warning_and_an_own_image_may_hold_the_rest():
    sets = [
        "install.packages=[peft]",
        "ssh.via=iap",
        "limits.idle=1h",
    ]
    exported = export("llama3-v6e", *sets, image="registry.example/ours:1")

    assert container_of(exported)["image"] == "registry.example/ours:1"
    assert re.search("no counterpart.*ssh.*limits.idle", exported.warnings[0])


def test_a_deployment_and_its_recipe_export_the_commit_that_up_resolved(world, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    commit = hub.publish("team/model")
    world.recipe.write_text(
        "tpu: {type: v6e-1, zone: us-east5-a}\nserve: {model: team/model, args: {max-num-seqs: 7}}\n"
        "install: {method: none, check_devices: false}"
    )
    flags = ["--format=gke", "--image=registry.example/ours:1", "--skip-checks"]
    of_the_recipe = world("export", "--recipe", world.recipe, *flags).json["manifests"]
    assert world.google.seen == []
    world.up()
    hub.publish("team/model")
    of_the_deployment = world("export", *flags).json["manifests"]

    assert commit in serving_pod(of_the_deployment)["spec"]["initContainers"][0]["args"]
    assert serving_pod(of_the_deployment) == serving_pod(of_the_recipe)
    world("export", "--recipe", world.recipe, code=2)


def test_only_images_and_flags_that_exist_are_named():
    locked = export(
        "llama3-v6e", f"install.version={PINNED_VERSION}", "serve.launcher=/opt/venv/bin/vllm serve"
    )
    assert container_of(locked)["image"] == container_of(export("llama3-v6e"))["image"]
    assert vllm_command(locked.objects)[0] == "vllm"
    assert "--shutdown-timeout" not in vllm_command(export("llama3-v6e", "install.version=0.13.2").objects)


def test_the_recipes_variables_break_neither_the_download_nor_ray():
    pod = serving_pod(export("llama3-70b-v6e-16", "env.HF_HUB_OFFLINE=1", "env.JAX_PLATFORMS=tpu").objects)[
        "spec"
    ]
    assert "HF_HUB_OFFLINE" not in {one["name"] for one in pod["initContainers"][0]["env"]}
    assert {"name": "JAX_PLATFORMS", "value": ""} in pod["containers"][0]["env"]
