"""What is in one target's KV memory, as far as its attempts show.

Engines keep the prompts of running requests, and fill the rest of the memory with those of ended
ones, of which they evict the oldest first, from its tail. This does the same with whole turns. A
turn takes over the tokens that it shares with earlier ones, so that each token counts once.

A turn is running, then live until it has been idle for the usual pause, and then stale. The room
for a new prompt is the memory that neither running nor live turns take.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from itertools import groupby, repeat

from control_plane.routing.kv.pauses import CONTINUED_SHARE, Pauses
from control_plane.routing.prompt import BLOCK_TOKENS
from data_plane.contract.other_attempts import BLOCKS_PER_MARK

MARK_TOKENS = BLOCKS_PER_MARK * BLOCK_TOKENS
_GROWTH_SHARE = 0.05
# The engine's tokens for each that the router estimates.
_LEAST_DENSITY, _MOST_DENSITY = 0.25, 4.0


class _Group:
    """Turns in one state, oldest first."""

    __slots__ = ("tokens", "turns")

    def __init__(self) -> None:
        self.turns: OrderedDict[Turn, None] = OrderedDict()
        self.tokens = 0


class Turn:
    """One attempt's tokens in a memory."""

    __slots__ = ("ended_at", "found", "given_up", "group", "length", "marks", "tokens")

    def __init__(self, marks: list[int], tokens: int) -> None:
        #: Those that are still in the memory. Later turns own the first `given_up` of them.
        self.marks = marks
        self.given_up = 0
        #: The whole prompt's tokens, and those that the memory had already.
        self.length, self.found = tokens, 0
        #: The tokens that count for this turn.
        self.tokens = tokens
        self.ended_at = 0.0
        self.group: _Group | None = None


class Memory:
    """All tokens here are the router's estimates, unless they are called the engine's."""

    def __init__(self, engine_tokens: int, pauses: Pauses) -> None:
        self.engine_tokens = engine_tokens
        self.size = engine_tokens
        self.pauses = pauses
        self._owners: dict[int, Turn] = {}
        self._running, self._live, self._stale = _Group(), _Group(), _Group()
        #: The lengths of recent prompts, as the engine counted them and as the router did.
        self._counted = self._estimated = 0.0
        #: Memory in use that no turn explains: long answers, and work that bypassed the router.
        self._unexplained = 0.0
        #: The most running tokens since the engine's last report, and since the one before.
        self._peak = self._earlier_peak = 0

    @property
    def live_tokens(self) -> int:
        return int(self._running.tokens + self._live.tokens + self._unexplained)

    @property
    def usable(self) -> float:
        """Some of it is kept back, since the live conversations will grow."""
        return self.size * (1 - _GROWTH_SHARE)

    @property
    def room(self) -> float:
        """For a cold prompt. One that needs all of the memory gets it when it is empty."""
        if not (self.pauses.usual and (live := self.live_tokens)):
            return math.inf
        return self.usable - live

    def found(self, marks: list[int]) -> int:
        """How many of a prompt's marks are here."""
        owners = self._owners
        return bisect_left(marks, True, key=lambda mark: mark not in owners)

    def is_continued_by(self, marks: list[int], found: int) -> bool:
        """Whether a prompt with so many marks here is the next turn of one that is nearly whole."""
        if not found or (before := self._owners.get(marks[found - 1])) is None:
            return False
        return found >= CONTINUED_SHARE * (before.length // MARK_TOKENS)

    def begin(self, marks: list[int], tokens: int, arrived_at: float) -> Turn:
        turn = Turn(marks, tokens)
        if marks:
            self.pauses.began(marks, arrived_at)
            for owner, run in groupby(map(self._owners.get, marks)):
                if owner is not None:
                    turn.found += self._take_from(owner, len(list(run)))
            self._owners.update(zip(marks, repeat(turn)))
        self._move(turn, self._running)
        self._peak = max(self._peak, self._running.tokens)
        self._evict()
        return turn

    def end(self, turn: Turn, computed: bool, answer_tokens: int, now: float) -> None:
        if turn.group is None:
            return
        if computed:
            self.pauses.ended(turn.marks, turn.length, now)
        turn.ended_at = now
        self._move(turn, self._live, answer_tokens)
        if not computed or not turn.tokens:
            self._shorten(turn, min(turn.length - turn.found, turn.tokens))
        self._evict()

    def age(self, now: float) -> None:
        live, oldest = self._live.turns, now - self.pauses.usual
        while live and (turn := next(iter(live))).ended_at <= oldest:
            self._move(turn, self._stale)

    def clear(self) -> None:
        """The engine has emptied its cache."""
        for group in self._stale, self._live:
            for turn in list(group.turns):
                self._shorten(turn, turn.tokens)

    def calibrate(self, estimated: int, counted: int) -> None:
        """The engine has counted a prompt's tokens. The last memory's worth of prompts counts."""
        kept = math.exp(-estimated / self.size)
        self._counted = self._counted * kept + counted
        self._estimated = self._estimated * kept + estimated
        density = min(max(self._counted / self._estimated, _LEAST_DENSITY), _MOST_DENSITY)
        self.size = max(int(self.engine_tokens / density), 1)

    def note_usage(self, share: float) -> None:
        """The engine's own measure is some seconds old, so it is set against the recent peak."""
        self._unexplained = max(share * self.size - max(self._peak, self._earlier_peak), 0)
        self._earlier_peak, self._peak = self._peak, self._running.tokens

    def _take_from(self, owner: Turn, marks: int) -> int:
        """An ended turn that is taken over to its last mark is gone, with its answer."""
        assert owner.group is not None
        owner.given_up += marks
        tokens = min(marks * MARK_TOKENS, owner.tokens)
        owner.tokens -= tokens
        owner.group.tokens -= tokens
        if owner.given_up >= len(owner.marks) and owner.group is not self._running:
            self._move(owner, None)
        return tokens

    def _evict(self) -> None:
        running, live, stale = self._running, self._live, self._stale
        while (excess := running.tokens + live.tokens + stale.tokens - self.size) > 0 and (
            turns := stale.turns or live.turns
        ):
            oldest = next(iter(turns))
            self._shorten(oldest, min(excess, oldest.tokens))

    def _shorten(self, turn: Turn, tokens: int) -> None:
        assert turn.group is not None
        turn.tokens -= tokens
        turn.group.tokens -= tokens
        kept = turn.given_up + turn.tokens // MARK_TOKENS
        for mark in turn.marks[kept:]:
            if self._owners.get(mark) is turn:
                del self._owners[mark]
        turn.marks = turn.marks[:kept]
        if not turn.tokens:
            self._move(turn, None)

    def _move(self, turn: Turn, group: _Group | None, added_tokens: int = 0) -> None:
        if (before := turn.group) is not None:
            del before.turns[turn]
            before.tokens -= turn.tokens
        turn.tokens += added_tokens
        turn.group = group
        if group is not None:
            group.turns[turn] = None
            group.tokens += turn.tokens
