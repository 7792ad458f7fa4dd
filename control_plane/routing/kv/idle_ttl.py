"""Estimates how long to keep an idle conversation's KV cache, for one model.

Keeping a prefix costs its share of the KV memory for as long as it is idle. Evicting one that is
then reused costs the time to prefill it again. That is the same share of the refill time: the time
to prefill as many tokens as the memory holds. So keeping every idle prefix for `t` seconds gains

    refill time x the fraction that is reused within t  -  the mean of min(idle time, t)

and the idle TTL is the `t` with the largest gain. Agents nearly always send another turn soon, so
the TTL covers most of their pauses. If few prompts are continued, no `t` gains much, and the TTL is
0. Fractions are weighted by tokens, and all times are measured from the traffic.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

#: A prompt continues another if it shares this much of it. Clients often rewrite the last messages.
CONTINUED_FRACTION = 0.75
# The TTL is 0 unless it gains at least this fraction of the time to prefill all prompts.
_MIN_GAIN = 0.25
_BINS_PER_DOUBLING = 8
_MIN_IDLE_SECONDS = 1e-3
# Observations lose half their weight once prompts have filled the fleet's memory this many times.
_HALF_LIFE_MEMORIES = 100
# Waiting for a pause of more than this many refill times can never pay off.
_MAX_IDLE_REFILLS = 4
_MAX_IDLE_PROMPTS = 100_000
# For `longest_pause`: the turns that show whether prompts are continued, and a negligible fraction.
_KNOWN_TURNS, _RARE = 50, 0.02
_MIN_PAUSE_SECONDS = 120.0


class IdleTtl:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.refill_seconds = math.inf
        #: The end time and tokens of prompts not yet continued, by a sampled hash near their end.
        self._idle: OrderedDict[int, tuple[float, int]] = OrderedDict()
        self._ended_tokens = self._ended_squares = 0.0
        self._first_ended_at = math.inf
        #: A histogram of the tokens that were continued, by the logarithm of their idle time.
        self._continued_tokens: defaultdict[int, float] = defaultdict(float)

    @property
    def typical_tokens(self) -> float:
        """The mean length of a turn, weighted by tokens, so that short chats hardly lower it."""
        return self._ended_squares / self._ended_tokens if self._ended_tokens else 0

    def longest_pause(self, now: float) -> float:
        """How long background work must leave an idle conversation's cache alone.

        The TTL weighs one conversation against another. Background work has no such claim, so this
        covers nearly all pauses, and is 0 only once it is clear that prompts are not continued.
        """
        continued = sum(self._continued_tokens.values())
        is_known = self._ended_tokens > _KNOWN_TURNS * self.typical_tokens
        is_known &= now > self._first_ended_at + _MIN_PAUSE_SECONDS
        if is_known and continued < _RARE * self._ended_tokens:
            return 0
        longer = 0.0
        for bin in sorted(self._continued_tokens, reverse=True):
            longer += self._continued_tokens[bin]
            if longer > _RARE * continued:
                return max(2 * 2 ** (bin / _BINS_PER_DOUBLING), self.seconds, _MIN_PAUSE_SECONDS)
        return _MIN_PAUSE_SECONDS

    def ended(self, samples: Sequence[int], tokens: int, now: float) -> None:
        """Record a finished turn. One without samples is too short to be recognised again."""
        if samples:
            self._first_ended_at = min(self._first_ended_at, now)
            self._ended_tokens += tokens
            self._ended_squares += tokens**2
            sample = samples[int(CONTINUED_FRACTION * len(samples))]
            self._idle.pop(sample, None)
            self._idle[sample] = now, tokens
            if len(self._idle) > _MAX_IDLE_PROMPTS:
                self._idle.popitem(last=False)

    def began(self, samples: Sequence[int], arrived_at: float) -> None:
        """Record a new turn, and the idle time of the prompt that it continues, if any."""
        if (sample := next(filter(self._idle.__contains__, reversed(samples)), None)) is not None:
            ended_at, tokens = self._idle.pop(sample)
            seconds = max(arrived_at - ended_at, _MIN_IDLE_SECONDS)
            self._continued_tokens[math.ceil(math.log2(seconds) * _BINS_PER_DOUBLING)] += tokens

    def update(self, memory_tokens: float, refill_seconds: float, now: float) -> None:
        """Recompute the TTL. `memory_tokens` is the KV memory of all the model's targets."""
        self.refill_seconds = refill_seconds
        idle, continued = self._idle, self._continued_tokens
        while idle and now - next(iter(idle.values()))[0] > _MAX_IDLE_REFILLS * refill_seconds:
            idle.popitem(last=False)
        if self._ended_tokens > 2 * _HALF_LIFE_MEMORIES * memory_tokens:
            self._ended_tokens /= 2
            self._ended_squares /= 2
            for bin in continued:
                continued[bin] /= 2
        self.seconds = saved = 0.0
        best = _MIN_GAIN * refill_seconds * self._ended_tokens
        still_idle = self._ended_tokens
        for bin in sorted(continued):
            seconds = 2 ** (bin / _BINS_PER_DOUBLING)
            saved += continued[bin] * (refill_seconds - seconds)
            still_idle = max(still_idle - continued[bin], 0)
            if (gain := saved - still_idle * seconds) > best:
                best, self.seconds = gain, seconds
