"""Reading and writing a bidirectional stream of serialized frames."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import grpc

from data_plane.runtime.race import first_to_end
from data_plane.wire.outbox import Outbox
from data_plane.wire.pipe import Pipe

_FLUSH_SECONDS = 2.0
_MOST_TURNS, _MOST_TURN_SECONDS, _EMPTY_TURN_SECONDS = 8, 0.005, 25e-6


class GrpcStream(Protocol):
    """A client's call, or a server's context."""

    async def read(self) -> Any:
        """The next frame's bytes. Anything else means that the peer has ended the stream."""

    async def write(self, frame: bytes, /) -> None: ...


Stream = GrpcStream | Pipe
# Opens one stream to one control plane.
Dialer = Callable[[], AbstractAsyncContextManager[Stream]]


async def exchange(stream: Stream, outbox: Outbox, receive: Callable[[bytes], object]) -> None:
    """Read and write the stream until the peer ends it, or until the outbox is closed."""
    if isinstance(stream, Pipe):
        await stream.exchange(outbox, receive)
    else:
        # Only these tasks touch the stream: gRPC allows one write at a time, and cancelling a
        # read or a write cancels the whole call.
        await first_to_end(_read(stream, receive), _write(stream, outbox), _give_up(outbox))


async def _read(stream: GrpcStream, receive: Callable[[bytes], object]) -> None:
    while isinstance(frame := await stream.read(), bytes):
        receive(frame)


async def _write(stream: GrpcStream, outbox: Outbox) -> None:
    try:
        await _write_until_closed(stream, outbox)
        if not isinstance(stream, grpc.aio.StreamStreamCall):
            return
        await stream.done_writing()
    except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        pass
    # The reader gets time for the peer's status: its reason, or that all has arrived.
    await asyncio.sleep(_FLUSH_SECONDS)


async def _give_up(outbox: Outbox) -> None:
    """End a closed stream whose peer does not read."""
    await outbox.closed.wait()
    await asyncio.sleep(_FLUSH_SECONDS)


async def _write_until_closed(stream: GrpcStream, outbox: Outbox) -> None:
    loop = asyncio.get_running_loop()
    while True:
        if (frame := outbox.take()) is not None:
            await stream.write(frame)
        elif outbox.closed.is_set():
            return
        else:
            ready: asyncio.Future[None] = loop.create_future()
            outbox.when_ready(partial(_resolve, ready))
            await ready
        if not outbox.has_large_frames:
            await _let_ready_work_run()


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
