"""Runs CPU-heavy work on requests in threads, so that it does not stall other streams.

The threads are separate from the event loop's default executor, which reloads and DNS lookups need.
Work runs in a *lane*, usually one per client, and each lane may use only a few threads at a time.
Work that is cancelled while it waits never starts. Work that has started stops at its next call of
`raise_if_cancelled`.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar
from weakref import WeakValueDictionary

LARGE_BYTES = 256 << 10
# Work outside any lane, such as a sidecar's on requests that were already admitted, gets more.
THREADS, THREADS_PER_LANE, _THREADS_WITHOUT_LANE = 16, 2, 4
_Result = TypeVar("_Result")

_executor = ThreadPoolExecutor(THREADS, "large")
_slots = WeakValueDictionary[Hashable, asyncio.Semaphore]()
_lane = ContextVar[Hashable]("lane", default=None)
_cancelled = ContextVar[threading.Event | None]("cancelled", default=None)


@contextlib.contextmanager
def lane(name: Hashable) -> Iterator[None]:
    """Count the threads that are used inside this block against the lane `name`."""
    token = _lane.set(name)
    try:
        yield
    finally:
        _lane.reset(token)


async def off_loop_if_large(size: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """Run `work`, in a thread if `size` is large."""
    return await off_loop(work, *arguments) if size > LARGE_BYTES else work(*arguments)


async def off_loop(work: Callable[..., _Result], *arguments: object) -> _Result:
    """Run `work` in a thread of the current lane.

    A thread releases the GIL only between C calls, so `work` should make many short ones.
    """
    loop, name = asyncio.get_running_loop(), _lane.get()
    limit = _THREADS_WITHOUT_LANE if name is None else THREADS_PER_LANE
    slots = _slots.setdefault((loop, name), asyncio.Semaphore(limit))
    await slots.acquire()
    context, cancelled = copy_context(), threading.Event()
    context.run(_cancelled.set, cancelled)

    def release(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(slots.release)

    # The slot is held until the thread is free, which may be after the caller was cancelled.
    future = _executor.submit(context.run, work, *arguments)
    future.add_done_callback(release)
    try:
        return await asyncio.wrap_future(future)
    finally:
        cancelled.set()
        del future  # It refers to the exception, whose traceback refers to this frame.


def raise_if_cancelled() -> None:
    """Stop work in a thread whose caller has been cancelled. Long loops call this."""
    if (cancelled := _cancelled.get()) is not None and cancelled.is_set():
        raise asyncio.CancelledError
