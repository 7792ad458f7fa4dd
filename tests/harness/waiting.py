"""Waiting on conditions."""

import asyncio
import inspect
import time

# Generous, because tests share two cores with real models.
PATIENCE = 60


async def until(condition, timeout=PATIENCE):
    """Poll a plain or async function until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still not true: {inspect.getsource(condition)}"
        await asyncio.sleep(0.01)
