import pytest

from tests.harness.fleet import Fleet


@pytest.fixture
async def fleet():
    async with Fleet(policy="round_robin") as running:
        running.url = await running.facade()
        yield running
