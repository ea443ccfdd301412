import json

import jsonschema
import pytest

from tpuctl.errors import RecipeError
from tpuctl.recipe import loader
from tpuctl.recipe.schema import json_schema
from tpuctl.recipe.writer import as_typed

SHARED = "projects/host/global/networks/net"


def load(tpu, **rest):
    return loader.from_text(json.dumps({"name": "a", "tpu": tpu, **rest}))


@pytest.mark.parametrize(
    "typed",
    [
        {"tpu": {"existing": "theirs"}, "ssh": {"via": "me@jump.example.com:2222", "key_file": "/k"}},
        {
            "tpu": {"type": "v7x-8", "public_ip": False, "disks": ["d", "e:/e:ro"]},
            "ssh": {"via": {"command": "nc %h %p"}},
        },
        {
            "tpu": {"type": "v6e-1"},
            "install": {"mounts": ["gs://bucket/in:/data:ro"]},
            "serve": {"model": "gs://bucket/model/"},
            "secrets": ["A", {"name": "B", "from": "C"}, {"name": "D", "from": "sm://d/versions/2"}],
        },
    ],
)
def test_they_have_one_normal_form(typed):
    jsonschema.validate(typed, json_schema())
    normal = load(**typed).to_json()

    assert loader.reload(normal).to_json() == normal
    assert loader.from_text(json.dumps(as_typed(load(**typed)))).to_json() == normal


@pytest.mark.parametrize(
    ("tpu", "rest", "said"),
    [
        ({"existing": "t"}, {"limits": {"lifetime": "1h"}}, "remove `lifetime`"),
        ({"existing": "t"}, {"limits": {"idle": "1h"}}, "remove `idle`"),
        ({"existing": "t", "on_preempt": "recreate"}, {}, "`on_preempt` is for a new TPU"),
        ({"existing": "t", "labels": {"a": "b"}}, {}, "`labels` is for a new TPU"),
        ({"type": "v5e-4", "api": "compute"}, {}, "use `api: tpu`"),
        ({"type": "tpu7x-16"}, {}, "and no tpu7x-16"),
        ({"type": "tpu7x-8", "api": "tpu"}, {}, "only in Compute Engine"),
        ({"type": "tpu7x-8", "capacity": "reserved"}, {}, "reservation's name"),
        ({"type": "v6e-16", "disks": "d"}, {}, "read-only"),
        ({"type": "v6e-1", "disks": "d", "zones": ["us-east5-a", "us-east5-b"]}, {}, "one zone"),
        (
            {"type": "v6e-1", "zone": "us-east5-a", "subnetwork": {"us-west1": "s"}},
            {},
            "no entry for us-east5",
        ),
        ({"type": "v6e-1", "public_ip": False}, {"ssh": {"via": "direct"}}, "needs a public address"),
        ({"type": "v6e-1"}, {"ssh": {"via": {"jump": "-oProxyCommand=x"}}}, "write direct"),
        ({"type": "v6e-1"}, {"install": {"mounts": ["/a:/b"]}}, "need method docker"),
        ({"type": "v6e-1"}, {"secrets": [{"name": "A", "from": "a b"}]}, "sm://NAME"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tpu, rest, said):
    with pytest.raises(RecipeError, match=said):
        load(tpu, **rest)


def test_a_shared_subnet_is_named_in_each_region():
    tpu = load({"type": "v6e-1", "network": SHARED, "subnetwork": {"us-east5": "a", "europe-west4": "b"}}).tpu

    assert tpu.subnetwork_in("europe-west4-a") == "projects/host/regions/europe-west4/subnetworks/b"


def test_a_companys_defaults_do_not_spoil_an_existing_tpu(tmp_path):
    (tmp_path / "defaults.yaml").write_text(
        "{tpu: {project: p, network: n}, limits: {lifetime: 1h}, ssh: {via: {jump: j}}}"
    )
    (tmp_path / "a.yaml").write_text("{tpu: {existing: t}, ssh: {via: {command: c}}}")
    recipe = loader.load(str(tmp_path / "a.yaml"), loader.Overrides(), tmp_path / "defaults.yaml")

    assert (recipe.tpu.project, recipe.limits.lifetime, recipe.ssh.via) == ("p", None, {"command": "c"})
    (tmp_path / "b.yaml").write_text("tpu: {type: v6e-1}")
    by_set = loader.Overrides(["tpu.existing=t"])
    assert loader.load(str(tmp_path / "b.yaml"), by_set, tmp_path / "defaults.yaml").tpu.network == "default"
