"""Finds the unfinished batches that no replica is running, and runs them on this one."""

import asyncio
import contextlib
import logging
import time

from control_plane.batches import keys, lease
from control_plane.batches.context import RunContext
from control_plane.batches.run import Run
from data_plane.contract.failure import Failure
from tokenplane.v1.batch_pb2 import BatchStatus
from tokenplane.v1.batch_record_pb2 import BatchRecord

log = logging.getLogger("tokenplane.batches")

_STOP_SECONDS = 3.0


class Runner:
    def __init__(self, context: RunContext, is_store_shared: bool) -> None:
        self._context, self._is_store_shared = context, is_store_shared
        #: This replica's batches, by the keys of their records.
        self.runs: dict[str, Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # For each batch of another replica: its latest revision, and when that was first seen.
        self._seen: dict[str, tuple[int, float]] = {}
        self._woken = asyncio.Event()

    def wake(self, key: str) -> None:
        """React at once to a batch that was created or cancelled on this replica."""
        if key in self.runs:
            self.runs[key].wake()
        else:
            self._woken.set()

    def statuses(self) -> list[BatchStatus]:
        return [run.status() for run in self.runs.values()]

    async def watch(self) -> None:
        while True:
            self._woken.clear()
            with contextlib.suppress(Failure):  # The store reports its own failures.
                await self._take_orphans()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(lease.RENEW_SECONDS):
                    await self._woken.wait()

    async def stop(self) -> None:
        """Give up the leases. Call it after cancelling `watch`."""
        for run in self.runs.values():
            run.stop()
        if tasks := list(self._tasks):
            await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _take_orphans(self) -> None:
        table, now = self._context.table, time.monotonic()
        active = [
            keys.owned(keys.BATCHES, *keys.owner_and_id(key))
            async for key in keys.scan(table, keys.ACTIVE)
        ]
        others = [key for key in active if key not in self.runs]
        self._seen = {key: self._seen[key] for key in others if key in self._seen}
        for key, stored in zip(others, await table.get_many(others), strict=True):
            if stored is None or self._context.plane.stopping:
                continue
            if self._is_orphan(key, BatchRecord.FromString(stored), now) and (
                taken := await lease.Lease.take(table, key, stored)
            ):
                self.runs[key] = Run(self._context, keys.owner_and_id(key)[0], taken)
                self._tasks.add(task := asyncio.create_task(self._run(key)))
                task.add_done_callback(self._tasks.discard)

    def _is_orphan(self, key: str, record: BatchRecord, now: float) -> bool:
        """Time a lease on this replica's own clock, so that the replicas' clocks need not agree."""
        if record.batch.HasField("end_time"):
            return False
        # A replica that does not know the key would fail the batch, but may be about to learn it.
        if not (record.holder and self._is_store_shared) and self._knows_key(record):
            return True
        if key not in self._seen or self._seen[key][0] != record.revision:
            self._seen[key] = record.revision, now
        return now - self._seen[key][1] >= lease.LEASE_SECONDS

    def _knows_key(self, record: BatchRecord) -> bool:
        access = self._context.access
        try:
            access.client(access.delegated(record.key_reference))
        except Failure:
            return False
        return True

    async def _run(self, key: str) -> None:
        _, id = keys.owner_and_id(key)
        try:
            await self.runs[key].run()
        except lease.LeaseLost:
            log.warning("batch %s was taken over by another replica", id)
        except Failure as failure:
            log.warning("batch %s is interrupted, and will go on: %s", id, failure.message)
        finally:
            del self.runs[key]
