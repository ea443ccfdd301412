"""The commands of the header and of the pods, run by the real programs."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.manifests import export, serving_pod
from tests.support.serving_bytes import Server
from tests.support.tools import need_program

pytestmark = pytest.mark.slow


def commands_in(text):
    header = [line[2:] for line in text.partition("\n---")[0].splitlines()]
    return textwrap.dedent("\n".join(line for line in header if line.startswith("  ")))


@pytest.fixture
def gke():
    """GKE's API, as far as it takes to see what gcloud asks of it."""
    pools = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"name": "operation", "status": "DONE"}')

        def do_POST(self):
            pools.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["nodePool"])
            self.do_GET()

    with contextlib.closing(Server(Handler)) as server:
        yield f"{server.url}/", pools


def test_gcloud_makes_node_pools_that_fit_the_pods_and_no_secret_is_an_argument(google, gke, tmp_path):
    need_program("gcloud", "the Google Cloud SDK")
    url, pools = gke
    exported = export("llama3-70b-v6e-16", "tpu.capacity=spot", "tpu.labels.team=ml")
    kubectl = 'kubectl() { echo "$@"; for a; do case $a in --from-file=*) cat "${a##*=}";; esac; done; }'
    env = {
        **os.environ,
        **google.environment(),
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER": url,
        "CLOUDSDK_CONTAINER_USE_CLIENT_CERTIFICATE": "false",
        "CLUSTER": "ours",
        "HF_TOKEN": "made-up-token",
    }
    script = f"{kubectl}\n{commands_in(exported.text)}"
    done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    assert len({pool["name"] for pool in pools}) == 2, "one replica, and one for an update"
    config = pools[0]["config"]
    assert (config["machineType"], config["spot"]) == ("ct6e-standard-4t", True)
    assert (pools[0]["placementPolicy"]["tpuTopology"], pools[0]["autoscaling"]["maxNodeCount"]) == ("4x4", 4)
    arguments, _, piped = done.stdout.partition("create secret")[2].partition("\n")
    assert "made-up-token" in piped and "made-up-token" not in arguments


def test_a_pod_downloads_one_copy_of_the_pinned_commit(hub, tmp_path):
    wanted = {"config.json": b"{}", "model.safetensors": b"first"}
    copies = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "original/a.pth"], b"copy")
    commit = hub.publish("team/model", wanted | copies)
    hub.publish("team/model", {"model.safetensors": b"second"})
    objects = export("qwen2-v6e", "serve.model=team/model", f"serve.revision={commit}").objects
    (download,) = serving_pod(objects)["spec"]["initContainers"]

    env = {**os.environ, "HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "home")}
    folder = tmp_path / "model"
    subprocess.run(
        [sys.executable, *download["command"][1:], *download["args"][:-1], folder], env=env, check=True
    )

    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".cache"} == wanted


def test_no_secret_is_made_of_an_unset_variable():
    script = f"gcloud() {{ :; }}; kubectl() {{ echo made; }}\n{commands_in(export('llama3-v6e').text)}"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.stdout, "HF_TOKEN" in done.stderr) == ("", True)


def test_a_vllm_of_unknown_version_ends_only_after_its_answers():
    running = [2, 0]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f'vllm:num_requests_running{{model_name="a b"}} {running.pop(0)}.0\n'.encode())

    pod = serving_pod(export("qwen2-v6e", image="registry.example/ours:1").objects)["spec"]
    _, *script, _, _, most = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    with contextlib.closing(Server(Handler)) as server:
        subprocess.run([sys.executable, *script, str(server.server_port), "0", most], check=True)
    assert not running and pod["terminationGracePeriodSeconds"] > int(most)
