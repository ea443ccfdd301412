"""What cannot be shipped is explained before a TPU is requested."""

import subprocess
import sys
import threading

import pytest

import tpuctl


def plain(argument):
    return argument


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("function", "args", "says"),
    [
        (lambda: 1, [], "lambda"),
        (coroutine, [], "async"),
        (plain, [threading.Lock()], "An argument of plain"),
    ],
)
def test_refusals(function, args, says):
    with pytest.raises(tpuctl.Error, match=says):
        tpuctl.remote(tpu="v6e-1")(function)(*args)


def test_a_call_that_would_run_again_at_import(tmp_path):
    (tmp_path / "s.py").write_text("import tpuctl\n@tpuctl.remote(tpu='v6e-1')\ndef f(): pass\nf()\n")

    assert (
        "s.py:4 would run again"
        in subprocess.run([sys.executable, tmp_path / "s.py"], capture_output=True, text=True).stderr
    )


def test_importing_it_is_light():
    script = "import sys; before = set(sys.modules); import tpuctl; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()

    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"tpuctl"}
