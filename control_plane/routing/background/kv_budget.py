"""The KV memory that background work can write on a target without evicting a live conversation.

An engine evicts the least recently used blocks first. The blocks of a finished background attempt
are more recent than those of a conversation that was already idle, so they displace it just as a
running attempt does. A conversation therefore survives only while the memory holds it, the later
conversations, and everything that background work has written since it became idle.
"""

import math
from collections import deque

from control_plane.routing.target import Target

# A scan of the conversations is reused for this long.
_SCAN_SECONDS = 0.25


class KvBudget:
    def __init__(self, target: Target) -> None:
        self._target = target
        #: The end time and tokens of the background attempts that may displace a conversation.
        self._written: deque[tuple[float, int]] = deque()
        self._written_tokens = 0
        self._idle_tokens = 0
        self._scan_at = -math.inf

    @property
    def has_idle_conversations(self) -> bool:
        return self._idle_tokens > 0

    @property
    def idle_tokens(self) -> int:
        return self._idle_tokens

    @property
    def protected_tokens(self) -> int:
        """The idle conversations, and the finished background work that is more recent."""
        return self._idle_tokens + self._written_tokens

    def wrote(self, tokens: int, now: float) -> None:
        if self._idle_tokens:
            self._written.append((now, tokens))
            self._written_tokens += tokens

    def invalidate(self) -> None:
        self._scan_at = -math.inf

    def advance(self, now: float) -> None:
        if now < self._scan_at:
            return
        self._scan_at = now + _SCAN_SECONDS
        self._idle_tokens, oldest = 0, math.inf
        if (memory := self._target.memory) is not None:
            since = now - memory.idle_ttl.longest_pause(now)
            self._idle_tokens, oldest = memory.idle_since(since)
        while self._written and self._written[0][0] < oldest:
            self._written_tokens -= self._written.popleft()[1]
