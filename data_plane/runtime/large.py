"""Runs work on large bodies in a thread, so that it does not stall other streams."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

LARGE_BYTES = 256 << 10
_Result = TypeVar("_Result")


async def off_loop_if_large(size: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """Run `work`, in a thread if `size` is large.

    A thread releases the GIL only between C calls, so `work` should make many short ones.
    """
    return await asyncio.to_thread(work, *arguments) if size > LARGE_BYTES else work(*arguments)
