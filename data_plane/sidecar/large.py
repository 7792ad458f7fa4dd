"""Large bodies, handled so that running streams get their turns meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

LARGE_BYTES = 256 << 10
_Result = TypeVar("_Result")


async def off_loop_if_large(size: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """A thread gives way between calls into C, so `work` should make many short ones."""
    return await asyncio.to_thread(work, *arguments) if size > LARGE_BYTES else work(*arguments)


async def slices_of(body: bytes) -> AsyncIterator[memoryview]:
    """Written whole, a body would be copied to join its headers, and again to wait its turn."""
    view = memoryview(body)
    for start in range(0, len(body), LARGE_BYTES):
        yield view[start : start + LARGE_BYTES]
        await asyncio.sleep(0)
