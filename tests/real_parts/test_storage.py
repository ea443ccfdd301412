"""Weights on a VM whose disk is too small for them."""

from tests.support.project import steps_of

SMALL_DISK = "sudo mount -t tmpfs -o size=1m,uid=$(id -u) none ~/.tpuctl/models"
BIG = {"config.json": b"{}", "model.safetensors": bytes(3 << 20)}


def test_weights_that_do_not_fit_go_to_a_tmpfs_and_come_back_after_a_reboot(project, cli):
    project.hub.publish("acme/big", BIG)
    recipe = project.recipe({"method": "none", "setup": {"host": SMALL_DISK}}, {"model": "acme/big"})

    assert "3 MiB in memory" in cli("up", recipe).err
    assert project.server()["weights"] == sorted(BIG)

    project.cloud.reboot()
    assert steps_of(cli("up", recipe), "done") == {"Weights", "Server", "First completion"}
    assert project.server()["weights"] == sorted(BIG)
