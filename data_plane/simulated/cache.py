"""The simulated prefix cache: an LRU of blocks, keyed by the router's prefix hashes."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockCache:
    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens
        self._tokens_of: OrderedDict[int, int] = OrderedDict()
        self._used = 0

    def cached_tokens(self, hashes: Sequence[int], prompt_tokens: int) -> int:
        """Return a prompt's cached tokens. As in real engines, the last token is never cached."""
        missing = (at for at, block in enumerate(hashes) if block not in self._tokens_of)
        found = next(missing, len(hashes))
        return min(prompt_tokens * found // len(hashes), prompt_tokens - 1) if found else 0

    def store(self, hashes: Sequence[int], prompt_tokens: int) -> list[int]:
        """Cache a prompt's blocks and return the evicted ones. Later blocks are evicted first."""
        for block in reversed(hashes):
            size = self._tokens_of.pop(block, 0)
            if not size:
                size = max(prompt_tokens // len(hashes), 1)
                self._used += size
            self._tokens_of[block] = size
        evicted = []
        while self._used > self._capacity:
            block, size = self._tokens_of.popitem(last=False)
            self._used -= size
            evicted.append(block)
        return evicted

    def clear(self) -> list[int]:
        """Evict all blocks and return their hashes."""
        evicted = list(self._tokens_of)
        self._tokens_of.clear()
        self._used = 0
        return evicted
