"""Runs a process's background loops so that an unexpected error ends none of them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

RESTART_SECONDS = 1.0

log = logging.getLogger("tokenplane")


async def keep_running(*loops: Callable[[], Awaitable[object]]) -> None:
    """Run `loops` until cancelled. One that raises is logged and restarted; the others go on."""
    async with asyncio.TaskGroup() as tasks:
        for loop in loops:
            tasks.create_task(_restart_on_error(loop))


async def _restart_on_error(loop: Callable[[], Awaitable[object]]) -> None:
    logged = ""
    while True:
        try:
            await loop()
            return
        except Exception as problem:
            if logged != repr(problem):
                logged = repr(problem)
                log.exception("a background task failed, and will be restarted")
        await asyncio.sleep(RESTART_SECONDS)
