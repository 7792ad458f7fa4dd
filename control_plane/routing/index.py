"""The prefix index: which engines hold which prefixes."""

import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from control_plane.routing.members import Members
from tokenplane.v1.engine_pb2 import CacheChanges

# Four million tokens: an engine that reports no evictions is never taken to hold more.
_MOST_ESTIMATED_BLOCKS = 32_768
# Engines count in their own tokens and blocks, so less than this proves neither a hit nor a miss.
_LEAST_CLAIM_BLOCKS = 4
_SHORTEST_HORIZON = 16
_REPORT_BATCH = 64
# An exact engine's report of a store may trail the end of the answer.
_REPORT_SECONDS = 1.0
_UNCONFIRMED = -1


class Claim(NamedTuple):
    """A test of an engine's cache size, which the cached tokens in its answer will decide.

    Blocks `begin` to `end` of a prompt were sent there before, and `age` new blocks have followed.
    A hit on them shows that the cache holds more than `age` blocks, and a miss that it holds fewer.
    """

    begin: int
    end: int
    age: int


class PrefixIndex:
    """For each prefix hash, the engines that have an entry for it. Each `Cache` writes here."""

    def __init__(self) -> None:
        self.holders: dict[int, Members] = {}

    def longest(self, hashes: Sequence[int], among: Members) -> tuple[int, Members]:
        """The most blocks of a prompt that any of these engines has, and the engines that do."""
        find = self.holders.get
        if not hashes or not find(hashes[0], 0) & among:
            return 0, 0
        blocks = bisect_left(hashes, True, 1, key=lambda hash: not find(hash, 0) & among)
        return blocks, self.holders[hashes[blocks - 1]] & among


class Cache:
    """What one engine is taken to hold.

    An exact engine reports each store and eviction. Any other is taken to hold what it was sent,
    until `horizon` new blocks have followed. The horizon is learned from hits and misses. Entries
    beyond it stay, since only a hit on one of them can show that the cache is larger.
    """

    def __init__(self, index: PrefixIndex, bit: Members) -> None:
        self._holders = index.holders
        self._bit = bit
        #: Least recently used first, each with the value of `_written` at its last use.
        self._entries: OrderedDict[int, int] = OrderedDict()
        self._awaited: deque[tuple[float, Sequence[int]]] = deque()
        self._written = 0
        self._limit = 0
        self.exact = False
        self.horizon = math.inf

    def __len__(self) -> int:
        return int(min(len(self._entries), self.horizon))

    @property
    def has_horizon(self) -> bool:
        return self.horizon < math.inf

    def match(self, hashes: Sequence[int]) -> int:
        """How many blocks of a prompt the engine is taken to hold."""
        return self._used_since(hashes, self._written - self.horizon)

    def known(self, hashes: Sequence[int]) -> int:
        """How many blocks of a prompt have entries, however old."""
        return self._used_since(hashes, -math.inf)

    def expect(self, hashes: Sequence[int], matched: int) -> Claim | None:
        """Record a prompt that is sent to the engine. Gives a claim if the prompt makes one."""
        if self.exact:
            self._store(hashes[matched:][::-1], _UNCONFIRMED)
            self._trim()
            return None
        claim = None
        if (end := self.known(hashes)) >= _LEAST_CLAIM_BLOCKS:
            used = self._entries[hashes[end - 1]]
            begin = self._used_since(hashes, used + 1)
            if end - begin >= _LEAST_CLAIM_BLOCKS:
                claim = Claim(begin, end, self._written - used)
        self._written += len(hashes) - matched
        self._store(hashes[end:][::-1], self._written)
        if end:
            self._touch(hashes[:end][::-1])
        self._trim()
        return claim

    def settle(self, added: Sequence[int], computed: bool, now: float) -> None:
        """The attempt is over. Take back what `expect` added, if it did not come true."""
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

    def learn(self, claim: Claim, hit: bool) -> None:
        """Correct a horizon that foretold the wrong result.

        It moves only halfway to the claim's age, so that one odd answer does little harm.
        """
        if hit and claim.age > self.horizon:
            self.horizon = math.sqrt(self.horizon * claim.age) + 1
        elif not hit and claim.age < self.horizon:
            horizon, age = min(self.horizon, self._limit), max(claim.age, _SHORTEST_HORIZON)
            self.horizon = max(math.sqrt(horizon * age), horizon / 2)

    def apply(self, changes: CacheChanges) -> None:
        self._drop(changes.evicted[:])
        stored = changes.stored[:]
        if self.exact:
            self._store(stored, 0)
            self._trim()
            return
        # These are the prompts that other replicas sent or, after this replica's restart, all that
        # the engine has seen. They come oldest first, and are aged as if they were sent from here.
        for at in range(0, len(stored), _REPORT_BATCH):
            batch, oldest = stored[at : at + _REPORT_BATCH], self._written - self.horizon
            self._written += sum(self._entries.get(hash, -math.inf) <= oldest for hash in batch)
            self._store(batch, self._written)
            self._trim()

    def resize(self, blocks: int) -> None:
        self._limit = blocks if self.exact else min(blocks, _MOST_ESTIMATED_BLOCKS)
        self._trim()

    def clear(self) -> None:
        self._drop(list(self._entries))

    def _used_since(self, hashes: Sequence[int], since: float) -> int:
        """A prompt's head is used whenever its tail is, so a binary search will do."""
        find = self._entries.get
        if not hashes or (used := find(hashes[0])) is None or used < since:
            return 0
        return bisect_left(
            hashes, True, 1, key=lambda hash: (used := find(hash)) is None or used < since
        )

    def _touch(self, hashes: Sequence[int]) -> None:
        """Note the use of entries that are there. It runs in C, and leaves the index alone."""
        entries = self._entries
        try:
            deque(map(entries.move_to_end, hashes), maxlen=0)
        except KeyError:  # A failed attempt has taken a block out of the middle.
            self._store(hashes, self._written)
        else:
            entries.update(zip(hashes, repeat(self._written)))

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
