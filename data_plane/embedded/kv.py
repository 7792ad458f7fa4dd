"""KV memory: one budget shared by running sequences, KV awaiting transfer and the prefix cache.

Each sequence owns one contiguous, append-only KV array, so its prefix can be read while a step
appends to it. A released array stays in the pool as a prefix cache entry, and entries are evicted
in LRU order when memory is needed.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from data_plane.embedded.config import Config, Floats
from data_plane.sdk.engine import Report

# KV memory is allocated in multiples of this many tokens.
BLOCK_TOKENS = 128
# A lookup scans every entry, so the cache is bounded by entry count as well as by size.
_MAX_CACHE_ENTRIES = 512


def round_up_to_block(tokens: int) -> int:
    """Round a token count up to a multiple of the block size."""
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


class Kv:
    """The KV cache of one token sequence."""

    def __init__(self, salt: str, array: Floats) -> None:
        self.salt = salt
        self.array = array
        #: The tokens whose KV is in `array`.
        self.tokens = np.empty(0, np.int32)
        # The tokens allocated to this entry from the pool's budget.
        self.capacity = 0
        # The router's prefix hashes for the prompts in this entry.
        self.hashes: set[int] = set()

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        """Record that the KV of these tokens has been written."""
        self.tokens = np.concatenate([self.tokens, np.array(tokens, np.int32)])


class KvPool:
    """Tracks KV allocations and the prefix cache. Copies no data; use it on the event loop only."""

    def __init__(self, config: Config, budget: int, report: Report) -> None:
        #: In tokens.
        self.budget = budget
        self._config = config
        self._report = report
        self._in_use: set[Kv] = set()
        # In LRU order. Excludes KV that was in use when the cache was cleared.
        self._reusable: dict[Kv, None] = {}
        self._copies: Counter[int] = Counter()

    @property
    def used(self) -> int:
        """The allocated tokens that are in use and so cannot be evicted."""
        return sum(kv.capacity for kv in self._in_use)

    def new_array(self, capacity: int) -> Floats:
        return np.empty(self._config.kv_shape(capacity), np.float32)

    def find(self, salt: str, tokens: Sequence[int]) -> tuple[Kv | None, int]:
        """Return the entry that shares the longest prefix with `tokens`, and the prefix length."""
        wanted, best, longest = np.array(tokens, np.int32), None, 0
        for kv in reversed(self._reusable):
            most = min(len(kv), len(wanted))
            if kv.salt == salt and most > longest:
                differences = np.flatnonzero(kv.tokens[:most] != wanted[:most])
                shared = int(differences[0]) if len(differences) else most
                if shared > longest:
                    best, longest = kv, shared
        return best, longest

    def is_idle(self, kv: Kv) -> bool:
        return kv not in self._in_use

    def new(self, salt: str) -> Kv:
        """Create an empty entry. Pass it to `claim` before use."""
        return Kv(salt, self.new_array(0))

    def claim(self, kv: Kv, tokens: int) -> bool:
        """Mark `kv` as in use with capacity for `tokens`. Return False if that does not fit.

        Idle entries are evicted as needed. The caller must then give `kv` an array of `kv.capacity`
        tokens.
        """
        capacity = max(round_up_to_block(tokens), kv.capacity)
        if kv in self._in_use:
            if capacity == kv.capacity:
                return True
            if self.used + capacity - kv.capacity > self.budget:
                return False
        elif self.used + capacity > self.budget:
            return False
        else:
            self._in_use.add(kv)
            self._reusable[kv] = None
        kv.capacity = capacity
        self._evict()
        return True

    def release(self, kv: Kv) -> None:
        """Mark `kv` as idle, keeping it as a prefix cache entry."""
        self._in_use.discard(kv)
        if kv in self._reusable:
            del self._reusable[kv]
            if len(kv):
                self._reusable[kv] = None

    def publish(self, kv: Kv, hashes: Sequence[int]) -> None:
        """Report to the control plane that `kv` holds the prompt with these prefix hashes."""
        if hashes and kv in self._reusable:
            self._copies.update(set(hashes) - kv.hashes)
            kv.hashes.update(hashes)
            self._report.stored(reversed(hashes))

    def clear(self) -> None:
        """Empty the prefix cache. KV in use stays valid for its sequence but is not reused."""
        for kv in list(self._reusable):
            self._forget(kv)

    def _evict(self) -> None:
        idle = [kv for kv in self._reusable if self.is_idle(kv)]
        total = self.used + sum(kv.capacity for kv in idle)
        for number, kv in enumerate(idle):
            if total <= self.budget and len(idle) - number <= _MAX_CACHE_ENTRIES:
                break
            total -= kv.capacity
            self._forget(kv)

    def _forget(self, kv: Kv) -> None:
        del self._reusable[kv]
        self._copies.subtract(kv.hashes)
        if gone := [block for block in kv.hashes if not self._copies[block]]:
            for block in gone:
                del self._copies[block]
            self._report.evicted(gone)
