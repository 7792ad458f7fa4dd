"""Results are recorded exactly once, whatever the store and other replicas do."""

import pytest

from control_plane.batches import lease
from control_plane.batches.lease import Lease, LeaseLost
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.store import Store
from tests.batches.rig import names
from tests.harness.waiting import until
from tokenplane.v1.batch_pb2 import BATCH_STATE_CANCELLING
from tokenplane.v1.batch_record_pb2 import BatchRecord


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)


@pytest.fixture
async def table():
    table = Store(MemoryBackend()).table("batches")
    await table.put({"batch": b""})
    return table


async def take(table):
    return await Lease.take(table, "batch", await table.get("batch"))


def add_result(record):
    record.batch.counts.completed += 1
    return {f"result/{record.revision}": b""}


async def test_a_replaced_holder_can_write_nothing(table):
    frozen, successor = await take(table), await take(table)
    with pytest.raises(LeaseLost):
        await frozen.write(add_result)
    await successor.write(add_result)
    assert len(await table.keys("result/")) == 1
    assert await Lease.take(table, "batch", b"") is None


async def test_a_write_keeps_a_client_s_cancellation(table):
    holder = await take(table)
    record = BatchRecord.FromString(await table.get("batch"))
    record.batch.state = BATCH_STATE_CANCELLING
    await table.put({"batch": record.SerializeToString()})
    await holder.write(add_result)
    batch = BatchRecord.FromString(await table.get("batch")).batch
    assert (batch.state, batch.counts.completed) == (BATCH_STATE_CANCELLING, 1)


async def test_a_holder_starts_over_if_the_store_went_back_in_time(table):
    holder = await take(table)
    snapshot = await table.get("batch")
    await holder.write(add_result)
    await table.put({"batch": snapshot})
    with pytest.raises(LeaseLost):
        await holder.write(add_result)


async def test_failed_writes_neither_lose_nor_repeat_a_result(start, monkeypatch):
    fleet = await start()
    user, backend = await fleet.user(), fleet.server.store.backend
    batch = await user.submit(names("held", 200))
    await until(lambda: fleet.engine.running)
    commit, writes = backend.commit, []

    async def unreliable(write):
        """Cycle through a lost write, a stored one that reports failure, and a successful one."""
        if not any(key.startswith("batch/") for key in write.changes):
            return await commit(write)
        writes.append(write)
        was_stored = len(writes) % 3 != 1 and await commit(write)
        if len(writes) % 3:
            raise backend.failed("write", "timed out")
        return was_stored

    monkeypatch.setattr(backend, "commit", unreliable)
    fleet.engine.released.set()
    _, outputs, _ = await user.ended(batch)
    assert len(outputs) == 200 and len(writes) > 3
