import pytest

from tpuctl.lifecycle.explain import not_ready


@pytest.mark.parametrize(("silent", "cause"), [(30, None), (1500, "engine_hung")])
def test_a_server_that_is_late_hangs_only_if_its_log_is_silent(silent, cause):
    error = not_ready({"silent_seconds": silent, "detail": "compiling"}, limit=3600)

    assert (error.cause, "limits.ready" in error.hint) == (cause, True)
