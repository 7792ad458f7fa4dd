import contextlib

import pytest

from data_plane.access.keys import Access
from data_plane.embedded.engine import EmbeddedEngine
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.sdk.settings import LinkSettings
from tests.harness.driver import driven
from tests.harness.model import tiny_model


@pytest.fixture
async def embedded(tmp_path):
    """Starts engines, on a tiny model unless the settings name another."""
    defaults = {"model": str(tiny_model(tmp_path / "tiny")), "threads": 1}
    async with contextlib.AsyncExitStack() as stack:

        async def start(role="", access=None, **settings):
            engine = EmbeddedEngine(
                EmbeddedSettings(**defaults | settings),
                LinkSettings(role=role),
                Access(access),
            )
            return await stack.enter_async_context(driven(engine))

        yield start


@pytest.fixture
async def tiny(embedded):
    return await embedded()
