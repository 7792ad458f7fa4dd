import contextlib

import pytest

from tests.app.conftest import router
from tests.batches.rig import BatchFleet, Echo
from tests.teams.conftest import valkey

__all__ = ["router", "valkey"]


@pytest.fixture
async def start():
    """Start a fleet whose `engine` is an Echo."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            fleet = await stack.enter_async_context(BatchFleet(**settings))
            fleet.engine = Echo()
            fleet.host = await fleet.add(fleet.engine, name="echo")
            fleet.plane.catalog.is_settled = True
            return fleet

        yield start
