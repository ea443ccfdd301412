"""A service in the sandbox: its own processes on a controller, the real HAProxy and the `openai` client."""

import json
import re
import shutil
import ssl
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import recipe_of
from tests.support.tools import REPOSITORY, eventually, need_program, running
from tpuctl.agent.limits import DEADLINE_KEY
from tpuctl.clock import rfc3339
from tpuctl.deployment.core import labels
from tpuctl.errors import UsageError
from tpuctl.sandbox.control import Sandbox
from tpuctl.sandbox.platform import SandboxPlatform

QUESTION = [{"role": "user", "content": "Hello"}]
ONE = {"tpu": {"type": "v6e-1"}, "serve": {"model": "any/model"}, "service": {"lease": "30s"}}


@pytest.fixture(autouse=True)
def haproxy():
    need_program("haproxy", "haproxy")


def cloud(cli):
    state = cli("sandbox", "status", "--json").json
    return {kind: state[kind] for kind in ("resources", "firewalls", "addresses") if state[kind]}


def ready(cli):
    return {one["name"] for one in cli("status", "--json").json["replicas"] if one["state"] == "ready"}


@contextmanager
def asking_all_the_time(client):
    """Yield the outcome of each request so far: an answer, or an error."""
    outcomes = []
    done = threading.Event()

    def ask():
        while not done.wait(0.1):
            try:
                reply = client.chat.completions.create(model="qwen2", messages=QUESTION, max_tokens=2)
                outcomes.append(reply.choices[0].message.content)
            except openai.OpenAIError as error:
                outcomes.append(error)

    asking = threading.Thread(target=ask)
    asking.start()
    try:
        yield outcomes
    finally:
        done.set()
        asking.join()


def test_a_preempted_replica_is_replaced_behind_the_same_url_with_no_process_on_the_users_machine(cli):
    sets = ["--set=service.expose.allow=127.0.0.1", "--set=service.replicas=2"]
    up = cli("up", REPOSITORY / "recipes/qwen2-service.yaml", "--sandbox", "--json", *sets).json
    assert requests.get(f"{up['url']}/models").json()["data"][0]["id"] == "qwen2"
    before = ready(cli)
    assert [one["capacity"] for one in up["replicas"]] == ["on-demand", "spot"]

    (tunnel,) = running(cli.processes(), "tpuctl.cli.daemon")  # the rest are the sandbox's cloud and VMs
    tunnel.kill()
    trust = ssl.create_default_context(cafile=up["certificate"])
    http = openai.DefaultHttpxClient(verify=trust)
    client = openai.OpenAI(base_url=up["exposed_url"], api_key=up["api_key"], max_retries=0, http_client=http)

    def metrics():
        page = http.get(up["exposed_url"].replace("/v1", "/metrics"), headers=client.auth_headers).text
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def serving():
        return {one.labels["replica"] for one in metrics() if one.name.startswith("vllm:")}

    with asking_all_the_time(client) as outcomes:
        eventually(lambda: outcomes)
        cli("sandbox", "fault", "preempt")
        eventually(lambda: len(now := serving()) == 2 and now != before, 180)
        so_far = len(outcomes)
        eventually(lambda: len(outcomes) > so_far + 5)
    assert [one for one in outcomes if not isinstance(one, str)] == []
    assert ready(cli) & before == {up["replicas"][0]["name"]}
    assert "preempted" in [event["kind"] for event in cli("events", "--json").json["events"]]
    assert cli("keys", "list", "--json").json["keys"][0]["requests"] == len(outcomes)

    names = {one.name for one in metrics()}
    examples = REPOSITORY / "examples/monitoring"
    panels = json.loads((examples / "dashboard.json").read_text())["panels"]
    asked = (examples / "alerts.yaml").read_text() + json.dumps([one["targets"] for one in panels])
    assert set(re.findall(r"tpuctl_service_\w+", asked)) <= names

    cli("down", "--force")
    assert cloud(cli) == {}
    eventually(lambda: not cli.processes())


def test_a_controller_comes_back_from_a_reboot_and_a_dead_ones_replicas_end_themselves(cli):
    (cli.folder / "notes.txt").write_text("for every replica")
    install = {"files": ["notes.txt"], "setup": {"runtime": "grep 'every replica' notes.txt"}}
    cli("up", cli.recipe({**ONE, "install": install}), "--sandbox", "--run-setup")
    before = ready(cli)
    cli("sandbox", "fault", "reboot")
    eventually(lambda: cli("chat", "-m", "Hello", code=None).code == 0)
    assert ready(cli) == before

    cli("sandbox", "fault", "lose-host")
    eventually(lambda: len(cloud(cli)["resources"]) == 1, 120)
    assert labels.REVISION not in cloud(cli)["resources"][0]["labels"]
    cli("down", "--force")
    assert cloud(cli) == {}


def test_the_lifetime_ends_all_of_it_with_nobody_watching(cli):
    sets = ["--set=service.expose.allow=127.0.0.1", "--set=limits.lifetime=1h", "--no-tunnel"]
    cli("up", cli.recipe(ONE), "--sandbox", *sets)
    assert [len(found) for found in cloud(cli).values()] == [2, 2, 1]
    move_the_deadline(cli, datetime.now(UTC) + timedelta(seconds=10))
    eventually(lambda: cloud(cli) == {}, 120)


def move_the_deadline(cli, to):
    """Write it as gcloud would, since `up` refuses a lifetime that has passed by the time it is read."""
    controller = cloud(cli)["resources"][0]
    with closing(Sandbox(cli.home)) as sandbox:
        address = sandbox.open()
        zone = f"{address.endpoint}/compute/v1/projects/sandbox/zones/{controller['zone']}"
        url = f"{zone}/instances/{controller['id']}"
        login = {"Authorization": f"Bearer {address.token}"}
        metadata = requests.get(url, headers=login).json()["metadata"]
        next(item for item in metadata["items"] if item["key"] == DEADLINE_KEY)["value"] = rfc3339(to)
        requests.post(f"{url}/setMetadata", json=metadata, headers=login).raise_for_status()


def test_without_haproxy_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(UsageError, match="none on the PATH") as refused:
        SandboxPlatform().adapt(recipe_of(), None, False)
    assert "apt-get install haproxy" in refused.value.hint
