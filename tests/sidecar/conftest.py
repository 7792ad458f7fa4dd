import contextlib
import functools

import pytest

from tests.sidecar.rig import Rig


@pytest.fixture
async def start_rig():
    """For a test that needs settings of its own."""
    async with contextlib.AsyncExitStack() as stack:
        yield functools.partial(Rig.start, stack)


@pytest.fixture
async def rig(start_rig):
    return await start_rig()
