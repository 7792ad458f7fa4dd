"""The work that an engine has, over all its links. One capacity holds for all of it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from data_plane.sdk.attempt import Attempt
from data_plane.sdk.heart import Heart
from tokenplane.v1.engine_pb2 import Elsewhere

_TRIAL_TAIL_SECONDS = 0.25


class LinkWork:
    """The work that one replica has given."""

    def __init__(self, heart: Heart) -> None:
        self.heart = heart
        self.running: dict[int, tuple[Attempt, asyncio.Task[None]]] = {}
        self.reservations: dict[int, asyncio.TimerHandle] = {}
        self.holds: dict[int, tuple[bytes, asyncio.TimerHandle]] = {}
        #: The attempts and the active tokens on each rank. An engine without ranks has only 0.
        self.attempts_on: Counter[int] = Counter()
        self.tokens_on: Counter[int] = Counter()
        #: The attempt that is on trial for crashing engines, and until when at most.
        self.trial: tuple[Attempt, float] | None = None


class Workload:
    def __init__(self) -> None:
        self.links: list[LinkWork] = []
        #: The tasks that use the engine's weights or KV.
        self.tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    @property
    def slots_taken(self) -> int:
        return sum(len(link.running) + len(link.reservations) for link in self.links)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The engine is not idle until this task is done, even if it was cancelled."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def begin_trial(self, own: LinkWork, attempt: Attempt) -> bool:
        """False while another replica has one, or a crash would have both taken for poison."""
        now = time.monotonic()
        for link in self.links:
            if link is not own and link.trial is not None:
                other, until = link.trial
                if other.answered:  # It needs a few tokens to pass.
                    until = min(until, now + _TRIAL_TAIL_SECONDS)
                    link.trial = other, until
                if now < until:
                    return False
        own.trial = attempt, now + attempt.start.trial_seconds
        return True

    def changed(self, source: LinkWork | None = None) -> None:
        """Tell the other replicas, and whoever waits."""
        self._changed.set()
        for link in self.links:
            if link is not source:
                link.heart.beat_soon()

    async def until(self, reached: Callable[[], bool]) -> None:
        while not reached():
            self._changed.clear()
            await self._changed.wait()

    def is_idle(self) -> bool:
        """Whether no replica has an attempt, a reservation or held KV here."""
        return not (self.tasks or any(link.reservations or link.holds for link in self.links))

    def elsewhere(self, own: LinkWork, ranks: int) -> Elsewhere:
        """The work of all links but `own`. Prefill tokens are reported by `History` instead."""
        others = [link for link in self.links if link is not own]
        work = Elsewhere(
            attempts=sum(len(link.running) + len(link.reservations) for link in others),
            active_tokens=sum(link.tokens_on.total() for link in others),
        )
        for rank in range(ranks) if others and ranks > 1 else ():
            work.ranks.add(
                attempts=sum(link.attempts_on[rank] for link in others),
                active_tokens=sum(link.tokens_on[rank] for link in others),
            )
        return work

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        self._changed.set()
