"""A simulated engine's KV cache, shared between running requests and an LRU prefix cache.

It follows vLLM's block pool. A running request pins its blocks. When the request ends they become
evictable, and its last blocks are evicted first.
"""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    def __init__(self, blocks: int) -> None:
        """A pool of 0 blocks caches nothing, and fits any number of running requests."""
        self._size = blocks
        #: The reference count of each block that a running request uses.
        self._pins: dict[int, int] = {}
        #: The evictable blocks, least recently used first.
        self._cached: OrderedDict[int, None] = OrderedDict()

    def found(self, blocks: Sequence[int]) -> int:
        """The number of leading `blocks` that are in the cache."""
        pins, cached = self._pins, self._cached
        missing = (at for at, each in enumerate(blocks) if each not in cached and each not in pins)
        return next(missing, len(blocks)) if self._size else 0

    def fits(self, blocks: Sequence[int]) -> bool:
        """Whether `blocks` can be pinned now. A request larger than the pool runs alone."""
        pins = self._pins
        if not (self._size and pins) or len(pins) + len(blocks) <= self._size:
            return True
        return len(pins) + sum(each not in pins for each in blocks) <= self._size

    def pin(self, blocks: Sequence[int]) -> list[int]:
        """Pin `blocks`, and return the blocks that were evicted for them."""
        pins, cached = self._pins, self._cached
        for each in blocks:
            pins[each] = pins.get(each, 0) + 1
            cached.pop(each, None)
        return self._evict()

    def unpin(self, blocks: Sequence[int], last_is_full: bool) -> list[int]:
        """Release `blocks`, and return the evicted ones. A partial last block is never cached."""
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
