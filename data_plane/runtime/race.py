"""Running tasks against each other."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")


async def first_to_end(*work: Coroutine[Any, Any, Result]) -> Result:
    """Run all until one ends, cancel the others, and give that one's result or raise its error.

    Of several that end together, the earlier in the list counts.
    """
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    ended = [task for task in tasks if task in done]
    return next((task for task in ended if not task.cancelled()), ended[0]).result()


async def raise_after(signal: Callable[[], Awaitable[object]], error: Exception) -> NoReturn:
    """A rival for `first_to_end` that makes it raise."""
    await signal()
    raise error
