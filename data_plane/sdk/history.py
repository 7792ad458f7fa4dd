"""Reports each replica's attempts on this engine to the other replicas.

Every attempt produces events for its start, first token and end. They are sent to the other
replicas as they happen, and the recent ones are kept. A replica that connects later replays them to
learn which conversations are running, which are idle, and for how long.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from data_plane.contract.other_attempts import BLOCKS_PER_SAMPLE, began, ended, first_token
from data_plane.sdk.heartbeats import HeartbeatSender
from tokenplane.v1.engine_pb2 import OtherAttempt, Start

# About a thousand attempts, which is more agent turns than fit in an engine's KV memory.
_MAX_EVENTS, _MAX_BYTES = 3000, 1 << 20


class History:
    """A bounded log of the engine's recent attempt events."""

    def __init__(self, senders: Sequence[HeartbeatSender]) -> None:
        self._senders = senders
        self._ids = itertools.count(1)
        # Each event's time and serialized message. Bytes keep no received frame in memory.
        self._events: deque[tuple[float, bytes]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._events)

    def began(self, start: Start, source: HeartbeatSender) -> int:
        """Record a start. Return the attempt's history id, or 0 if no replica will need it."""
        if len(self._senders) == 1 and len(start.prefix_hashes) < BLOCKS_PER_SAMPLE:
            return 0
        self._record(began(id := next(self._ids), start), source)
        return id

    def first_token(self, id: int, source: HeartbeatSender) -> None:
        self._record(first_token(id), source)

    def ended(
        self, id: int, computed: bool, completion_tokens: int, source: HeartbeatSender
    ) -> None:
        self._record(ended(id, computed, completion_tokens), source)

    def catch_up(self, sender: HeartbeatSender) -> None:
        """Send the recorded attempts to a replica that has just welcomed the engine."""
        sender.is_caught_up, now = True, time.monotonic()
        for then, data in self._events:
            event = sender.pending.other_attempts.add()
            event.MergeFromString(data)
            event.seconds_ago = now - then

    def _record(self, event: OtherAttempt, source: HeartbeatSender) -> None:
        events, data = self._events, event.SerializeToString()
        events.append((time.monotonic(), data))
        self._bytes += len(data)
        while len(events) > _MAX_EVENTS or self._bytes > _MAX_BYTES:
            self._bytes -= len(events.popleft()[1])
        for sender in self._senders:
            if sender is not source and sender.is_caught_up:
                sender.report_attempt(event)
