"""`smoke --sandbox` on every shipped recipe, as a CI job runs it."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.tools import REPOSITORY, need_program
from tpuctl.recipe.shipped import shipped_recipes

CLIENT = (
    "import openai, os; print(openai.OpenAI().completions.create("
    "model=os.environ['TPUCTL_MODEL'], prompt='The capital of France is', temperature=0).choices[0].text)"
)
QUICK = [f"--set=bench.{one}" for one in ("requests=2", "output_tokens=4", "warmup=0", "probes=1")]
WITH_THE_REAL_MODEL = ("qwen2-v6e", "tpu-inference-server-v5e")  # one for each kind of server
RECIPES = [
    pytest.param(name, marks=[pytest.mark.real_model] if name in WITH_THE_REAL_MODEL else [])
    for name in shipped_recipes()
]


@pytest.mark.parametrize("name", RECIPES)
def test_it_passes_and_leaves_nothing(cli, name):
    extra = (
        [*QUICK, "--set=bench.at_least.completed=2", "--", sys.executable, "-c", CLIENT]
        if name == "qwen2-v6e"
        else []
    )
    result = cli("smoke", name, "--sandbox", "--json", "-o", "out", *extra)
    out = cli.folder / "out"

    assert re.fullmatch(f"{name}-[0-9a-f]{{6}}", result.json["name"])
    assert (result.json["state"], cli.processes()) == ("deleted", [])
    suite = ElementTree.parse(out / "junit.xml").find("testsuite")
    clean = [case for case in suite.iter("testcase") if all(part.tag.startswith("system-") for part in case)]
    passed = [case.get("name").partition(" of ")[0] for case in clean]
    lacking = ("Completion", "Streaming") if name.startswith("tpu-inference-server") else ()
    checks = [
        one for one in ("Health", "Model list", "Completion", "Chat", "Streaming") if one not in lacking
    ]
    assert passed == [
        "Up",
        *checks * len(result.json["models"]),
        *(("Bench", "Command") if extra else ()),
        "Down",
    ]
    assert any("stand-in" in log.read_text() for log in (out / "logs").glob("*.log"))
    cli("validate", out / "logs" / "recipe.lock.yaml")
    if extra:
        assert "\n Paris" in result.err
        assert " Paris" in suite.findtext("testcase[@name='Command']/system-out")
        assert "not a TPU's" in (out / "bench.html").read_text()


def test_the_documented_github_job_passes_actionlint():
    (job,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/guides/ci.md").read_text(), re.DOTALL)[:1]
    linted = subprocess.run(
        [need_program("actionlint", "conda-forge"), "-"], input=job, capture_output=True, text=True
    )

    assert (linted.returncode, linted.stdout) == (0, "")
