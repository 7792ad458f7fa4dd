"""The sending half of a multiplexed stream: one writer, and fragments for what is large."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError

from data_plane.transport.stream import Stream
from tokenplane.v1.step_pb2 import Fragment

FRAME_BYTES = 256 << 10


class Outbox(ABC):
    """Collects what is ready while a write is under way, and never waits on a timer.

    A frame over FRAME_BYTES goes into a lane of its own id, and later frames of that id queue
    behind it. The writer takes turns between the small frames and the lanes.
    """

    def __init__(self) -> None:
        self._lanes: dict[int, deque[Iterator[bytes]]] = {}
        self._on_ready: Callable[[], object] | None = None
        self._closed = False

    @abstractmethod
    def _take(self) -> bytes | None:
        """The next frame of small things, if any."""

    @abstractmethod
    def _wrap(self, fragment: Fragment) -> bytes:
        """A frame that holds one fragment."""

    def frames(self) -> Iterator[bytes]:
        """The frames to write, until none is ready."""
        while (frame := self._take()) is not None or self._lanes:
            if frame is not None:
                yield frame
            if self._lanes and (frame := self._take_from_lane()) is not None:
                yield frame

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call back once, when something is next put in. The callback must not take frames."""
        self._on_ready = callback

    async def pump(self, stream: Stream) -> None:
        """Write until `close`. Only this task writes: gRPC allows one write at a time."""
        ready = asyncio.Event()
        while True:
            for frame in self.frames():
                await stream.write(frame)
            if self._closed:
                return
            ready.clear()
            self.when_ready(ready.set)
            await ready.wait()

    def close(self) -> None:
        """Let `pump` return once all is written."""
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        if (callback := self._on_ready) is not None:
            self._on_ready = None
            callback()

    def _queue_in_lane(self, id: int, frame: bytes) -> None:
        pieces = self._cut(id, frame) if len(frame) > FRAME_BYTES else iter((frame,))
        self._lanes.setdefault(id, deque()).append(pieces)

    def _cut(self, id: int, frame: bytes) -> Iterator[bytes]:
        for at in range(0, len(frame), FRAME_BYTES):
            end = at + FRAME_BYTES
            yield self._wrap(Fragment(id=id, data=frame[at:end], last=end >= len(frame)))

    def _take_from_lane(self) -> bytes | None:
        id = next(iter(self._lanes))
        lane = self._lanes.pop(id)
        while lane:
            if (frame := next(lane[0], None)) is not None:
                self._lanes[id] = lane  # At the back: large frames take turns too.
                return frame
            lane.popleft()
        return None


class Assembler:
    """Joins fragments. A peer that sends more than `limit` bytes for one frame is malformed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: dict[int, bytearray] = {}

    def add(self, fragment: Fragment) -> bytes | None:
        """The whole frame, if this was its last piece."""
        pieces = self._pieces.setdefault(fragment.id, bytearray())
        pieces += fragment.data
        if len(pieces) > self._limit:
            raise DecodeError(f"a frame is over {self._limit} bytes")
        return bytes(self._pieces.pop(fragment.id)) if fragment.last else None

    def discard(self, id: int) -> None:
        self._pieces.pop(id, None)
