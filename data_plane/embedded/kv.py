"""KV memory: one budget for running sequences, held KV and the prefix cache.

KV only grows at its end, so its first tokens can be read while a step writes further ones. When
its user lets go, it stays as the cache, until the least recently used has to make room.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from data_plane.embedded.config import Config, Floats
from data_plane.sdk.engine import Report

#: KV is allotted in multiples of this many tokens.
BLOCK_TOKENS = 128
# A lookup compares with every entry, so their number is bounded as well as their size.
_MOST_CACHED = 512


def room_for(tokens: int) -> int:
    """The room that so many tokens take, in tokens."""
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


class Kv:
    """The keys and values of one run of tokens."""

    def __init__(self, salt: str, array: Floats) -> None:
        self.salt = salt
        self.array = array
        #: The tokens whose KV is in `array`.
        self.tokens = np.empty(0, np.int32)
        #: Its share of the budget, in tokens.
        self.room = 0
        #: The router's names for the prompts that it holds.
        self.hashes: set[int] = set()

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        """Note that the KV of these tokens has been written."""
        self.tokens = np.concatenate([self.tokens, np.array(tokens, np.int32)])


class KvPool:
    """Keeps the accounts. It moves no data, and belongs to the event loop."""

    def __init__(self, config: Config, budget: int, report: Report) -> None:
        #: In tokens.
        self.budget = budget
        self._config = config
        self._report = report
        self._in_use: set[Kv] = set()
        # Ordered by last use. KV that was in use when the cache was cleared is not in here.
        self._reusable: dict[Kv, None] = {}
        self._copies: Counter[int] = Counter()

    @property
    def used(self) -> int:
        """The tokens of room that cannot be evicted."""
        return sum(kv.room for kv in self._in_use)

    def new_array(self, room: int) -> Floats:
        return np.empty(self._config.kv_shape(room), np.float32)

    def find(self, salt: str, tokens: Sequence[int]) -> tuple[Kv | None, int]:
        """The KV that shares the longest prefix with `tokens`, and that prefix's length."""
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
        """Empty KV, to be claimed."""
        return Kv(salt, self.new_array(0))

    def claim(self, kv: Kv, tokens: int) -> bool:
        """Put `kv` to use with room for `tokens`, if evicting can free that much.

        The caller then gives it an array of `kv.room` tokens.
        """
        room = max(room_for(tokens), kv.room)
        if kv in self._in_use:
            if room == kv.room:
                return True
            if self.used + room - kv.room > self.budget:
                return False
        elif self.used + room > self.budget:
            return False
        else:
            self._in_use.add(kv)
            self._reusable[kv] = None
        kv.room = room
        self._evict()
        return True

    def release(self, kv: Kv) -> None:
        """Leave `kv` to the cache."""
        self._in_use.discard(kv)
        if kv in self._reusable:
            del self._reusable[kv]
            if len(kv):
                self._reusable[kv] = None

    def publish(self, kv: Kv, hashes: Sequence[int]) -> None:
        """Tell the routers that `kv` holds the prompt of these hashes."""
        if hashes and kv in self._reusable:
            self._copies.update(set(hashes) - kv.hashes)
            kv.hashes.update(hashes)
            self._report.stored(reversed(hashes))

    def clear(self) -> None:
        """Empty the cache. KV in use serves its user to the end, and no one else."""
        for kv in list(self._reusable):
            self._forget(kv)

    def _evict(self) -> None:
        idle = [kv for kv in self._reusable if self.is_idle(kv)]
        total = self.used + sum(kv.room for kv in idle)
        for number, kv in enumerate(idle):
            if total <= self.budget and len(idle) - number <= _MOST_CACHED:
                break
            total -= kv.room
            self._forget(kv)

    def _forget(self, kv: Kv) -> None:
        del self._reusable[kv]
        self._copies.subtract(kv.hashes)
        if gone := [block for block in kv.hashes if not self._copies[block]]:
            for block in gone:
                del self._copies[block]
            self._report.evicted(gone)
