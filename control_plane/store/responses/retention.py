"""Bounds the age and the total size of the responses in one store.

When they take too much space, the owner that has the most loses its oldest. One team's traffic
therefore cannot evict the few responses of another.
"""

import asyncio
import contextlib
import heapq
import time
from collections.abc import Callable, Container

from control_plane.store.responses.chains import OVERHEAD_BYTES, Chains
from control_plane.store.responses.tombstones import Name
from control_plane.store.store import Store
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE
from tokenplane.v1.response_pb2 import StoredResponse

_BATCH = 50
_SWEEP_SECONDS, _MIN_SWEEP_SECONDS = 5.0, 0.1
# Eviction frees a little more than it must, so that it does not run after every write.
_TARGET = 0.98


class BoundedChains(Chains):
    def __init__(
        self, store: Store, max_age: Callable[[], float], max_mb: Callable[[], int], flag: str
    ) -> None:
        """`flag` is the setting behind `max_mb`."""
        super().__init__(store, max_age)
        self._max_mb, self._flag = max_mb, flag
        #: The total at the last sweep, and what this replica has added since.
        self.size = 0
        self._is_too_large = asyncio.Event()
        #: For each owner, a time before which it has no response.
        self._oldest: dict[str, float] = {}

    async def put(self, owner: str, response: StoredResponse, stored_at: float) -> int:
        capacity = self._max_mb() << 20
        if (size := response.ByteSize() + OVERHEAD_BYTES) > capacity * _TARGET:
            raise Failure(REASON_TOO_LARGE, f"{size} bytes do not fit into {self._flag}")
        added = await super().put(owner, response, stored_at)
        self._oldest[owner] = min(self._oldest.get(owner, 0), stored_at)
        self.size += added
        if self.size > capacity:
            self._is_too_large.set()
        return added

    async def run(self) -> None:
        while True:
            self._is_too_large.clear()
            with contextlib.suppress(Failure):  # The store has reported it.
                await self.sweep()
            await asyncio.sleep(_MIN_SWEEP_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_SWEEP_SECONDS, self._max_age() / 4)):
                    await self._is_too_large.wait()

    async def sweep(self) -> None:
        sizes = await self.sizes()
        self._oldest = {owner: self._oldest.get(owner, 0) for owner in sizes}
        for owner in sizes:
            sizes[owner] -= await self._expire(owner)
        self.size = sum(sizes.values())
        if self.size > (capacity := self._max_mb() << 20):
            await self._shrink(sizes, self.size - capacity * _TARGET)

    async def keep_only(self, names: Container[Name]) -> None:
        for owner in await self.sizes():
            after = ""
            while entries := await self.oldest(owner, _BATCH, after):
                await self.evict([each for each in entries if each.name not in names])
                after = entries[-1].key
                await asyncio.sleep(0)

    async def _expire(self, owner: str) -> int:
        freed, cutoff = 0, time.time() - self._max_age()
        while self._oldest[owner] <= cutoff:
            if not (entries := await self.oldest(owner, _BATCH)):
                break
            freed += await self.evict([each for each in entries if each.stored_at <= cutoff])
            self._oldest[owner] = next((x.stored_at for x in entries if x.stored_at > cutoff), 0)
            await asyncio.sleep(0)  # The memory backend never yields.
        return freed

    async def _shrink(self, sizes: dict[str, int], excess: float) -> None:
        while sizes and excess > 0:
            owner, *others = heapq.nlargest(2, sizes, key=sizes.__getitem__)
            lead = sizes[owner] - (sizes[others[0]] if others else 0)
            if entries := await self.oldest(owner, _BATCH):
                freed = await self.evict(entries, min(excess, max(lead, excess / len(sizes))))
                sizes[owner] -= freed
                self.size -= freed
                excess -= freed
            else:
                del sizes[owner]
            await asyncio.sleep(0)
