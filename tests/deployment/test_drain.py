"""`restart` and `up` wait for the requests under way."""

import pytest


@pytest.fixture
def busy_for(world):
    """Give the server requests for so many seconds. Return when it was then stopped, counted from now."""
    world.recipe.write_text("tpu: {type: v6e-1}\ninstall: {method: none}\nserve: {model: /models/tiny}")
    world.up()
    clock = world.google.clock

    def run(seconds, *command):
        def intercept(operation, request, answer):
            if operation == "serve":
                stopped.append(clock.seconds - began)
            if operation == "gauges" and clock.seconds < began + seconds:
                return {**answer(), "metrics": {"vllm:num_requests_running": 3}}
            return answer()

        began = clock.seconds
        stopped = []
        world.vms.intercept = intercept
        return world(*command).err, stopped[0]

    return run


def test_a_restart_waits_as_long_as_the_requests_take_and_no_longer_than_it_may(busy_for):
    assert 60 <= busy_for(60, "restart")[1] < 70
    assert 60 <= busy_for(60, "up", "demo", "--set=serve.args.seed=1")[1] < 70
    said, waited = busy_for(3600, "restart", "--drain=30s")
    assert 30 <= waited < 40
    assert "3 requests were still running after 30s" in said
    assert busy_for(3600, "restart", "--drain=0")[1] < 10


def test_an_up_that_changes_nothing_waits_for_nothing(busy_for):
    assert busy_for(3600, "up", "demo")[1] < 10


def test_a_new_install_is_finished_before_the_drain_and_its_device_check_comes_after(world):
    world.recipe.write_text("tpu: {type: v6e-1}\ninstall: {method: pip}\nserve: {model: /models/tiny}")
    world.up()
    clock = world.google.clock
    began = clock.seconds
    started_at = {}

    def intercept(operation, request, answer):
        reply = answer()
        if operation == "apply":
            started_at.update(dict.fromkeys(reply["started"], clock.seconds - began))
        if operation == "gauges" and clock.seconds < began + 60:
            return {**reply, "metrics": {"vllm:num_requests_running": 3}}
        return reply

    world.vms.intercept = intercept
    world("restart", "--set=install.version=0.31.0")
    assert started_at["install"] < 10 < 60 <= started_at["devices"] < 70
