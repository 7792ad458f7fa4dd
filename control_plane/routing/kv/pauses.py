"""How long an idle conversation is worth keeping in KV memory, learned from the traffic.

Keeping a prefix costs its share of the memory for as long as it is idle. Losing one that comes back
costs the time to compute it again, which is that same share of the engine's refill time: the time
to compute a whole memory's worth of tokens. So keeping every idle prefix for `t` seconds gains

    refill time x the share that comes back within t  -  the mean of min(pause, t)

and the usual pause is the `t` that gains most. Agents come back soon and nearly always, so it
covers most of their pauses. If few prompts are continued, no `t` gains much, and it is 0. All
shares are of tokens, and no time here is a constant.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

# A prompt is continued by one that has this share of it. Clients often rewrite the last messages.
CONTINUED_SHARE = 0.75
# No request is made to wait for a gain below this share of the time to compute all prompts.
_LEAST_GAIN = 0.25
_BINS_PER_DOUBLING = 8
_SHORTEST_PAUSE = 1e-3
# What was seen counts half once prompts have filled the fleet's memory so many times.
_HALF_LIFE_MEMORIES = 100
# No pause of more refill times than this can be worth waiting for.
_LONGEST_REFILLS = 4
_MOST_IDLE = 100_000


class Pauses:
    """Of the conversations on the engines of one model."""

    def __init__(self) -> None:
        #: In seconds.
        self.usual = 0.0
        #: Prompts that nothing has continued yet, by a mark near their end: when, and how long.
        self._idle: OrderedDict[int, tuple[float, int]] = OrderedDict()
        self._ended_tokens = 0.0
        #: The tokens that were continued, by the logarithm of their pause.
        self._continued_tokens: defaultdict[int, float] = defaultdict(float)

    def ended(self, marks: Sequence[int], tokens: int, now: float) -> None:
        """A prompt without marks is too short to tell whether it is continued."""
        if marks:
            self._ended_tokens += tokens
            mark = marks[int(CONTINUED_SHARE * len(marks))]
            self._idle.pop(mark, None)
            self._idle[mark] = now, tokens
            if len(self._idle) > _MOST_IDLE:
                self._idle.popitem(last=False)

    def began(self, marks: Sequence[int], arrived_at: float) -> None:
        if (mark := next(filter(self._idle.__contains__, reversed(marks)), None)) is not None:
            ended_at, tokens = self._idle.pop(mark)
            pause = max(arrived_at - ended_at, _SHORTEST_PAUSE)
            self._continued_tokens[math.ceil(math.log2(pause) * _BINS_PER_DOUBLING)] += tokens

    def reckon(self, memory_tokens: float, refill_seconds: float, now: float) -> None:
        """Work out the usual pause, for a fleet with so much memory in all."""
        idle, continued = self._idle, self._continued_tokens
        while idle and now - next(iter(idle.values()))[0] > _LONGEST_REFILLS * refill_seconds:
            idle.popitem(last=False)
        if self._ended_tokens > 2 * _HALF_LIFE_MEMORIES * memory_tokens:
            self._ended_tokens /= 2
            for step in continued:
                continued[step] /= 2
        self.usual = saved = 0.0
        best = _LEAST_GAIN * refill_seconds * self._ended_tokens
        still_idle = self._ended_tokens
        for step in sorted(continued):
            pause = 2 ** (step / _BINS_PER_DOUBLING)
            saved += continued[step] * (refill_seconds - pause)
            still_idle = max(still_idle - continued[step], 0)
            if (gain := saved - still_idle * pause) > best:
                best, self.usual = gain, pause
