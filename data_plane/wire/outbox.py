"""The send queue of a multiplexed stream, with fragmentation to avoid head-of-line blocking.

Small messages are batched into frames. A frame over FRAME_BYTES is split into fragments, which go
into a per-request queue called a lane. Later frames of that request queue in the same lane to stay
in order. The writer alternates between small frames and the lanes, so a large image does not delay
a cancellation. At the other end, `Assembler` reassembles the fragments.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import islice

from google.protobuf.message import DecodeError

from data_plane.wire.channels import MAX_MESSAGE_BYTES
from tokenplane.v1.step_pb2 import Fragment

FRAME_BYTES = 256 << 10
# The number of lanes that are interleaved. The rest wait, which bounds the peer's reassembly
# memory.
_OPEN_LANES = 4


class Outbox(ABC):
    """Batches whatever becomes ready while a write is in progress. It never waits on a timer."""

    def __init__(self) -> None:
        self._lanes: dict[int, deque[Iterator[bytes]]] = {}
        self._on_ready: Callable[[], object] | None = None
        self.closed = asyncio.Event()
        self._turn = 0
        self._lanes_turn = False

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def _take_small(self) -> bytes | None:
        """Return the next frame of batched small messages, if any."""

    @abstractmethod
    def _wrap(self, fragment: Fragment) -> bytes:
        """Return a serialized frame that carries one fragment."""

    def take(self) -> bytes | None:
        """Return the next frame to write, or None if none is ready."""
        if not self._lanes:
            return self._take_small()
        self._lanes_turn = not self._lanes_turn
        if self._lanes_turn:
            return self._take_from_lane() or self._take_small()
        # Closing a lane can unblock small messages that waited for it, so try those again.
        return self._take_small() or self._take_from_lane() or self._take_small()

    def frames(self) -> Iterator[bytes]:
        """Iterate over the frames to write until none is ready."""
        return iter(self.take, None)

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, when something is next queued. It must not take frames."""
        self._on_ready = callback

    def close(self) -> None:
        """End the exchange when everything is written, or after a timeout if the peer is stuck."""
        self.closed.set()
        self._wake()

    @property
    def has_large_frames(self) -> bool:
        return bool(self._lanes)

    def _wake(self) -> None:
        if (callback := self._on_ready) is not None:
            self._on_ready = None
            callback()

    def _queue_in_lane(self, id: int, *parts: bytes) -> None:
        """Queue the frame that is the concatenation of `parts`."""
        small = len(parts) == 1 and len(parts[0]) <= FRAME_BYTES
        self._lanes.setdefault(id, deque()).append(iter(parts) if small else self._split(id, parts))

    def _split(self, id: int, parts: tuple[bytes, ...]) -> Iterator[bytes]:
        left = sum(map(len, parts))
        for part in parts:
            for at in range(0, len(part), FRAME_BYTES):
                data = part[at : at + FRAME_BYTES]
                left -= len(data)
                yield self._wrap(Fragment(id=id, data=data, last=not left))

    def _take_from_lane(self) -> bytes | None:
        while self._lanes:
            self._turn += 1
            open_lanes = list(islice(self._lanes, _OPEN_LANES))
            id = open_lanes[self._turn % len(open_lanes)]
            lane = self._lanes[id]
            while lane:
                if (frame := next(lane[0], None)) is not None:
                    return frame
                lane.popleft()
            del self._lanes[id]
        return None


class Assembler:
    """Reassembles fragments into frames."""

    def __init__(self) -> None:
        self._buffers: dict[int, BytesIO] = {}

    def add(self, fragment: Fragment) -> bytes | None:
        """Add a fragment. Return the complete frame if this was its last fragment."""
        buffer = self._buffers.setdefault(fragment.id, BytesIO())
        buffer.write(fragment.data)
        if buffer.tell() > MAX_MESSAGE_BYTES or len(self._buffers) > _OPEN_LANES:
            raise DecodeError(f"over {_OPEN_LANES} fragmented frames, or one of over 1 GiB")
        # `getvalue` returns the buffer without copying it.
        return self._buffers.pop(fragment.id).getvalue() if fragment.last else None

    def discard(self, id: int) -> None:
        self._buffers.pop(id, None)
