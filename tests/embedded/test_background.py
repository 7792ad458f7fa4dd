"""Background work on the embedded engine."""

from data_plane.access.keys import Access
from data_plane.embedded.engine import EmbeddedEngine
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.sdk.settings import LinkSettings
from tests.batches.rig import BatchFleet, greedy_batch
from tests.harness.model import model_folder


async def test_a_greedy_batch_is_the_same_with_and_without_preemption():
    settings = EmbeddedSettings(model=str(model_folder()), threads=1)
    async with BatchFleet() as fleet:
        await fleet.add(EmbeddedEngine(settings, LinkSettings(), Access(None)), capacity=1)
        expected = await greedy_batch(fleet, "default", preempt=False)
        assert await greedy_batch(fleet, "default", preempt=True) == expected
