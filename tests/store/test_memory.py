"""The store in a replica's memory."""

import pytest

from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from control_plane.store.memory import MemoryStore
from data_plane.contract.failure import Failure

SETTINGS = ControlSettings(store_memory_mb=1, store_max_age=100)


async def test_the_owner_with_the_most_loses_its_oldest():
    store = MemoryStore(VirtualClock(), lambda: SETTINGS)
    await store.put("small", "0", b"little")
    for number in range(9):
        await store.put("large", str(number), bytes(300_000))
        assert store.size <= 1 << 20
    kept = [number for number in range(9) if await store.get("large", str(number))]
    assert (kept, await store.get("small", "0")) == ([6, 7, 8], b"little")
    with pytest.raises(Failure, match="--store-memory-mb"):
        await store.put("large", "9", bytes(1 << 20))
    assert await store.get("large", "6")


async def test_a_value_expires_even_if_no_one_asks():
    store = MemoryStore(clock := VirtualClock(), lambda: SETTINGS)
    await store.put("a", "old", b"1")
    clock.advance(70)
    await store.put("a", "new", b"2")
    clock.advance(40)
    assert (await store.get("a", "old"), await store.get("a", "new")) == (None, b"2")
    clock.advance(130)
    assert store.size == 0
