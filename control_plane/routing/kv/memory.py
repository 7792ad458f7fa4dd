"""A model of one target's KV memory, built from the attempts that were sent to it.

An engine keeps the KV cache of running requests, and fills the rest of its memory with that of
finished ones. It evicts the least recently used first, starting from the end of the prompt. This
model does the same with whole turns of conversations. A new turn takes over the tokens that it
shares with earlier turns, so each token is counted once. To keep that cheap, a prompt is tracked
by samples: every eighth block hash.

A turn is running, then live until it has been idle for the idle TTL, and then stale. The free
capacity for a new prompt is the memory that neither running nor live turns occupy.

If the engine offloads KV, the memory is its largest tier: a turn that only the GPU has evicted is
still a cache hit.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from itertools import chain, groupby, repeat

from control_plane.routing.kv.idle_ttl import CONTINUED_FRACTION, IdleTtl
from control_plane.routing.kv.size_estimate import SAMPLE_TOKENS, Prediction, SizeEstimate

# The fraction of the memory that is reserved for the growth of live conversations.
_HEADROOM = 0.05
# Prefill can become the bottleneck once recent prompts, without their cache hits, would take this
# fraction of the engine's time.
_MIN_PREFILL_LOAD = 0.5
# Bounds on the engine's real tokens per token that the router estimates.
_MIN_DENSITY, _MAX_DENSITY = 0.25, 4.0


class _Group:
    """The turns in one state, oldest first."""

    __slots__ = ("tokens", "turns")

    def __init__(self) -> None:
        self.turns: OrderedDict[Turn, None] = OrderedDict()
        self.tokens = 0


class Turn:
    """One attempt's tokens in a KV memory."""

    __slots__ = (
        "cached",
        "ended_at",
        "group",
        "length",
        "predicted",
        "samples",
        "taken_over",
        "tokens",
    )

    def __init__(self, samples: list[int], tokens: int, predicted: Prediction) -> None:
        self.predicted = predicted
        #: The samples that have not been evicted. Later turns own the first `taken_over` of them.
        self.samples = samples
        self.taken_over = 0
        #: The tokens of the whole prompt, and how many of them were cached when it began.
        self.length, self.cached = tokens, 0
        #: The tokens that this turn owns now.
        self.tokens = tokens
        self.ended_at = 0.0
        self.group: _Group | None = None


class KvMemory:
    """Token counts are in the router's estimated tokens, except for the reported sizes."""

    def __init__(self, engine_tokens: int, idle_ttl: IdleTtl, device_tokens: int = 0) -> None:
        #: The reported sizes of the largest tier and of the GPU's, which is 0 if they are the same.
        self.engine_tokens, self.device_tokens = engine_tokens, device_tokens
        self.size = engine_tokens
        self.estimate = SizeEstimate()
        self.idle_ttl = idle_ttl
        self._owners: dict[int, Turn] = {}
        self._running, self._live, self._stale = _Group(), _Group(), _Group()
        #: The lengths of recent prompts, as the engine counted and as the router estimated them.
        self._counted = self._estimated = 0.0
        self._density = 1.0
        #: The tokens of the prompts of about the last refill time, and when they last decayed.
        self._recent_tokens = self._decayed_at = 0.0
        #: Memory in use that no turn explains: long answers, and work that bypassed the router.
        self._unexplained = 0.0
        #: The peak of running tokens since the engine's last usage report, and the one before.
        self._peak = self._earlier_peak = 0

    @property
    def live_tokens(self) -> int:
        return int(self._running.tokens + self._live.tokens + self._unexplained)

    @property
    def usable(self) -> float:
        return self.size * (1 - _HEADROOM)

    @property
    def is_protected(self) -> bool:
        """Whether evictions cause recomputation, and enough to make prefill the bottleneck."""
        is_loaded = self._recent_tokens >= _MIN_PREFILL_LOAD * self.size
        return is_loaded and self.estimate.evictions_miss and self.idle_ttl.seconds > 0

    def gpu_shortfall(self, running_tokens: int) -> int:
        """How many of so many running tokens do not fit into the GPU's memory."""
        return max(running_tokens - int(self.gpu_size), 0)

    def idle_since(self, since: float) -> tuple[int, float]:
        """The tokens of the turns that have ended since then, and the earliest of their ends."""
        tokens, earliest = 0, math.inf
        for turn in chain(reversed(self._live.turns), reversed(self._stale.turns)):
            if turn.ended_at < since:
                break
            tokens, earliest = tokens + turn.tokens, turn.ended_at
        return tokens, earliest

    def match(self, samples: list[int]) -> int:
        """How many of a prompt's leading samples are in the memory."""
        owners = self._owners
        return bisect_left(samples, True, key=lambda sample: sample not in owners)

    def is_continued_by(self, samples: list[int], matched: int) -> bool:
        """Whether a prompt is the next turn of a conversation that is still mostly cached."""
        if not matched or (before := self._owners.get(samples[matched - 1])) is None:
            return False
        return matched >= CONTINUED_FRACTION * (before.length // SAMPLE_TOKENS)

    def begin(self, samples: list[int], tokens: int, arrived_at: float) -> Turn:
        turn = Turn(samples, tokens, self.estimate.predict(samples, self.match(samples)))
        self._recent_tokens += tokens
        if samples:
            self.idle_ttl.began(samples, arrived_at)
            for owner, run in groupby(map(self._owners.get, samples)):
                if owner is not None:
                    turn.cached += self._take_from(owner, len(list(run)))
            self._owners.update(zip(samples, repeat(turn)))
        self._move(turn, self._running)
        self._peak = max(self._peak, self._running.tokens)
        self._evict()
        return turn

    def end(self, turn: Turn, computed: bool, answer_tokens: int, now: float) -> None:
        if turn.group is None:
            return
        if computed:
            self.idle_ttl.ended(turn.samples, turn.length, now)
        turn.ended_at = now
        self._move(turn, self._live, answer_tokens)
        if not computed or not turn.tokens:
            self._shorten(turn, min(turn.length - turn.cached, turn.tokens))
        self._evict()

    def advance(self, now: float) -> None:
        """Decay the recent load, and mark the turns that have been idle for the TTL as stale."""
        self._recent_tokens *= math.exp(
            min(self._decayed_at - now, 0) / self.idle_ttl.refill_seconds
        )
        self._decayed_at = now
        live, oldest = self._live.turns, now - self.idle_ttl.seconds
        while live and (turn := next(iter(live))).ended_at <= oldest:
            self._move(turn, self._stale)

    def clear(self) -> None:
        """Drop all finished turns, after the engine has emptied its prefix cache."""
        for group in self._stale, self._live:
            for turn in list(group.turns):
                self._shorten(turn, turn.tokens)
        self.estimate.clear()

    def calibrate(self, estimated: int, counted: int) -> None:
        """Rescale `size` by the engine's count of a prompt, averaged over one memory's worth."""
        decay = math.exp(-estimated / self.size)
        self._counted = self._counted * decay + counted
        self._estimated = self._estimated * decay + estimated
        self._density = min(max(self._counted / self._estimated, _MIN_DENSITY), _MAX_DENSITY)
        self._resize()

    def learn(self, turn: Turn, cached_tokens: float, error: float = 0) -> bool:
        """Apply a turn's real cache hit. Returns whether that included evicted tokens."""
        is_hit = self.estimate.learn(turn.predicted, cached_tokens, error, self.engine_tokens)
        self._resize()
        return is_hit

    def note_usage(self, ratio: float) -> None:
        """Apply the engine's KV usage gauge. It lags, so it is compared with the recent peak."""
        self._unexplained = max(ratio * self.gpu_size - max(self._peak, self._earlier_peak), 0)
        self._earlier_peak, self._peak = self._peak, self._running.tokens

    @property
    def gpu_size(self) -> float:
        return (self.device_tokens or self.engine_tokens) / self._density

    def _resize(self) -> None:
        self.size = max(int(self.engine_tokens * self.estimate.growth / self._density), 1)

    def _take_from(self, owner: Turn, samples: int) -> int:
        """Transfer shared tokens. A finished turn that loses all its samples is dropped whole."""
        assert owner.group is not None
        owner.taken_over += samples
        tokens = min(samples * SAMPLE_TOKENS, owner.tokens)
        owner.tokens -= tokens
        owner.group.tokens -= tokens
        if owner.taken_over >= len(owner.samples) and owner.group is not self._running:
            self._move(owner, None)
        return tokens

    def _evict(self) -> None:
        running, live, stale = self._running, self._live, self._stale
        while (excess := running.tokens + live.tokens + stale.tokens - self.size) > 0 and (
            turns := stale.turns or live.turns
        ):
            oldest = next(iter(turns))
            self.estimate.evicted(self._shorten(oldest, min(excess, oldest.tokens)), self.size)

    def _shorten(self, turn: Turn, tokens: int) -> list[int]:
        """Drop tokens from the end of a turn. Returns the samples that are gone, last first."""
        assert turn.group is not None
        turn.tokens -= tokens
        turn.group.tokens -= tokens
        kept = turn.taken_over + turn.tokens // SAMPLE_TOKENS
        gone = []
        for sample in reversed(turn.samples[kept:]):
            if self._owners.get(sample) is turn:
                del self._owners[sample]
                gone.append(sample)
        turn.samples = turn.samples[:kept]
        if not turn.tokens:
            self._move(turn, None)
        return gone

    def _move(self, turn: Turn, group: _Group | None, added_tokens: int = 0) -> None:
        if (before := turn.group) is not None:
            del before.turns[turn]
            before.tokens -= turn.tokens
        turn.tokens += added_tokens
        turn.group = group
        if group is not None:
            group.turns[turn] = None
            group.tokens += turn.tokens
