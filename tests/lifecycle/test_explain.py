import pytest

from tpuctl.errors import InstallError
from tpuctl.lifecycle import logs
from tpuctl.lifecycle.explain import explained, not_ready


@pytest.mark.parametrize(("silent", "cause"), [(30, None), (1500, "engine_hung")])
def test_a_server_that_is_late_hangs_only_if_its_log_is_silent(silent, cause):
    error = not_ready({"silent_seconds": silent, "detail": "compiling"}, limit=3600)

    assert (error.cause, "limits.ready" in error.hint) == (cause, True)


@pytest.mark.parametrize("public", [False, True])
def test_a_download_that_fails_with_no_public_address_points_to_cloud_nat(world, monkeypatch, public):
    world.up(f"tpu.public_ip={public}", "ssh.via=internal")
    monkeypatch.setattr(logs, "read", lambda *_: ["dial tcp 192.0.2.1:443: i/o timeout"])
    source = logs.LogSource("steps", "install")
    error = explained(InstallError("The pull failed."), world.deployment().record, None, source)

    assert error.cause == "no_route"
    assert ("no public address" in error.message, "routers nats create" in error.hint) == (not public,) * 2
