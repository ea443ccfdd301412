"""Strict server-side dry runs on a real kube-apiserver and etcd. docs/testing.md says where to get them."""

import os
import subprocess

import pytest

from tests.support.manifests import EXPORTABLE, export
from tests.support.tools import eventually, free_port, need, need_program

pytestmark = pytest.mark.kubernetes
FULL = [
    "limits.idle=",
    "service.replicas={min: 1, max: 4}",
    "tpu.capacity=[spot, on-demand]",
    "serve.model=gs://weights/model",
    "cache.bucket=gs://caches",
    'env={A: "1e3", B: "y", C: "0o17", D: "$(A)"}',
]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    etcd, server, client = (
        need_program(name, "conda-forge") for name in ("etcd", "kube-apiserver", "kubectl")
    )
    schemas = need(
        os.environ.get("CRD_FOLDER"), "CRD_FOLDER, with LeaderWorkerSet's and PodMonitoring's schemas"
    )
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens").write_text("made-up,tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    commands = [
        [
            etcd,
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
        ],
        [
            server,
            f"--etcd-servers={store}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=192.0.2.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            "--service-cluster-ip-range=10.0.0.0/24",
        ],
    ]

    def run(*words, text=None):
        access = [f"--server=https://127.0.0.1:{port}", "--token=made-up", "--insecure-skip-tls-verify"]
        argv = [client, *access, f"--kubeconfig={os.devnull}", f"--cache-dir={folder}/cache", *words]
        return subprocess.run(argv, input=text, capture_output=True, text=True)

    processes = [subprocess.Popen(command, cwd=folder) for command in commands]
    try:
        eventually(lambda: run("get", "--raw=/readyz").returncode == 0, seconds=200)
        assert not run("create", "-f", schemas).returncode
        assert not run("wait", "--for=condition=established", "crd", "--all").returncode
        yield lambda text: run("apply", "--dry-run=server", "--validate=strict", "-f", "-", text=text)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("sets", [[], FULL], ids=["shipped", "full"])
@pytest.mark.parametrize("name", EXPORTABLE)
def test_the_server_takes_every_object(kubectl, name, sets):
    exported = export(name, *sets)
    done = kubectl(exported.text)

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("created (server dry run)") == len(exported.objects)


@pytest.mark.parametrize("name", ["qwen2-v6e", "llama3-70b-v6e-16"])
def test_the_server_would_refuse_a_misspelt_field(kubectl, name):
    assert "startupprobe" in kubectl(export(name).text.replace("startupProbe", "startupprobe")).stderr
