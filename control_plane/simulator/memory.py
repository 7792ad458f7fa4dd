"""A virtual engine's KV memory, which running requests share with an LRU prefix cache.

It works as vLLM's block pool does. A running request pins its blocks. When it ends they become
cache, with its tail first in line for eviction.
"""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, blocks: int) -> None:
        """A pool of 0 blocks caches nothing, and has room for any number of running requests."""
        self._size = blocks
        #: For each block in use, how many running requests have it.
        self._pins: dict[int, int] = {}
        #: The other blocks, least recently used first.
        self._cached: OrderedDict[int, None] = OrderedDict()

    def found(self, blocks: Sequence[int]) -> int:
        """How many blocks at a prompt's beginning are there."""
        pins, cached = self._pins, self._cached
        missing = (at for at, each in enumerate(blocks) if each not in cached and each not in pins)
        return next(missing, len(blocks)) if self._size else 0

    def fits(self, blocks: Sequence[int]) -> bool:
        """A request that is larger than the whole memory runs alone."""
        pins = self._pins
        if not (self._size and pins) or len(pins) + len(blocks) <= self._size:
            return True
        return len(pins) + sum(each not in pins for each in blocks) <= self._size

    def pin(self, blocks: Sequence[int]) -> list[int]:
        """Gives the blocks that had to go."""
        pins, cached = self._pins, self._cached
        for each in blocks:
            pins[each] = pins.get(each, 0) + 1
            cached.pop(each, None)
        return self._evict()

    def unpin(self, blocks: Sequence[int], last_is_full: bool) -> list[int]:
        """Gives the blocks that had to go. One that is not full is never cached."""
        pins, cached = self._pins, self._cached
        for each in reversed(blocks):
            if left := pins.pop(each) - 1:
                pins[each] = left
            else:
                cached[each] = None
        if not last_is_full and blocks[-1] in cached:
            del cached[blocks[-1]]
            return [blocks[-1], *self._evict()]
        return self._evict()

    def _evict(self) -> list[int]:
        cached = self._cached
        excess = min(len(self._pins) + len(cached) - self._size, len(cached))
        return [cached.popitem(last=False)[0] for _ in range(excess)]
