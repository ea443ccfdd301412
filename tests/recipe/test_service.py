import pytest
import yaml

from tpuctl.errors import RecipeError
from tpuctl.recipe.loader import from_text


def recipe(service, **sections):
    fields = {"name": "demo", "tpu": {"type": "v6e-1"}, "serve": {"model": "a/b"}, **sections}
    return from_text(f"{yaml.safe_dump(fields)}service: {service}\n")


@pytest.mark.parametrize(
    ("typed", "bounds"),
    [
        ("{}", (1, 1)),
        ("{replicas: 2}", (2, 2)),
        ("{replicas: '2'}", (2, 2)),
        ("{replicas: 0}", (0, 0)),
        ("{replicas: 0-4}", (0, 4)),
        ("{replicas: {min: 0, max: 32}}", (0, 32)),
        ("{replicas: {min: 3}}", (3, 3)),
        ("{replicas: {min: 0}}", (0, 1)),
        ("{replicas: {max: 4}}", (1, 4)),
    ],
)
def test_the_ways_to_write_replicas(typed, bounds):
    replicas = recipe(typed).service.replicas
    assert (replicas.min, replicas.max) == bounds


@pytest.mark.parametrize(
    ("typed", "sections", "cause"),
    [
        ("{replicas: 33}", {}, "at most 32"),
        ("{replicas: -1}", {}, "write a number"),
        ("{replicas: 1.5}", {}, "write a number"),
        ("{replicas: true}", {}, "write a number"),
        ("{replicas: {min: 3, max: 2}}", {}, "above max"),
        ("{replica: 2}", {}, "replicas"),
        ("{concurrency: 0}", {}, "concurrency"),
        ("{hold: 2h}", {}, "at most 1h"),
        ("{lease: 1s}", {}, "at least 10s"),
        ("{expose: {allow: 0.0.0.0/0}}", {}, "allow_world"),
        ("{expose: {allow: example.com}}", {}, "example.com"),
        ("{expose: {allow: 10.0.0.1, cert: a.pem}}", {}, "go together"),
        ("{controller: {machine: 'e2; true'}}", {}, "machine type"),
        ("{}", {"limits": {"idle": "1h"}}, "idle"),
        ("{}", {"serve": None}, "serve"),
        ("{}", {"tpu": {"existing": "mine", "zone": "us-east5-a"}}, "makes its own"),
    ],
)
def test_what_cannot_be_a_service_is_refused_with_the_cause(typed, sections, cause):
    with pytest.raises(RecipeError, match=cause):
        recipe(typed, **sections)
