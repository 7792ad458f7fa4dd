"""Patterns of load, and the count of what went wrong in them."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from benchmarks.answers import Part, Question
from benchmarks.client import Client, Progress, Reply

T = TypeVar("T")


async def crowd(
    port: int,
    clients: int,
    act: Callable[[Client], Awaitable[T]],
    ramp: float = 0.0,
    progress: Progress | None = None,
) -> list[T]:
    """Let each of many clients `act`. They arrive evenly over `ramp` seconds."""

    async def visit(delay: float) -> T:
        await asyncio.sleep(delay)
        client = Client(port, progress)
        try:
            return await act(client)
        finally:
            client.close()

    return await asyncio.gather(*(visit(ramp * at / clients) for at in range(clients)))


class Streams:
    """Streams that run side by side, from the moment this is made.

    Given their `step`, those that begin early in the ramp are longer, so that all end together.
    """

    def __init__(
        self,
        port: int,
        count: int,
        tokens: int,
        ramp: float,
        step: float = 0,
        part: Part = "text",
        restate: Callable[[Question], Question] = lambda question: question,
    ) -> None:
        self.progress = Progress()
        self._count = count
        ramp_end = time.monotonic() + ramp

        def ask(client: Client) -> Awaitable[Reply]:
            lead = max(int((ramp_end - time.monotonic()) / step), 0) if step else 0
            return client.ask(restate(Question.distinct(tokens + lead, stream=True, part=part)))

        self.replies = asyncio.create_task(crowd(port, count, ask, ramp, self.progress))

    async def advance(self, tokens_each: int) -> None:
        """Wait until the streams have advanced by this many tokens, on average."""
        goal = self.progress.tokens + tokens_each * self._count
        await self._until(lambda: self.progress.tokens >= goal)

    async def all_flowing(self) -> None:
        await self._until(lambda: self.progress.flowing == self._count)

    async def _until(self, reached: Callable[[], bool]) -> None:
        """Gives up when all streams have ended."""
        while not (reached() or self.replies.done()):
            await asyncio.sleep(0.01)


async def one_after_another(
    port: int, clients: int, seconds: float, question: Callable[[], Question], pause: float = 0.0
) -> list[Reply]:
    """Each client asks again `pause` after it has its answer, until `seconds` have passed."""
    replies: list[Reply] = []
    deadline = time.monotonic() + seconds

    async def keep_asking(client: Client) -> None:
        while time.monotonic() < deadline:
            replies.append(await client.ask(question()))
            if pause:
                await asyncio.sleep(pause)

    await crowd(port, clients, keep_asking)
    return replies


class Faults:
    """Checks replies. The first fault of each kind goes to stderr."""

    def __init__(self, replies: Iterable[Reply] = ()) -> None:
        self.checked = 0
        self.corrupted = 0
        self._reasons: Counter[str] = Counter()
        for reply in replies:
            self.check(reply)

    @property
    def total(self) -> int:
        return self._reasons.total()

    def check(self, reply: Reply) -> None:
        self.checked += 1
        if fault := reply.fault():
            self.corrupted += fault.corrupted
            kind = fault.reason[:60]
            if kind not in self._reasons:
                print(f"  fault: {fault.reason}", file=sys.stderr)
            self._reasons[kind] += 1
