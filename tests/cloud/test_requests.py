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

DISCOVERY = json.loads(
    (Path(googleapiclient.__file__).parent / "discovery_cache/documents/tpu.v2.json").read_bytes()
)
FULL = [
    "tpu.network=net",
    "tpu.subnetwork=sub",
    "tpu.service_account=sa@p.iam.gserviceaccount.com",
    "tpu.labels.team=ml",
]
TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}


def methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from methods(inner)


def check_value(value, schema):
    assert not schema.get("readOnly")
    schema = DISCOVERY["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert type(value) is TYPES[schema["type"]]
    assert value in schema.get("enum", [value])
    if schema.get("format") == "google-duration":
        assert re.fullmatch(r"\d+s", value)
    for item in value if isinstance(value, list) else []:
        check_value(item, schema["items"])
    if isinstance(value, dict):
        for key, item in value.items():
            check_value(item, schema.get("additionalProperties") or schema["properties"][key])
        required = [
            k for k, p in schema.get("properties", {}).items() if p["description"].startswith("Required")
        ]
        assert set(required) <= set(value)


def check_call(call):
    (method,) = [
        method
        for method in methods(DISCOVERY)
        if method["httpMethod"] == call.method
        and re.fullmatch(re.sub(r"{\w+}", "[^/:]+", method["flatPath"]), call.path[1:])
    ]
    assert set(call.query) - {"$alt"} <= set(method["parameters"])
    if call.body:
        check_value(call.body, method["request"])
    return method["id"].removeprefix("tpu.projects.locations.")


@pytest.mark.parametrize("sets", [[], FULL])
def test_every_request_fits_the_discovery_document(google, tmp_path, sets):
    deployment = Bench(google, tmp_path).acquire(*sets)
    deployment.provider.host_keys(deployment.record.resources[0].ref, 0)
    down(deployment)

    assert {check_call(call) for call in google.seen} == {
        *(f"queuedResources.{verb}" for verb in ("create", "get", "list", "delete")),
        *("nodes.get", "nodes.getGuestAttributes", "operations.get"),
    }


def test_the_check_itself_refuses_a_wrong_field():
    with pytest.raises(KeyError):
        check_value({"provisioningModel": "SPOT"}, {"$ref": "QueuedResource"})


@pytest.mark.parametrize("sets", [[], FULL])
def test_real_gcloud_sends_the_same_create_and_delete(google, tmp_path, sets):
    gcloud = need_program("gcloud", "the Google Cloud SDK")
    down(Bench(google, tmp_path).acquire(*sets))
    ours = [call for call in google.seen if call.method != "GET"]
    name, node = ours[0].query["queuedResourceId"], ours[0].body["tpu"]["nodeSpec"][0]["node"]
    google.seen.clear()

    flags = [f"--node-id={name}", "--accelerator-type=v6e-1", "--runtime-version=v2-alpha-tpuv6e"]
    flags += [
        "--valid-until-duration=2h",
        f"--tags={node['tags'][0]}",
        f"--metadata=ssh-keys={node['metadata']['ssh-keys']}",
    ]
    flags += ["--labels=" + ",".join(f"{key}={value}" for key, value in node["labels"].items())]
    if sets:
        flags += ["--network=net", "--subnetwork=sub", "--service-account=sa@p.iam.gserviceaccount.com"]
    for verb, extra in (("create", flags), ("delete", ["--force"])):
        argv = [
            gcloud,
            "compute",
            "tpus",
            "queued-resources",
            verb,
            name,
            f"--zone={ZONE}",
            f"--project={PROJECT}",
        ]
        subprocess.run(
            [*argv, *extra, "--async", "--quiet"], env={**os.environ, **google.environment()}, check=True
        )

    assert [(call.method, call.path, call.body) for call in ours] == [
        (c.method, c.path, c.body) for c in google.seen
    ]
    assert ours[1].query["force"] == google.seen[1].query["force"].lower() == "true"
