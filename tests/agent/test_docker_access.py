import pytest

from tpuctl.agent import docker
from tpuctl.agent.machine import UNPRIVILEGED
from tpuctl.agent.protocol import AgentError


def test_a_refusal_is_not_waited_out(tmp_path, monkeypatch):
    program = tmp_path / "docker"
    program.write_text("#!/bin/sh\necho 'permission denied while trying to connect' >&2\nexit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(UNPRIVILEGED, "1")

    with pytest.raises(AgentError) as caught:
        docker.command.__wrapped__()
    assert caught.value.cause == "docker_permission"
