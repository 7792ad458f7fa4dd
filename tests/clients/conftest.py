import pytest

from tests.clients.rig import Rig


@pytest.fixture
async def rig(processes):
    rig = Rig(processes)
    yield rig
    await rig.tap.stop()
    print(*rig.tap.exchanges, sep="\n")
