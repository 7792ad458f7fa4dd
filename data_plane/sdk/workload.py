"""Tracks an engine's work across all its links, which share one capacity."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from data_plane.sdk.attempt import Attempt
from data_plane.sdk.heartbeats import HeartbeatSender
from tokenplane.v1.engine_pb2 import Elsewhere

_TRIAL_TAIL_SECONDS = 0.25


class LinkWork:
    """The work that one replica has assigned to the engine."""

    def __init__(self, heartbeats: HeartbeatSender) -> None:
        self.heartbeats = heartbeats
        self.running: dict[int, tuple[Attempt, asyncio.Task[None]]] = {}
        self.reservations: dict[int, asyncio.TimerHandle] = {}
        self.holds: dict[int, tuple[bytes, asyncio.TimerHandle]] = {}
        # Attempts and active tokens per rank. Without data parallelism there is only rank 0.
        self.attempts_on: Counter[int] = Counter()
        self.tokens_on: Counter[int] = Counter()
        # The rank and active tokens of each background attempt or reservation, by id.
        self.background: dict[int, tuple[int, int]] = {}
        # The running poison trial (an attempt suspected of crashing engines) and its deadline.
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

    def will_yield(self, own: LinkWork, is_background: bool, capacity: int) -> bool:
        """Whether another replica will preempt background work if a full engine takes one more."""
        others = [len(link.background) for link in self.links if link is not own]
        if is_background:
            return self.slots_taken == capacity and len(own.background) + 1 < max(others, default=0)
        return self.slots_taken - sum(others) < capacity

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in a task. The engine is not idle until it is done, even if cancelled."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def begin_trial(self, own: LinkWork, attempt: Attempt) -> bool:
        """Start a poison trial, or return False while another replica runs one.

        If two trials overlapped, a crash would mark both requests as poison.
        """
        now = time.monotonic()
        for link in self.links:
            if link is not own and link.trial is not None:
                other, until = link.trial
                if other.answered:  # A trial passes after a few tokens.
                    until = min(until, now + _TRIAL_TAIL_SECONDS)
                    link.trial = other, until
                if now < until:
                    return False
        own.trial = attempt, now + attempt.start.trial_seconds
        return True

    def changed(self, source: LinkWork | None = None) -> None:
        """Notify the other replicas, and any `until` waiters, that the workload changed."""
        self._changed.set()
        for link in self.links:
            if link is not source:
                link.heartbeats.beat_soon()

    async def until(self, reached: Callable[[], bool]) -> None:
        while not reached():
            self._changed.clear()
            await self._changed.wait()

    def is_idle(self) -> bool:
        """Whether no replica has an attempt, a reservation or held KV here."""
        return not (self.tasks or any(link.reservations or link.holds for link in self.links))

    def elsewhere(self, own: LinkWork, ranks: int) -> Elsewhere:
        """Sum the work of all links except `own`. `History` reports prefill tokens instead."""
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
        for link in others:
            if link.background:
                _add_background(work, [tokens for _, tokens in link.background.values()])
                for rank, part in enumerate(work.ranks):
                    _add_background(part, [x for on, x in link.background.values() if on == rank])
        return work

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        self._changed.set()


def _add_background(work: Elsewhere, tokens: list[int]) -> None:
    """Count one replica's background attempts apart, given the active tokens of each."""
    background = work.background
    background.attempts += len(tokens)
    background.most_attempts = max(background.most_attempts, len(tokens))
    background.tokens += sum(tokens)
    work.active_tokens -= sum(tokens)
