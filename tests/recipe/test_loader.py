import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tpuctl.errors import RecipeError, UsageError
from tpuctl.recipe.diff import changes
from tpuctl.recipe.loader import Overrides, from_text, load, reload, warnings_for
from tpuctl.recipe.shipped import shipped_recipes
from tpuctl.recipe.writer import as_typed

MINIMAL = "tpu:\n  type: v6e-1\nserve:\n  model: acme/tiny\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *sets, defaults=None, file="demo.yaml", **flags):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        if defaults:
            (tmp_path / "defaults.yaml").write_text(defaults)
        return load(str(tmp_path / file), Overrides(sets, **flags), tmp_path / "defaults.yaml")

    return read


def test_a_type_and_a_model_are_enough(read):
    recipe = read(MINIMAL, file="My_Model v2.yaml")

    assert (recipe.name, recipe.install.method, recipe.limits.queue) == ("my-model-v2", "pip", 7200)
    assert (recipe.serve[0].served_name, recipe.serve[0].port) == ("acme/tiny", 8000)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (f"```yaml\n{MINIMAL}```\n", ":1: remove the Markdown fence"),
        (f"name:\xa0demo\n{MINIMAL}", ":1: replace the no-break space"),
        (f"// mine\n{MINIMAL}", ":1: a comment starts with #"),
    ],
)
def test_what_came_along_with_pasted_text_is_named(read, text, hint):
    with pytest.raises(RecipeError) as caught:
        read(text)
    assert hint in caught.value.hint


def test_text_keeps_what_was_typed(read):
    recipe = read(
        MINIMAL + "  revision: 1234e56\n  args: {x1: 0.30, x2: 010, x3: 1e5, x4: 'false', x5: 0.98}\n"
        "install: {version: 0.30, python: 3.10}\n"
        "env: {A: 010, B: no, C: , D: null, E: 1:30, F: 2026-01-01, G: $HOME, H: 1_000}\n"
    )

    assert (recipe.install.version, recipe.install.python, recipe.serve[0].revision) == (
        "0.30",
        "3.10",
        "1234e56",
    )
    assert list(recipe.env.values()) == ["010", "no", "", "null", "1:30", "2026-01-01", "$HOME", "1_000"]
    assert list(recipe.serve[0].args.values()) == ["0.30", "010", "1e5", "false", 0.98]


@pytest.mark.parametrize(
    "spelling",
    [
        b"\xef\xbb\xbf" + MINIMAL.encode(),
        MINIMAL.replace("\n", "\r\n"),
        MINIMAL.encode("utf-16"),
        f"---\n{MINIMAL}---\n",
        json.dumps(yaml.safe_load(MINIMAL), indent="\t"),
        "tpu: {<<: {type: v6e-4}, type: TPU-V6E-1}\nserve: [{model: 'https://huggingface.co/acme/tiny/'}]",
        "tpu: {type: v6e-1}\nserve:\n  args: "
        "|\n    # start it\n    vllm serve acme/tiny \\\n      --host 127.0.0.1 > log 2>&1 &",
        "tpu: {type: v6e-1}\nserve: {model: 'hf.co/acme/tiny/tree/main'}\nenv: &none {}\nlimits: *none",
        MINIMAL + "  args:\ninstall:\nenv:\nsecrets:\n",
    ],
)
def test_other_spellings_give_the_same_recipe(read, spelling):
    assert read(spelling) == read(MINIMAL)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90m", 5400), ("1h30m", 5400), ("2 hours", 7200), ("1.5H", 5400)]
)
def test_durations(read, typed, seconds):
    assert read(MINIMAL, f"limits.queue={typed}").limits.queue == seconds


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (MINIMAL + "  modle: x\n", r"demo.yaml:5: serve.modle: is not a field; did you mean model\?"),
        (MINIMAL + "tpu: {}\n", r"demo.yaml:5: 'tpu' is already set at .*demo.yaml:1"),
        ("tpu:\n\ttype: v6e-1\n", r"demo.yaml:2: a tab"),
        (MINIMAL + "limits: {queue: 30}\n", r":5: limits.queue: 30 has no unit"),
        ("tpu: {type: v6e-1, zone: us-east5}", r"us-east5 is a region"),
        ("tpu: {type: v6e-1, zone: us-east5-a, zones: [us-east5-b]}", r"both set"),
        ("tpu: {type: v6e-3}", r"there is no v6e-3"),
        ("serve: {model: a/b}", r"tpu: is required"),
        ("", r"tpu: is required"),
        ("- a list", r"a mapping of fields"),
        (MINIMAL + "name: Not_A_Label\n", r"is not a name"),
        (MINIMAL + "install: {image: x}\n", r"install.image: needs method docker"),
        (MINIMAL + "install: {method: none, packages: [x]}\n", r"install.packages: needs method"),
        (MINIMAL + "install: {method: source}\n", r"needs `sources`"),
        (MINIMAL + "install: {packages: [--index-url]}\n", r"starts with a dash"),
        (MINIMAL + "install: {method: source, sources: [{repo: r, rev: x}]}\n", r"did you mean ref\?"),
        ("tpu: {type: v6e-1, capacity: flex-start}\nlimits: {lifetime: 8d}", r"at most 7d"),
        ("tpu: {type: v6e-1, capacity: spot, reservation: r}", r"would go unused"),
        (MINIMAL + "env: {A-B: x}\n", r"not a variable name"),
        ("tpu: {type: v6e-1, labels: {tpuctl-id: x}}", r"tpuctl's own"),
        (MINIMAL + "  port: 1\n  args: --port 2\n", r"set serve.port instead"),
        (MINIMAL + "  args: --tensor-parallel-size $TP\n", r":5: serve.args: .*\$TP is a shell variable"),
        ("tpu:\n  type: v6e-1\n  zone: ${ZONE}", r":3: tpu.zones: \$\{ZONE\} is a shell variable"),
        (MINIMAL + "env: {WANDB_API_KEY: x}\n", r"list it under `secrets`"),
        (MINIMAL + "  args:\n    seed: 1\n    host: 0.0.0.0\n", r":7: serve.args: --host"),
        (MINIMAL + "  args: {x: '" + '{"a":' * 900 + "1" + "}" * 900 + "'}", r"nests more than"),
        (MINIMAL + "  args: --x " + "y" * 900_000, r"over 30000 characters"),
        (MINIMAL + "x: " + "[" * 5000, r":5: .*nest"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            r"grows past",
        ),
        ("#" * 1_000_001, r"over 1 MB"),
        (b"tpu: \xff", r"not UTF-8"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_what_is_wrong_is_named_with_its_line(read, text, says):
    with pytest.raises(RecipeError, match=says):
        read(text)


def test_all_problems_are_reported_at_once(read):
    with pytest.raises(RecipeError, match="3 problems") as caught:
        read("tpu: {type: nope}\nserve: {model: a/b, port: http}\nsecret: [A]\n")

    assert re.findall(r"demo.yaml:(\d)", caught.value.message) == ["1", "2", "3"]


def test_a_tab_and_a_duplicate_do_not_hide_the_other_problems(read):
    with pytest.raises(RecipeError, match="3 problems") as caught:
        read("tpu:\n\ttype: v6e-1\nname: a\nname: b\nlimits: {idle: 5}\n")

    assert re.findall(r"  \S*demo.yaml:(\d)", caught.value.message) == ["2", "4", "5"]


@pytest.mark.parametrize(
    ("typed", "normal"),
    [("v5e-4", "v5litepod-4"), ("V6E-4", "v6e-4"), ("tpu-v6e-4", "v6e-4"), ("tpu-v5litepod", "v5litepod-4")],
)
def test_types(read, typed, normal):
    assert read(MINIMAL, f"tpu.type={typed}").tpu.type == normal


def test_flags_that_tpuctl_owns_are_adopted(read):
    pasted = read(MINIMAL + "  args: --port 9 --revision v2 --served_model_name n --download-dir /w")

    assert pasted == read(MINIMAL + "  port: 9\n  revision: v2\n  name: n\n  download_dir: /w")
    assert read(MINIMAL, "serve.model=https://huggingface.co/a/b/tree/v2").serve[0].revision == "v2"
    for ref in ("refs/pr/1", "refs%2Fpr%2F1"):
        assert (
            read(MINIMAL, f"serve.model=hf.co/a/sk-{'model-' * 6}x/tree/{ref}").serve[0].revision
            == "refs/pr/1"
        )


@pytest.mark.parametrize(
    "text",
    [
        "env: {HF_TOKEN: hf_abcSECRET}",
        "secrets: [hf_abcSECRET]",
        "secrets: [A=SECRET]",
        f"env: {{NOTE: hf_{'SECRET' * 6}}}",
        f"  args: --note hf_{'SECRET' * 6}",
        "  args: {note: exported-SECRET}",
        "  args: --api-key SECRET",
        "install: {find_links: 'https://me:SECRET@example.com'}",
    ],
)
def test_a_token_in_the_file_is_refused_and_not_echoed(read, text, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "exported-SECRET")
    with pytest.raises(RecipeError) as caught:
        read(MINIMAL + text)

    assert "SECRET" not in caught.value.message


def test_a_field_that_is_not_built_is_an_error(read):
    with pytest.raises(RecipeError, match="this release"):
        read(MINIMAL, "tpu.type=v5p-64", "tpu.topology=2x2x8")


def test_the_usual_topology_of_a_type_may_be_stated(read):
    assert read("tpu: {type: v6e, topology: 2x2}").tpu.type == "v6e-4"
    assert read("tpu: {type: v5p-64, topology: 2x4x4}").tpu.type == "v5p-64"
    with pytest.raises(RecipeError, match="is a v6e-4, and"):
        read(MINIMAL, "tpu.topology=2x2")


def test_a_flag_wins_over_the_recipe_and_the_recipe_over_defaults(read):
    defaults = "tpu: {project: company, zone: us-east5-b, network: shared}\nserve: {args: {seed: 1, x: 2}}"
    recipe = read("tpu: {type: v6e-1, network: mine}\nserve: {model: a/b, args: --seed 7}", defaults=defaults)
    assert (recipe.tpu.project, recipe.tpu.zones, recipe.tpu.network) == ("company", ["us-east5-b"], "mine")
    assert recipe.serve[0].args == {"seed": 7, "x": 2}

    flagged = read(MINIMAL, "tpu.project=set", project="flag", zone="us-east1-d", name="other")
    assert (flagged.tpu.project, flagged.tpu.zones, flagged.name) == ("flag", ["us-east1-d"], "other")
    assert read("tpu: {type: v6e-1}").serve == []


def test_an_error_in_defaults_names_that_file(read):
    with pytest.raises(RecipeError, match=r"defaults.yaml:2: tpu.projet"):
        read(MINIMAL, defaults="tpu:\n  projet: x")


def test_set_works_on_the_normal_form(read):
    recipe = read(
        MINIMAL + "  args: --max_num_seqs 8 --seed 1 --no-enable-prefix-caching\n",
        "serve.args.max-num-seqs=64",
        "serve.0.args.seed=",
        "serve.args.enable_prefix_caching=true",
        "serve.args.port=9000",
        "tpu.zone=us-east5-b",
        "env.JSON={a: 'b'",
        "install.packages=[a, b]",
    )

    assert recipe.serve[0].args == {"max-num-seqs": 64, "enable-prefix-caching": True}
    assert (recipe.serve[0].port, recipe.tpu.zones, recipe.install.packages) == (
        9000,
        ["us-east5-b"],
        ["a", "b"],
    )
    assert recipe.env == {"JSON": "{a: 'b'"}


@pytest.mark.parametrize("assignment", ["nonsense", "a..b=1", "tpu.type.x=1", "serve.3.model=a/b"])
def test_a_set_that_points_nowhere_is_refused(read, assignment):
    with pytest.raises(UsageError, match="--set"):
        read(MINIMAL, assignment)


def test_files_are_found_beside_the_recipe(read, tmp_path):
    recipe = read(MINIMAL + "install: {files: [a.txt, 'b:c/', {from: d/, to: /e}]}")

    assert [(up.source, up.to) for up in recipe.install.files] == [
        (str(tmp_path / "a.txt"), "a.txt"),
        (str(tmp_path / "b"), "c/b"),
        (str(tmp_path / "d"), "/e"),
    ]
    assert reload(recipe.to_json()) == recipe


def test_warnings(read):
    assert "bill briefly" in warnings_for(read(MINIMAL, "tpu.race=true", zone="us-east5-a,us-east5-b"))[0]
    assert "does not know" in warnings_for(read("tpu: {type: v9z-4}"))[0]
    assert "does not list" in warnings_for(read("tpu: {type: v5e-4, zone: us-east5-a}"))[0]


@pytest.mark.parametrize("name", ["qwen2-v6e", "llama3-v6e", "llama3-instruct-v6e"])
def test_shipped_recipes_load_by_name_and_leave_parallelism_to_the_default(name):
    recipe = load(name, Overrides())

    assert recipe == load(str(shipped_recipes()[name]), Overrides()) == reload(recipe.to_json())
    assert not {"tensor-parallel-size", "swap-space", "disable-log-requests"} & set(recipe.serve[0].args)
    assert (warnings_for(recipe), recipe.limits.lifetime) == ([], 4 * 3600)


def test_the_difference_between_recipes_uses_the_keys_of_set(read):
    before, after = read(MINIMAL, "env.A=1", "serve.args.x=1"), read(MINIMAL, "env.B=", "serve.args.x=true")

    assert sorted(map(str, changes(before.to_json(), after.to_json()))) == [
        "env.A: 1 -> (unset)",
        'env.B: (unset) -> ""',
        "serve.args.x: 1 -> true",
    ]


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), st.booleans())
def test_any_text_survives_loading_and_storing(tmp_path_factory, text, as_json):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(
        (json.dumps if as_json else yaml.safe_dump)({"tpu": {"type": "v6e-1"}, "env": {"A": text}})
    )

    stored = json.loads(json.dumps(load(str(path), Overrides([f"env.B={text}"])).to_json()))
    assert reload(stored).env == {"A": text, "B": text}


KEYS = st.sampled_from(
    [
        "name",
        "tpu",
        "type",
        "zone",
        "serve",
        "model",
        "args",
        "install",
        "method",
        "files",
        "setup",
        "env",
        "secrets",
        "limits",
    ]
)
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["v6e-1", "a/b", "--x", "", "1h"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, TREES), st.lists(KEYS, min_size=1, max_size=3), TREES)
def test_any_document_is_a_recipe_or_a_clear_error(tmp_path_factory, document, key, value):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"tpu": {"type": "v6e-1"}, **document}))
    try:
        recipe = load(str(path), Overrides([f"{'.'.join(key)}={json.dumps(value)}"]))
    except UsageError as error:
        assert "any.yaml" in error.message or "--set" in error.message
    else:
        assert reload(recipe.to_json()) == recipe


@given(
    st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])),
    st.sampled_from(["true", "0.30", "1", "null"]),
)
def test_a_written_recipe_loads_as_the_same(text, word):
    args = {"note": f"a {text}", "word": word, "off": False, "json": {"a": [word, 1, None, True]}}
    typed = {"name": "x", "tpu": {"type": "v6e-1"}, "serve": [{"model": "a/b", "args": args}]}
    typed |= {"env": {"A": text, "B": word}, "install": {"files": ["a:b"]}, "limits": {"idle": "61s"}}
    recipe = reload(
        typed, Overrides(["bench.targets.tpot=0.5ms", "bench.sweep.x=1,true", "bench.rates=1,inf"])
    )

    assert from_text(yaml.safe_dump(as_typed(recipe))) == recipe
