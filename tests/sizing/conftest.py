import pytest

from tests.support.in_process import World


@pytest.fixture
def world(google, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
    return World(google, tmp_path, monkeypatch)
