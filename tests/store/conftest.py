import contextlib

import pytest

from control_plane.store.backends import backend
from control_plane.store.backends.choice import new_backend
from control_plane.store.store import Store
from tests.teams.conftest import client, start, start_site, valkey

__all__ = ["client", "start", "start_site", "valkey"]


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(backend, "TICK_SECONDS", 0.03)


@pytest.fixture
async def open_store():
    async with contextlib.AsyncExitStack() as stack:

        async def open_store(url, folder=None, prepare=lambda store: None):
            store = Store(new_backend(url, folder))
            stack.push_async_callback(store.close)
            prepare(store)
            await store.open()
            return store

        yield open_store


@pytest.fixture(params=["memory", "sqlite", "valkey"])
def url(request, tmp_path):
    """A --store value for each backend."""
    if request.param == "valkey":
        return request.getfixturevalue("valkey").url
    return f"sqlite:{tmp_path}/store" if request.param == "sqlite" else "memory"


@pytest.fixture
async def store(url, open_store):
    return await open_store(url)
