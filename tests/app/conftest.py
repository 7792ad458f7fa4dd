import pytest

from tests.app.rig import HttpEngine, Router


@pytest.fixture
async def router(processes):
    """A router that the test must start."""
    made = Router(processes)
    yield made
    await made.close()


@pytest.fixture
async def http_engine():
    """Starts one more HTTP engine each time it is called."""
    engines = []

    async def start(socket_path=None):
        engines.append(HttpEngine())
        await engines[-1].start(socket_path)
        return engines[-1]

    yield start
    for engine in engines:
        await engine.runner.cleanup()
