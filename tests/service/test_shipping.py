"""What a controller gets of tpuctl."""

import io
import subprocess
import sys
import zipfile
from importlib import metadata

from tpuctl.service import shipping


def test_every_dependency_is_pinned_to_the_installed_version_and_tpuctl_is_never_asked_for():
    pins = dict(pin.split("==") for pin in shipping.constraints())
    wanted = {needed.name.lower() for needed in shipping.requirements()}

    assert wanted | {"urllib3", "pydantic-core", "grpcio"} <= pins.keys()
    assert pins == {name: metadata.version(name) for name in pins}
    assert not {"tpuctl", "pytest", "ctranslate2"} & (wanted | pins.keys())


def test_the_archive_is_the_same_each_time_and_runs_by_itself(tmp_path):
    archive = shipping.archive()
    assert archive == shipping.archive()
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    code = "import tpuctl.app.controller, tpuctl.service.loop as loop; print(loop.__file__)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert found.startswith(str(tmp_path))
