"""Work on a large body, done so that running streams get their turns meanwhile."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

LARGE_BYTES = 256 << 10
_Result = TypeVar("_Result")


async def off_loop_if_large(size: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """A thread gives way between calls into C, so `work` should make many short ones."""
    return await asyncio.to_thread(work, *arguments) if size > LARGE_BYTES else work(*arguments)
