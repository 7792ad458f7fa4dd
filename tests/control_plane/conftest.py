import contextlib

import pytest

from tests.harness.fleet import Fleet


@pytest.fixture
async def start():
    """Starts control planes with the given settings. After the test, every count must be zero."""
    fleets = []
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            fleets.append(await stack.enter_async_context(Fleet(**settings)))
            return fleets[-1]

        yield start
        for fleet in fleets:
            await fleet.idle()


@pytest.fixture(params=["direct", "grpc"])
def interface(request):
    """Gives a fleet's Inference interface, over each transport in turn."""

    async def interface(fleet):
        return fleet.server.inference if request.param == "direct" else await fleet.remote()

    return interface
