import random

import pytest

from tests.support.hub import GOOD_TOKEN
from tpuctl.agent import hub as agent_hub
from tpuctl.agent.download import fetch
from tpuctl.agent.hub import Hub, RemoteFile
from tpuctl.agent.protocol import AgentError
from tpuctl.agent.weights import choose_files

DATA = random.Random(0).randbytes(10_000)
FILES = {"config.json": b"{}", "empty": b"", "sub/a b.txt": b"text", "model.safetensors": DATA}


@pytest.fixture
def download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(agent_hub.random, "uniform", lambda *_: 0)  # no waiting between tries
    hub.publish("acme/model", FILES, gated=True)

    def download(token=GOOD_TOKEN, revision="main"):
        client, progress = Hub(hub.endpoint, "acme/model", token), []
        commit = client.commit(revision)
        fetch(client, commit, client.listing(commit).files, tmp_path, progress.append, piece_bytes=3000)
        return progress

    return download


def on_disk(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_files_arrive_whole_through_broken_connections(hub, download, tmp_path, ignore_ranges):
    hub.cut_downloads, hub.ignore_ranges = 5, ignore_ranges

    assert download()[-1] == sum(map(len, FILES.values()))
    assert on_disk(tmp_path) == FILES
    assert not [headers for _, headers in hub.downloads() if "Authorization" in headers]


def test_only_missing_pieces_are_fetched(hub, download, tmp_path):
    (tmp_path / "model.safetensors.part").write_bytes(DATA[:6500])
    (tmp_path / "model.safetensors.pieces").write_text("0-3000\n3000-6000\n6000-90")
    download()
    download()

    assert on_disk(tmp_path) == FILES
    assert sorted(headers["Range"] for _, headers in hub.downloads()) == [
        "bytes=6000-8999",
        "bytes=9000-9999",
    ]


def test_a_damaged_file_is_not_kept(hub, download, tmp_path):
    hub.corrupt = True

    with pytest.raises(AgentError, match="damaged"):
        download()
    assert not list(tmp_path.glob("model*"))


def test_a_refusal_is_about_access(download):
    with pytest.raises(AgentError, match="401 GatedRepo") as caught:
        download(token="hf_stale")
    assert caught.value.kind == "model_access"


def test_a_mirror_that_lists_one_folder_at_a_time_gives_the_commit_asked_for(hub, download, tmp_path):
    files = {**FILES, "a b/deep/er.txt": b"deeper"}
    wanted = hub.publish("acme/model", files)
    hub.publish("acme/model")
    hub.only_lists = ["", "sub", "a b", "a b/deep"]
    download(revision=wanted)

    assert on_disk(tmp_path) == files


def test_a_folder_that_a_mirror_will_not_list_is_named(hub):
    commit = hub.publish("acme/model", FILES)
    hub.only_lists = [""]
    listing = Hub(hub.endpoint, "acme/model", None).listing(commit)

    assert {file.path for file in listing.files} == set(FILES) - {"sub/a b.txt"}
    assert listing.unlisted_folders == ["sub"]


def test_a_commit_that_is_not_there_is_refused(download):
    with pytest.raises(AgentError, match="404 RevisionNotFound") as caught:
        download(revision="0" * 40)
    assert caught.value.kind == "model_access"


@pytest.mark.parametrize(
    ("names", "load_format", "chosen"),
    [
        (
            "config.json model.safetensors pytorch_model.bin onnx/model.onnx original/a.pth",
            "auto",
            "config.json model.safetensors",
        ),
        (
            "model.safetensors.index.json s1.safetensors old.safetensors consolidated.safetensors",
            "auto",
            "model.safetensors.index.json s1.safetensors",
        ),
        (
            "params.json s1.safetensors consolidated.safetensors",
            "mistral",
            "params.json consolidated.safetensors",
        ),
        ("params.json consolidated.safetensors", "auto", "params.json consolidated.safetensors"),
        (
            "1_Pooling/config.json pytorch_model.bin ../escape /etc/escape",
            "auto",
            "1_Pooling/config.json pytorch_model.bin",
        ),
    ],
)
def test_one_copy_of_the_weights_is_chosen(names, load_format, chosen):
    files = [RemoteFile(name, 1, None) for name in names.split()]
    index = {"weight_map": {"w": "s1.safetensors"}}

    assert [file.path for file in choose_files(files, load_format, lambda: index)] == chosen.split()
