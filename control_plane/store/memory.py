"""An in-memory store, bounded in size and in the age of its entries.

When the store is full, it evicts the oldest entry of the owner that uses the capacity memory. One
team's traffic therefore cannot evict the few entries of another.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container

from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.runtime.clock import Clock
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE

# An entry's approximate memory overhead, in addition to its key and value.
_ENTRY_BYTES = 250
_SWEEP_SECONDS = 60.0


class MemoryStore:
    def __init__(self, clock: Clock, settings: Callable[[], ControlSettings]) -> None:
        self._clock, self._settings = clock, settings
        #: Each owner's entries, oldest first, with the time at which each was stored.
        self._values: dict[str, OrderedDict[str, tuple[bytes, float]]] = {}
        self._sizes: Counter[str] = Counter()
        self._is_sweep_scheduled = False

    @property
    def size(self) -> int:
        return self._sizes.total()

    async def put(self, owner: str, key: str, value: bytes) -> None:
        capacity = self._settings().store_memory_mb << 20
        self._remove(owner, key)
        if (size := _size_of(key, value)) > capacity:
            raise Failure(REASON_TOO_LARGE, f"{size} bytes do not fit into --store-memory-mb")
        while self.size + size > capacity:
            ((largest, _),) = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._values[largest])))
        self._values.setdefault(owner, OrderedDict())[key] = value, self._clock.now()
        self._sizes[owner] += size
        self._schedule_sweep()

    async def get(self, owner: str, key: str) -> bytes | None:
        self._expire(owner)
        entry = self._values[owner].get(key) if owner in self._values else None
        return entry[0] if entry else None

    async def delete(self, owner: str, key: str) -> bool:
        self._expire(owner)
        return self._remove(owner, key)

    def keep_only(self, names: Container[tuple[str, str]]) -> None:
        """Remove each value whose owner and key are not among `names`."""
        for owner, values in list(self._values.items()):
            for key in [key for key in values if (owner, key) not in names]:
                self._remove(owner, key)

    def _remove(self, owner: str, key: str) -> bool:
        if owner not in self._values or (entry := self._values[owner].pop(key, None)) is None:
            return False
        self._sizes[owner] -= _size_of(key, entry[0])
        if not self._values[owner]:
            del self._values[owner], self._sizes[owner]
        return True

    def _expire(self, owner: str) -> None:
        oldest_allowed = self._clock.now() - self._settings().store_max_age
        while values := self._values.get(owner):
            key, (_, put_at) = next(iter(values.items()))
            if put_at > oldest_allowed:
                break
            self._remove(owner, key)

    def _schedule_sweep(self) -> None:
        if self._values and not self._is_sweep_scheduled:
            self._is_sweep_scheduled = True
            self._clock.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._is_sweep_scheduled = False
        for owner in list(self._values):
            self._expire(owner)
        self._schedule_sweep()


def _size_of(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_BYTES
