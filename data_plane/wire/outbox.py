"""The sending half of a multiplexed stream: its frames, and fragments for what is large."""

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
# So many large frames take turns. The others wait, which bounds what the peer holds in pieces.
_OPEN_LANES = 4


class Outbox(ABC):
    """Collects what is ready while a write is under way, and never waits on a timer.

    A frame over FRAME_BYTES goes into a lane of its own id, and later frames of that id queue
    behind it. The writer takes turns between the small frames and the lanes.
    """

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
        """The next frame of small things, if any."""

    @abstractmethod
    def _wrap(self, fragment: Fragment) -> bytes:
        """A frame that holds one fragment."""

    def take(self) -> bytes | None:
        """The next frame to write, if one is ready."""
        if not self._lanes:
            return self._take_small()
        self._lanes_turn = not self._lanes_turn
        if self._lanes_turn:
            return self._take_from_lane() or self._take_small()
        # When a lane has closed, small things that waited for it are due.
        return self._take_small() or self._take_from_lane() or self._take_small()

    def frames(self) -> Iterator[bytes]:
        """The frames to write, until none is ready."""
        return iter(self.take, None)

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call back once, when something is next put in. The callback must not take frames."""
        self._on_ready = callback

    def close(self) -> None:
        """End the exchange once all is written, or soon if the peer does not read."""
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
        """Queue the frame that these parts make up."""
        small = len(parts) == 1 and len(parts[0]) <= FRAME_BYTES
        self._lanes.setdefault(id, deque()).append(iter(parts) if small else self._cut(id, parts))

    def _cut(self, id: int, parts: tuple[bytes, ...]) -> Iterator[bytes]:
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
    """Joins fragments."""

    def __init__(self) -> None:
        self._pieces: dict[int, BytesIO] = {}

    def add(self, fragment: Fragment) -> bytes | None:
        """The whole frame, if this was its last piece."""
        pieces = self._pieces.setdefault(fragment.id, BytesIO())
        pieces.write(fragment.data)
        if pieces.tell() > MAX_MESSAGE_BYTES or len(self._pieces) > _OPEN_LANES:
            raise DecodeError(f"over {_OPEN_LANES} frames in pieces, or one of over 1 GiB")
        # `getvalue` hands the buffer over without a copy.
        return self._pieces.pop(fragment.id).getvalue() if fragment.last else None

    def discard(self, id: int) -> None:
        self._pieces.pop(id, None)
