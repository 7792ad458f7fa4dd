"""Helpers for racing asyncio tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")


async def first_to_end(*work: Coroutine[Any, Any, Result]) -> Result:
    """Run all coroutines until one finishes, cancel the rest, and return or raise its outcome.

    If several finish at once, the first in argument order wins.
    """
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    ended = [task for task in tasks if task in done]
    try:
        return next((task for task in ended if not task.cancelled()), ended[0]).result()
    finally:
        # An exception's traceback refers to this frame. A cycle through the tasks would keep the
        # callers' data, such as a request body, in memory until the next garbage collection.
        del tasks, done, ended, task, _


async def raise_after(signal: Callable[[], Awaitable[object]], error: Exception) -> NoReturn:
    """Raise `error` once `signal` completes. Use it to interrupt `first_to_end`."""
    await signal()
    try:
        raise error
    finally:
        del error  # Avoid a reference cycle through the traceback.
