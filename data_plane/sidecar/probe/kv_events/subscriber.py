"""Receives one rank's KV events in order, and replays those that were missed. Needs pyzmq."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

import zmq
import zmq.asyncio

from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.probe.kv_events.batch import Event, read_batch

log = logging.getLogger("tokenplane.sidecar")

_REPLAY_SECONDS = 2.0
_END_OF_REPLAY = 2**64 - 1
_LARGEST_MESSAGE = 256 << 20


class Subscriber:
    """`lost` is called when missed events cannot be replayed, or the engine has restarted."""

    def __init__(
        self, source: Source, apply: Callable[[list[Event]], None], lost: Callable[[], None]
    ) -> None:
        self._source = source
        self._apply, self._lost = apply, lost
        #: The sequence number that should come next.
        self._next_number: int | None = None
        self._has_warned = False

    async def run(self) -> None:
        try:
            with _connected(zmq.SUB, self._source.endpoint) as socket:
                socket.subscribe(b"")
                while True:
                    await self._take(await socket.recv_multipart())
                    # recv does not yield to the event loop if a message is ready.
                    await asyncio.sleep(0)
        except zmq.ZMQError as problem:
            log.warning("cannot follow the KV events at %r: %s", self._source.endpoint, problem)

    async def _take(self, frames: list[bytes]) -> None:
        if (number := _number_of(frames)) is None:
            return
        if (
            self._next_number is not None
            and number > self._next_number
            and self._source.replay_endpoint
        ):
            with contextlib.suppress(TimeoutError, zmq.ZMQError):
                await self._replay(self._next_number, number)
        if self._next_number not in (None, number):
            log.warning("KV events of %r were lost, or the engine restarted", self._source.endpoint)
            self._lost()
        self._read(number, frames[-1])

    async def _replay(self, first: int, until: int) -> None:
        with _connected(zmq.DEALER, self._source.replay_endpoint) as socket:
            async with asyncio.timeout(_REPLAY_SECONDS):
                await socket.send_multipart([b"", first.to_bytes(8, "big")])
            while self._next_number != until:
                async with asyncio.timeout(_REPLAY_SECONDS):
                    frames = await socket.recv_multipart()
                if (number := _number_of(frames)) is None or number != self._next_number:
                    return
                self._read(number, frames[-1])

    def _read(self, number: int, payload: bytes) -> None:
        self._next_number = number + 1
        try:
            events = read_batch(payload)
        except ValueError as problem:
            if not self._has_warned:
                log.warning(
                    "cannot decode the KV events of %r: %r", self._source.endpoint, str(problem)
                )
            self._has_warned = True
            self._lost()
        else:
            self._apply(events)


def _number_of(frames: list[bytes]) -> int | None:
    """The sequence number, which is the frame before the payload. None if there is none."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None
    number = int.from_bytes(frames[-2], "big")
    return None if number == _END_OF_REPLAY else number


@contextlib.contextmanager
def _connected(kind: int, endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context.instance().socket(kind) as socket:
        socket.linger, socket.maxmsgsize = 0, _LARGEST_MESSAGE
        socket.ipv6 = "[" in endpoint
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 10
        socket.connect(endpoint)
        yield socket
