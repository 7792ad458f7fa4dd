"""Reading and writing a bidirectional stream of serialized frames."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import grpc

from data_plane.runtime.race import first_to_end
from data_plane.wire.outbox import Outbox

_FLUSH_SECONDS = 2.0
_MAX_ITERATIONS, _MAX_BATCHING_SECONDS, _IDLE_ITERATION_SECONDS = 8, 0.005, 25e-6


class Stream(Protocol):
    """A gRPC client call or server context."""

    async def read(self) -> Any:
        """Return the next frame's bytes. Any other value means that the peer closed the stream."""

    async def write(self, frame: bytes, /) -> None: ...


async def exchange(stream: Stream, outbox: Outbox, receive: Callable[[bytes], object]) -> None:
    """Read and write the stream until the peer ends it, or until the outbox is closed."""
    # Only these tasks touch the stream: gRPC allows one write at a time, and cancelling a read or a
    # write cancels the whole call.
    await first_to_end(_read(stream, receive), _write(stream, outbox), _give_up(outbox))


async def _read(stream: Stream, receive: Callable[[bytes], object]) -> None:
    while isinstance(frame := await stream.read(), bytes):
        receive(frame)


async def _write(stream: Stream, outbox: Outbox) -> None:
    try:
        await _write_until_closed(stream, outbox)
        if not isinstance(stream, grpc.aio.StreamStreamCall):
            return
        await stream.done_writing()
    except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        pass
    # Give the reader time to receive the peer's status: an error, or that everything arrived.
    await asyncio.sleep(_FLUSH_SECONDS)


async def _give_up(outbox: Outbox) -> None:
    """Time out a closed stream whose peer has stopped reading."""
    await outbox.closed.wait()
    await asyncio.sleep(_FLUSH_SECONDS)


async def _write_until_closed(stream: Stream, outbox: Outbox) -> None:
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
    """Yield to a busy event loop for a few iterations, to batch their output into the next frame.

    A gRPC write costs both ends more than a request does. On an idle loop this takes one empty
    iteration and adds no wait.
    """
    began = last = perf_counter()
    for _ in range(_MAX_ITERATIONS):
        await asyncio.sleep(0)
        now = perf_counter()
        if now - last < _IDLE_ITERATION_SECONDS or now - began > _MAX_BATCHING_SECONDS:
            return
        last = now


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
