"""The engine's recent attempts, of which it tells every replica but the one that made each."""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from data_plane.contract.other_attempts import BLOCKS_PER_MARK, began, ended, first_token
from data_plane.sdk.heart import Heart
from tokenplane.v1.engine_pb2 import OtherAttempt, Start

# About a thousand attempts, which is more than a KV memory holds of agents' turns.
_MOST_MOMENTS, _MOST_BYTES = 3000, 1 << 20


class History:
    """A replica that has just started learns from it what runs, what is idle, and for how long."""

    def __init__(self, hearts: Sequence[Heart]) -> None:
        self._hearts = hearts
        self._ids = itertools.count(1)
        #: When each happened, and the message as bytes, which keep no frame in memory.
        self._moments: deque[tuple[float, bytes]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._moments)

    def began(self, start: Start, source: Heart) -> int:
        """Gives the attempt's id towards other replicas, or 0 if none will ever need to know."""
        if len(self._hearts) == 1 and len(start.prefix_hashes) < BLOCKS_PER_MARK:
            return 0
        self._tell(began(id := next(self._ids), start), source)
        return id

    def first_token(self, id: int, source: Heart) -> None:
        self._tell(first_token(id), source)

    def ended(self, id: int, computed: bool, completion_tokens: int, source: Heart) -> None:
        self._tell(ended(id, computed, completion_tokens), source)

    def catch_up(self, heart: Heart) -> None:
        """Send the recorded attempts to a replica that has just welcomed the engine."""
        heart.is_caught_up, now = True, time.monotonic()
        for then, data in self._moments:
            moment = heart.pending.other_attempts.add()
            moment.MergeFromString(data)
            moment.seconds_ago = now - then

    def _tell(self, moment: OtherAttempt, source: Heart) -> None:
        moments, data = self._moments, moment.SerializeToString()
        moments.append((time.monotonic(), data))
        self._bytes += len(data)
        while len(moments) > _MOST_MOMENTS or self._bytes > _MOST_BYTES:
            self._bytes -= len(moments.popleft()[1])
        for heart in self._hearts:
            if heart is not source and heart.is_caught_up:
                heart.tell_soon(moment)
