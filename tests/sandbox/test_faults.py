"""The faults that users switch on themselves."""

from tests.support.tools import eventually

BARE = {"tpu": {"type": "v6e-1", "zones": ["us-east5-a", "us-east5-b"]}}


def test_a_fault_holds_until_it_is_cleared(cli):
    recipe = cli.recipe(BARE)
    cli("sandbox", "fault", "quota")
    assert cli("up", recipe, "--sandbox", "--json", code=4).error["kind"] == "quota"
    assert "until cleared" in cli("sandbox", "status").out

    cli("sandbox", "clear")
    cli("sandbox", "fault", "no-capacity", "--zone", "us-east5-a")
    cli("sandbox", "fault", "lost-reply", "--count", "1")
    cli("sandbox", "fault", "expired-token", "--count", "1")
    assert cli("up", recipe, "--sandbox", "--json").json["zone"] == "us-east5-b"
    assert [r["zone"] for r in cli("sandbox", "status", "--json").json["resources"]] == ["us-east5-b"]

    assert "stockout" in cli("sandbox", "fault", "stokout", code=2).err
    cli("sandbox", "stop")
    assert cli.processes() == []


def test_what_can_happen_to_a_deployment(cli):
    cli("up", cli.recipe(BARE), "--sandbox")
    shell = cli.start("ssh", "--", "sh", "-c", "echo in; sleep 600")
    assert shell.stdout.readline() == "in\n"
    cli("sandbox", "fault", "drop-ssh")
    assert shell.wait() == 255

    cli("sandbox", "fault", "reboot")
    eventually(lambda: cli("ssh", "--", "true", code=None).code == 0)

    cli("sandbox", "fault", "preempt", "demo")
    assert cli("status", "--json").json["state"] == "preempted"
    assert cli("gc", "--force", "--json").json["leftovers"][0]["name"] == "demo"
    eventually(lambda: not cli.processes())


def test_a_rehearsal_checks_the_real_recipe_and_keeps_the_token_from_its_endpoint(cli, hub):
    sets = [f"env.HF_ENDPOINT={hub.endpoint}", "tpu.type=v6e-8", "serve.args.tensor-parallel-size=8"]
    refused = cli("up", "qwen2-v6e", "--sandbox", *(f"--set={one}" for one in sets), code=2)

    assert "28 attention heads" in refused.err
    assert (hub.seen, cli.records()) == ([], [])
