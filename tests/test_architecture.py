"""The rules about the code that import-linter, in `make lint`, cannot hold."""

import ast
import functools
import re
import subprocess
import sys

import pytest

from tests.support.tools import REPOSITORY
from tpuctl.state.record import Record

pytestmark = pytest.mark.xdist_group("architecture")  # one worker parses the package


@functools.cache
def nodes():
    kinds = ast.Import | ast.ImportFrom | ast.Attribute | ast.IfExp | ast.Call
    return [
        (str(path.relative_to(REPOSITORY / "tpuctl")), node)
        for path in (REPOSITORY / "tpuctl").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, kinds)
    ]


def imports():
    for path, node in nodes():
        package = path.partition("/")[0]
        if isinstance(node, ast.Import):
            yield from ((package, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield package, node.module


@pytest.mark.parametrize(
    ("module", "owners"),
    [
        ("google", {"cloud"}),
        ("paramiko", {"ssh"}),
        ("tpuctl.sandbox", {"app", "cli", "sandbox"}),
        ("rich", {"display"}),
        ("typer", {"cli"}),
    ],
)
def test_who_imports(module, owners):
    assert {package for package, name in imports() if f"{name}.".startswith(f"{module}.")} == owners


def test_only_transitions_change_a_record():
    writers = {
        path
        for path, node in nodes()
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in Record.model_fields
        and ast.unparse(node.value).endswith("record")
        and not path.startswith("jobs/")  # whose `record` is a job's
    }
    editors = {path for path, node in nodes() if isinstance(node, ast.Attribute) and node.attr == "edit"}

    assert (writers, editors) == ({"state/transitions.py"}, {"deployment/core/deployment.py"})


def files_here(holds):
    """Return the files with such a node, of the code that runs in a command on the user's machine."""
    on_a_vm = ("agent/", "gateway/", "app/controller.py", "jobs/runner.py", "sandbox/bench_command.py")
    stand_ins = ("sandbox/model_server.py", "sandbox/tpu_server.py")
    return {path for path, node in nodes() if not path.startswith(on_a_vm + stand_ins) and holds(node)}


def test_all_text_is_printed_where_it_is_masked():
    def prints(node):
        ways = r"print|pprint|.*\.(s?echo|print|print_exc(eption)?)|Console|Live|warnings\.warn"
        return isinstance(node, ast.Call) and re.fullmatch(ways, ast.unparse(node.func))

    assert files_here(prints) == {
        "display/output.py",
        "display/progress.py",  # draws on a terminal what `output.safe` has returned
        "recipe/reference.py",  # writes a page of the docs, and is no command
    }


def test_only_a_programs_own_output_is_written_as_bytes():
    def writes(node):
        ways = r"sys\.(__)?std(out|err)(__)?\.(write|writelines|buffer)"
        return isinstance(node, ast.Attribute) and re.fullmatch(ways, ast.unparse(node))

    assert files_here(writes) == {"cli/connect.py", "ssh/terminal.py"}


def test_no_conditional_expression_is_nested():
    conditionals = [(path, node) for path, node in nodes() if isinstance(node, ast.IfExp)]
    nested = [
        f"{path}:{node.lineno}"
        for path, node in conditionals
        if sum(isinstance(inner, ast.IfExp) for inner in ast.walk(node)) > 1
    ]
    assert conditionals and not nested


def test_the_agent_needs_only_the_standard_library():
    assert {
        name.split(".")[0] for package, name in imports() if package == "agent"
    } <= sys.stdlib_module_names


def test_help_loads_no_heavy_library():
    script = "import sys, tpuctl.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()

    assert "typer" in loaded
    assert not {"google.auth", "paramiko", "huggingface_hub", "jinja2", "requests", "yaml"} & set(loaded)
