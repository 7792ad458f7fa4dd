import contextlib

import pytest

from tests.app.conftest import router
from tests.keys.rig import Sites

__all__ = ["router"]


@pytest.fixture
async def sites():
    async with contextlib.AsyncExitStack() as stack:
        yield Sites(stack)


@pytest.fixture
async def site(sites):
    return await sites.router()
