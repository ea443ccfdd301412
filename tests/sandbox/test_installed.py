"""tpuctl installed outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.installed import link_dependencies
from tests.support.tools import REPOSITORY, need_program

pytestmark = [pytest.mark.timeout(600), pytest.mark.real_model]


def run(*argv, **how):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def sources(tmp_path):
    copy = tmp_path / "sources" / "tpuctl"
    shutil.copytree(REPOSITORY, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "tests"))
    return copy


@pytest.fixture
def venv(tmp_path):
    folder = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def install(cli, venv, requirement, extras=()):
    link_dependencies(venv, extras)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-compile", "--constraint", REPOSITORY / "constraints.txt", requirement)
    cli.program = [str(venv / "bin/tpuctl")]


def main_job(cli):
    assert cli("up", "qwen2-v6e", "--sandbox", "--json").json["state"] == "ready"
    assert "Paris" in cli("chat", "-m", "What is the capital of France?", "--temperature", "0").out
    cli("down", "--force")
    assert cli.processes() == []


def test_from_a_wheel(cli, sources, venv):
    run(sys.executable, "-m", "build", "--outdir", cli.folder / "dist", sources)
    (wheel,) = (cli.folder / "dist").glob("*.whl")
    install(cli, venv, wheel)
    assert "sandbox extra" in cli("up", "qwen2-v6e", "--sandbox", code=2).err

    install(cli, venv, f"{wheel}[sandbox]", ["sandbox"])
    main_job(cli)

    # This environment was made without pip, as uv makes them, and the VM has yet to install its tools.
    (cli.home / "sandbox" / "tools").unlink()
    (script := cli.folder / "job" / "hello.py").parent.mkdir()
    script.write_text("print('hello')")
    assert cli("run", script, "--tpu", "v5e-1", "--sandbox").out == "hello\n"


def test_from_a_git_url(cli, sources, venv):
    git = [need_program("git", "git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for args in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        run(*git, *args, cwd=sources)

    install(cli, venv, f"tpuctl[sandbox] @ git+file://localhost{sources}", ["sandbox"])
    assert cli("plan", "qwen2-v6e", "--sandbox", "--json").json["requests"]
