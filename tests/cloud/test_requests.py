"""What tpuctl sends, against Google's discovery document and against what real gcloud sends."""

import json
import os
import re
import subprocess
from pathlib import Path

import googleapiclient
import pytest

from tests.support.cloud import PROJECT, ZONE
from tests.support.lifecycle import Bench
from tests.support.tools import need_program
from tpuctl.lifecycle.down import down

DOCUMENTS = Path(googleapiclient.__file__).parent / "discovery_cache/documents"
DISCOVERY = {v: json.loads((DOCUMENTS / f"tpu.{v}.json").read_bytes()) for v in ("v2", "v2alpha1")}
ACCOUNT = "sa@p.iam.gserviceaccount.com"
FULL = [
    "tpu.network=net",
    "tpu.subnetwork=sub",
    f"tpu.service_account={ACCOUNT}",
    "tpu.labels.team=ml",
]
QUEUED = ["compute", "tpus", "queued-resources"]
TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}


def methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from methods(inner)


def check_value(value, schema, version):
    assert not schema.get("readOnly")
    schema = DISCOVERY[version]["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert type(value) is TYPES[schema["type"]]
    assert value in schema.get("enum", [value])
    if schema.get("format") == "google-duration":
        assert re.fullmatch(r"\d+s", value)
    for item in value if isinstance(value, list) else []:
        check_value(item, schema["items"], version)
    if isinstance(value, dict):
        for key, item in value.items():
            check_value(item, schema.get("additionalProperties") or schema["properties"][key], version)
        required = [
            k for k, p in schema.get("properties", {}).items() if p["description"].startswith("Required")
        ]
        assert set(required) <= set(value)


def check_call(call):
    version = call.path.split("/")[1]
    (method,) = [
        method
        for method in methods(DISCOVERY[version])
        if method["httpMethod"] == call.method
        and re.fullmatch(re.sub(r"{\w+}", "[^/:]+", method["flatPath"]), call.path[1:])
    ]
    assert set(call.query) - {"$alt"} <= set(method["parameters"])
    if call.method == "PATCH":  # an update names only what it changes
        assert set(call.body) == {call.query["updateMask"]}
    elif call.body:
        check_value(call.body, method["request"], version)
    return method["id"].removeprefix("tpu.projects.locations.")


@pytest.mark.parametrize(
    "sets", [[], FULL, *([f"tpu.capacity={c}"] for c in ("spot", "reserved", "flex-start"))]
)
def test_every_request_fits_the_discovery_document(google, tmp_path, sets):
    deployment = Bench(google, tmp_path).acquire(*sets)
    deployment.provider.host_keys(deployment.record.resources[0].ref, 0)
    deployment.provider.change_metadata(deployment.record.resources[0].ref, lambda _: {"a": "b"})
    down(deployment)

    assert {check_call(call) for call in google.seen} == {
        *(f"queuedResources.{verb}" for verb in ("create", "get", "list", "delete")),
        *("nodes.get", "nodes.patch", "nodes.getGuestAttributes", "operations.get"),
    }


def test_the_check_itself_refuses_a_wrong_field():
    with pytest.raises(KeyError):
        check_value({"provisioningModel": "SPOT"}, {"$ref": "QueuedResource"}, "v2")


@pytest.mark.parametrize(
    ("sets", "flags"),
    [
        ([], []),
        (
            [*FULL, "tpu.capacity=spot"],
            ["--network=net", "--subnetwork=sub", f"--service-account={ACCOUNT}", "--spot"],
        ),
        (["tpu.capacity=reserved"], ["--reserved"]),
        (
            ["tpu.capacity=flex-start", "limits.lifetime=4h"],
            ["--provisioning-model=flex-start", "--max-run-duration=4h"],
        ),
    ],
)
def test_real_gcloud_sends_the_same_create_and_delete(google, tmp_path, sets, flags):
    gcloud = need_program("gcloud", "the Google Cloud SDK")
    down(Bench(google, tmp_path).acquire(*sets))
    ours = [call for call in google.seen if call.method != "GET"]
    name, node = ours[0].query["queuedResourceId"], ours[0].body["tpu"]["nodeSpec"][0]["node"]
    google.seen.clear()

    (tmp_path / "flags.json").write_text(
        json.dumps({"--metadata": node["metadata"], "--labels": node["labels"]})
    )
    flags = [*flags, f"--node-id={name}", "--accelerator-type=v6e-1", "--runtime-version=v2-alpha-tpuv6e"]
    flags += ["--valid-until-duration=2h", f"--tags={node['tags'][0]}", f"--flags-file={tmp_path}/flags.json"]
    track = ["alpha"] if "v2alpha1" in ours[0].path else []
    for command in ([*track, *QUEUED, "create", name, *flags], [*QUEUED, "delete", name, "--force"]):
        argv = [gcloud, *command, f"--zone={ZONE}", f"--project={PROJECT}", "--async", "--quiet"]
        subprocess.run(argv, env={**os.environ, **google.environment()}, check=True)
    if track:  # gcloud spells out a default
        assert google.seen[0].body["tpu"]["nodeSpec"][0]["node"].pop("autocheckpointEnabled") is False

    assert [(call.method, call.path, call.body) for call in ours] == [
        (c.method, c.path, c.body) for c in google.seen
    ]
    assert ours[1].query["force"] == google.seen[1].query["force"].lower() == "true"
