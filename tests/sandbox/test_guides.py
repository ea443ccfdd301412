"""The commands of each guide, as they are printed."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.tools import REPOSITORY, need_program
from tests.support.weights import adapter_files, model_files, save

# What each guide promises that its commands show.
SHOWN = {
    "first-tpu": ["first is ready", "budget"],
    "fine-tune": ["my-finetune", "sql-2"],
    "tools": ["tool-call-parser: hermes", "reasoning-parser: qwen3", "[384, 384]"],
    "sizing": ["$/MONTH", "report.html"],
    "batch": ['"custom_id": "3"'],
    "spot-training": ["attempt 2 starts after step", "preempted"],
    "team-endpoint": ["search", "https://"],
    "ci": ["junit.xml"],
}
GUIDES = REPOSITORY / "docs/guides"
COMMAND = re.compile(r"^(?:.*<<'EOF'\n(?s:.*?)\nEOF|[^#\n].*)$", re.MULTILINE)
FOR_GOOGLE = "# On Google Cloud"


def commands_of(page):
    """What is meant for Google Cloud goes to the sandbox, and gcloud's part is left out."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for command in COMMAND.findall(block.replace("\\\n", "")):
            if block.startswith(FOR_GOOGLE) and re.match(r"tpuctl (doctor|plan|up)\b", command):
                yield f"{command} --sandbox"
            elif not command.startswith("gcloud "):
                yield command


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(page.stem, marks=[pytest.mark.real_model] if page.stem == "ci" else [])
        for page in sorted(GUIDES.glob("*.md"))
    ],
)
def test_a_guide_works_and_leaves_nothing(cli, name):
    if name == "team-endpoint":
        need_program("haproxy", "haproxy")
    save(cli.folder / "my-finetune", model_files())
    save(cli.folder / "sql-lora", adapter_files())
    cli.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

    for command in commands_of(GUIDES / f"{name}.md"):
        if command.startswith("tpuctl "):
            cli(*shlex.split(command)[1:])
        else:
            cli.transcript += subprocess.check_output(command, shell=True, cwd=cli.folder, text=True)

    assert [text for text in SHOWN[name] if text not in cli.transcript] == []
    assert {record["state"] for record in cli.records()} == {"deleted"}
    assert all(record["sandbox"] for record in cli.records())
