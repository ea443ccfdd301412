import pytest

from tests.support.controllers import Controllers


@pytest.fixture
def controllers(world, monkeypatch):
    return Controllers(world, monkeypatch)
