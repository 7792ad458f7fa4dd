import pytest
from redis.asyncio import Redis

from tests.app.conftest import http_engine, router
from tests.control_plane.conftest import start
from tests.facade.conftest import start_site
from tests.teams.rig import Valkey

__all__ = ["http_engine", "router", "start", "start_site"]


@pytest.fixture
async def valkey(processes):
    return await Valkey(processes).start()


@pytest.fixture
async def client(valkey):
    async with Redis.from_url(valkey.url) as connected:
        yield connected
