"""The sending half of a multiplexed stream: one writer, and fragments for what is large."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from itertools import islice
from time import perf_counter

import grpc
from google.protobuf.message import DecodeError

from data_plane.transport.channels import MAX_MESSAGE_BYTES
from data_plane.transport.stream import Stream, first_to_end
from tokenplane.v1.step_pb2 import Fragment

FRAME_BYTES = 256 << 10
# So many large frames take turns. The others wait, which bounds what the peer holds in pieces.
_OPEN_LANES = 4
_FLUSH_SECONDS = 2.0
_MOST_TURNS, _MOST_TURN_SECONDS, _EMPTY_TURN_SECONDS = 8, 0.005, 25e-6


class Outbox(ABC):
    """Collects what is ready while a write is under way, and never waits on a timer.

    A frame over FRAME_BYTES goes into a lane of its own id, and later frames of that id queue
    behind it. The writer takes turns between the small frames and the lanes.
    """

    def __init__(self) -> None:
        self._lanes: dict[int, deque[Iterator[bytes]]] = {}
        self._on_ready: Callable[[], object] | None = None
        self._closed = asyncio.Event()
        self._turn = 0
        self._lanes_turn = False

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

    async def exchange(self, stream: Stream, receive: Callable[[bytes], object]) -> None:
        """Read and write the stream until the peer ends it, or until `close`.

        Only these tasks touch the stream: gRPC allows one write at a time, and cancelling a read
        or a write cancels the whole call.
        """

        async def read() -> None:
            while isinstance(frame := await stream.read(), bytes):
                receive(frame)

        async def write() -> None:
            try:
                await self._pump(stream)
                if not isinstance(stream, grpc.aio.StreamStreamCall):
                    return
                await stream.done_writing()
            except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                pass
            # The read side gets the peer's last word: its reason, or that all has arrived.
            await asyncio.sleep(_FLUSH_SECONDS)

        async def give_up() -> None:
            await self._closed.wait()
            await asyncio.sleep(_FLUSH_SECONDS)

        await first_to_end(read(), write(), give_up())

    def close(self) -> None:
        """End the exchange once all is written, or soon if the peer does not read."""
        self._closed.set()
        self._wake()

    async def _pump(self, stream: Stream) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if (frame := self.take()) is not None:
                await stream.write(frame)
            elif self._closed.is_set():
                return
            else:
                ready: asyncio.Future[None] = loop.create_future()
                self.when_ready(partial(_resolve, ready))
                await ready
            if not self._lanes:
                await _let_ready_work_run()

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


async def _let_ready_work_run() -> None:
    """Give a busy event loop a few turns, so that what they produce shares the next frame.

    A write costs both ends more than a request does. An idle loop costs one empty turn, no wait.
    """
    began = last = perf_counter()
    for _ in range(_MOST_TURNS):
        await asyncio.sleep(0)
        now = perf_counter()
        if now - last < _EMPTY_TURN_SECONDS or now - began > _MOST_TURN_SECONDS:
            return
        last = now


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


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
