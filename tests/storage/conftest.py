import pytest

from feedline.storage.remote import retrying
from tests.support.servers import web_server


@pytest.fixture
def server(stored, monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_PAUSE", 0.001)
    with web_server(stored) as server:
        server.set_bytes = sum(path.stat().st_size for path in stored.iterdir())
        yield server
