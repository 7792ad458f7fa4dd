"""A bidirectional stream of serialized frames: a gRPC call, or a pipe within one process."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol


class Stream(Protocol):
    async def read(self) -> Any:
        """The next frame's bytes. Anything else means that the peer has ended the stream."""

    async def write(self, frame: bytes, /) -> None: ...


# Opens one stream to one control plane.
Dialer = Callable[[], AbstractAsyncContextManager[Stream]]


class Pipe:
    """One end of a stream that stays within the process."""

    def __init__(
        self, inbox: asyncio.Queue[bytes | None], outbox: asyncio.Queue[bytes | None]
    ) -> None:
        self._inbox, self._outbox = inbox, outbox

    @classmethod
    def pair(cls) -> tuple["Pipe", "Pipe"]:
        up: asyncio.Queue[bytes | None] = asyncio.Queue()
        down: asyncio.Queue[bytes | None] = asyncio.Queue()
        return cls(up, down), cls(down, up)

    async def read(self) -> bytes | None:
        return await self._inbox.get()

    async def write(self, frame: bytes, /) -> None:
        self._outbox.put_nowait(frame)
        await asyncio.sleep(0)  # The reader gets its turn between the fragments of a large frame.

    def close(self) -> None:
        self._outbox.put_nowait(None)


async def first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Run all until one ends, cancel the others, and raise the first one's error."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done and not task.cancelled():
            task.result()
