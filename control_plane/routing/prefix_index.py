"""The prefix index: which targets have which prompt prefixes in their KV cache.

A prompt is a chain of block hashes, each of which covers all blocks before it. A target that has
one block therefore has all earlier ones, and the longest match is a binary search.

An engine that reports each store and eviction is tracked exactly. Any other is modelled as an LRU
cache of the prompts that it was sent, with a capacity that is estimated from its hits and misses.
So is an engine whose hits show that it keeps evicted blocks in a tier that it does not report.
"""

import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from control_plane.routing.bitset import TargetSet
from tokenplane.v1.engine_pb2 import CacheChanges

# Four million tokens: the upper bound for an engine that reports no evictions.
_MAX_ESTIMATED_BLOCKS = 32_768
_MIN_ESTIMATED_BLOCKS = 16
# Engines count in their own tokens and blocks, so a shorter range proves neither a hit nor a miss.
_MIN_TEST_BLOCKS = 4
_REPORT_BATCH = 64
# An engine's report that it stored a block may arrive this long after the answer has ended.
_REPORT_SECONDS = 1.0
_UNCONFIRMED = -1
# After so many hits on evicted blocks, an engine is taken to have a tier that its reports omit.
_MAX_UNREPORTED_HITS = 3


class CapacityTest(NamedTuple):
    """A test of a cache's capacity, which the cached token count of the answer decides.

    Blocks `begin` to `end` of a prompt were sent to the target before, and `age` new blocks have
    followed. A hit shows that the cache holds more than `age` blocks, and a miss that it holds
    fewer.
    """

    begin: int
    end: int
    age: int


class PrefixIndex:
    """Maps each block hash to the targets that have an entry for it. `PrefixCache` writes it."""

    def __init__(self) -> None:
        self.holders: dict[int, TargetSet] = {}

    def longest(self, hashes: Sequence[int], among: TargetSet) -> tuple[int, TargetSet]:
        """The longest match, in blocks, on any of the targets, and the targets that have it."""
        find = self.holders.get
        if not hashes or not find(hashes[0], 0) & among:
            return 0, 0
        blocks = bisect_left(hashes, True, 1, key=lambda hash: not find(hash, 0) & among)
        return blocks, self.holders[hashes[blocks - 1]] & among


class PrefixCache:
    """The blocks that one target is believed to have cached."""

    def __init__(self, index: PrefixIndex, bit: TargetSet) -> None:
        self._holders = index.holders
        self._bit = bit
        #: Least recently used first, each with the value of `_written` at its last use.
        self._entries: OrderedDict[int, int] = OrderedDict()
        #: Blocks whose store the engine has yet to report, with the deadline for that report.
        self._awaited: deque[tuple[float, Sequence[int]]] = deque()
        #: The number of new blocks ever sent to the target.
        self._written = 0
        self._limit = 0
        #: Whether the engine reports its stores and evictions.
        self.has_reports = False
        #: Consecutive hits on blocks that the engine had reported as evicted.
        self._unreported_hits = 0
        #: In blocks. Older entries are kept, since only a hit on one can show a larger capacity.
        self.estimated_capacity = math.inf

    def __len__(self) -> int:
        return int(min(len(self._entries), self.estimated_capacity))

    @property
    def exact(self) -> bool:
        return self.has_reports and self._unreported_hits < _MAX_UNREPORTED_HITS

    @property
    def has_estimate(self) -> bool:
        return self.estimated_capacity < math.inf

    def match(self, hashes: Sequence[int]) -> int:
        """How many blocks of a prompt the target is believed to have."""
        return self._used_since(hashes, self._written - self.estimated_capacity)

    def known(self, hashes: Sequence[int]) -> int:
        """How many blocks of a prompt have entries, including those that are probably evicted."""
        return self._used_since(hashes, -math.inf)

    def expect(self, hashes: Sequence[int], matched: int) -> CapacityTest | None:
        """Record a prompt that is being sent. Returns a capacity test if the prompt is one."""
        if self.exact:
            self._store(hashes[matched:][::-1], _UNCONFIRMED)
            self._trim()
            return None
        test = None
        if (end := self.known(hashes)) >= _MIN_TEST_BLOCKS:
            used = self._entries[hashes[end - 1]]
            begin = self._used_since(hashes, used + 1)
            if end - begin >= _MIN_TEST_BLOCKS:
                test = CapacityTest(begin, end, self._written - used)
        self._written += len(hashes) - matched
        self._store(hashes[end:][::-1], self._written)
        if end:
            self._touch(hashes[:end][::-1])
        self._trim()
        return test

    def settle(self, added: Sequence[int], computed: bool, now: float) -> None:
        """At the end of an attempt, undo what `expect` added if the engine did not store it."""
        if not self.exact:
            if not computed:
                self._drop(added)
            return
        awaited, find = self._awaited, self._entries.get
        if computed:
            awaited.append((now + _REPORT_SECONDS, added))
        else:
            awaited.appendleft((now, added))
        while awaited and awaited[0][0] <= now:
            self._drop([hash for hash in awaited.popleft()[1] if find(hash) == _UNCONFIRMED])

    def learn(self, test: CapacityTest, hit: bool) -> None:
        """Correct the estimated capacity if it predicted the wrong result.

        The estimate moves only halfway to the test's age, so that one outlier does little harm.
        """
        if hit and test.age > self.estimated_capacity:
            self.estimated_capacity = math.sqrt(self.estimated_capacity * test.age) + 1
        elif not hit and test.age < self.estimated_capacity:
            capacity = min(self.estimated_capacity, self._limit)
            age = max(test.age, _MIN_ESTIMATED_BLOCKS)
            self.estimated_capacity = max(math.sqrt(capacity * age), capacity / 2)

    def note_tier_hit(self, was_indexed: bool) -> None:
        """Record a cache hit on blocks for which the engine's reported size had no space."""
        if self.exact:
            self._unreported_hits = 0 if was_indexed else self._unreported_hits + 1

    def apply(self, changes: CacheChanges) -> None:
        if self._unreported_hits < _MAX_UNREPORTED_HITS:
            self._drop(changes.evicted[:])
        stored = changes.stored[:]
        if self.exact:
            self._store(stored, 0)
            self._trim()
            return
        # These are the prompts that other replicas sent or, after this replica's restart, all that
        # the engine has seen. They come oldest first, and are aged as if they were sent from here.
        for at in range(0, len(stored), _REPORT_BATCH):
            batch, oldest = stored[at : at + _REPORT_BATCH], self._written - self.estimated_capacity
            self._written += sum(self._entries.get(hash, -math.inf) <= oldest for hash in batch)
            self._store(batch, self._written)
            self._trim()

    def resize(self, blocks: int) -> None:
        self._limit = blocks if self.exact else min(blocks, _MAX_ESTIMATED_BLOCKS)
        self._trim()

    def clear(self) -> None:
        self._drop(list(self._entries))

    def _used_since(self, hashes: Sequence[int], since: float) -> int:
        """Count the leading blocks used since then. No block is older than its successors."""
        find = self._entries.get
        if not hashes or (used := find(hashes[0])) is None or used < since:
            return 0
        return bisect_left(
            hashes, True, 1, key=lambda hash: (used := find(hash)) is None or used < since
        )

    def _touch(self, hashes: Sequence[int]) -> None:
        """Mark existing entries as used. Unlike `_store`, this loops in C and skips the index."""
        entries = self._entries
        try:
            deque(map(entries.move_to_end, hashes), maxlen=0)
        except KeyError:  # A failed attempt has removed a block from the middle of the chain.
            self._store(hashes, self._written)
        else:
            # The keys exist, so the order is unaffected. OrderedDict's own method is much slower.
            dict.update(entries, zip(hashes, repeat(self._written)))

    def _store(self, hashes: Iterable[int], used: int) -> None:
        entries, holders, bit = self._entries, self._holders, self._bit
        for hash in hashes:
            if hash in entries:
                entries.move_to_end(hash)
            else:
                holders[hash] = holders[hash] | bit if hash in holders else bit
            entries[hash] = used

    def _trim(self) -> None:
        entries, holders, bit = self._entries, self._holders, self._bit
        for _ in range(len(entries) - self._limit):
            hash = entries.popitem(False)[0]
            if (members := holders.pop(hash)) != bit:
                holders[hash] = members ^ bit

    def _drop(self, hashes: Iterable[int]) -> None:
        entries, holders, bit = self._entries, self._holders, self._bit
        for hash in hashes:
            if entries.pop(hash, None) is not None and (members := holders.pop(hash)) != bit:
                holders[hash] = members ^ bit
