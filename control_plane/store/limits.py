"""Shares rate limits between replicas through a channel of the store.

Each replica enforces the limits from its own counters, publishes what it has consumed, and
subtracts what the others publish. No request waits for the store, so together the replicas can
overshoot a limit by the requests that arrive while a message is in transit.
"""

import asyncio
import contextlib

import msgspec

from control_plane.fleet.processes import Processes
from control_plane.store.store import Store
from control_plane.teams.quota import Quota
from control_plane.teams.quotas import Quotas
from data_plane.access.callers import Limits
from data_plane.contract.failure import Failure
from data_plane.runtime.background import keep_running
from tokenplane.v1.process_pb2 import ReplicaCard

_CHANNEL = "limits"
_BATCH_SECONDS, _HEARTBEAT_SECONDS = 0.02, 1.0
# A replica that has published nothing for this long is assumed to have no requests in flight.
_SILENCE_SECONDS = 4.0


class _Change(msgspec.Struct):
    limits: Limits
    #: `requests` and `tokens` are the amounts consumed since the previous message.
    requests: int
    tokens: int
    #: Interactive and background requests in flight.
    running: tuple[int, int]
    tokens_today: int
    #: The current levels of the sender's request bucket and token bucket.
    levels: tuple[float, float]


class _Message(msgspec.Struct):
    replica: str
    address: str
    signature: bytes
    day: int
    changes: list[_Change]
    #: Set if the sender has just connected, and asks the others for their full state.
    is_hello: bool = False
    #: The replicas whose hello this message answers. They adopt its bucket levels where those are
    #: lower than their own. All replicas do so with the levels in a hello.
    answers: list[str] = []


class SharedLimits:
    def __init__(self, store: Store, quotas: Quotas, processes: Processes) -> None:
        self._store, self._quotas, self._processes = store, quotas, processes
        self._changed: set[Quota] = set()
        self._newcomers: list[str] = []
        self._needs_hello = True
        self._has_changes = asyncio.Event()
        self._heard_at: dict[str, float] = {}
        self._task: asyncio.Task[None] | None = None
        if store.is_shared:
            quotas.on_change = self._on_change
            store.on_connect(self._on_connect)
            store.subscribe(_CHANNEL, self._on_message)

    def start(self) -> None:
        if self._store.is_shared:
            self._task = asyncio.create_task(keep_running(self._publish))

    async def stop(self) -> None:
        """Publish the last changes, so that this replica's ended requests block no others."""
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
            with contextlib.suppress(Failure, TimeoutError):
                await asyncio.wait_for(self._send(), _HEARTBEAT_SECONDS)

    def _on_connect(self) -> None:
        self._needs_hello = True
        self._has_changes.set()

    def _on_change(self, quota: Quota) -> None:
        self._changed.add(quota)
        self._has_changes.set()

    async def _publish(self) -> None:
        clock, beat_at = self._quotas.clock, 0.0
        while True:
            if clock.now() - beat_at >= _HEARTBEAT_SECONDS:
                beat_at = clock.now()
                self._changed.update(x for x in self._quotas.by_account.values() if any(x.running))
                self._forget(beat_at - _SILENCE_SECONDS)
            try:
                await self._send()
            except Failure:
                self._needs_hello = True
                await asyncio.sleep(_HEARTBEAT_SECONDS / 2)
            await asyncio.sleep(_BATCH_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await self._has_changes.wait()

    def _forget(self, silent_since: float) -> None:
        for replica in [name for name, at in self._heard_at.items() if at < silent_since]:
            del self._heard_at[replica]
            self._processes.gone((self, replica))
            for quota in self._quotas.by_account.values():
                quota.running_elsewhere.pop(replica, None)

    async def _send(self) -> None:
        self._has_changes.clear()
        is_hello, self._needs_hello = self._needs_hello, False
        answers, self._newcomers = self._newcomers, []
        quotas, self._changed = self._changed, set()
        if is_hello or answers:
            quotas.update(self._quotas.by_account.values())
        card, day = self._processes.announcement, self._quotas.book.today()
        changes = [self._change_of(quota) for quota in quotas]
        message = _Message(card.id, card.address, card.signature, day, changes, is_hello, answers)
        await self._store.publish(_CHANNEL, msgspec.json.encode(message))

    def _change_of(self, quota: Quota) -> _Change:
        requests, tokens = quota.unpublished_requests, quota.unpublished_tokens
        quota.unpublished_requests = quota.unpublished_tokens = 0
        today = self._quotas.book.spending.own.get(quota.account, 0) + quota.running_tokens
        running = quota.running[False], quota.running[True]
        levels = quota.levels(self._quotas.clock.now())
        return _Change(quota.limits, requests, tokens, running, today, levels)

    def _on_message(self, data: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            message = msgspec.json.decode(data, type=_Message)
            if message.replica != self._processes.announcement.id:
                self._apply(message)

    def _apply(self, message: _Message) -> None:
        replica, quotas, now = message.replica, self._quotas, self._quotas.clock.now()
        self._heard_at[replica] = now
        card = ReplicaCard(id=replica, address=message.address, signature=message.signature)
        self._processes.heard_of((self, replica), card)
        if message.is_hello:
            self._newcomers.append(replica)
            self._has_changes.set()
        has_levels = message.is_hello or self._processes.announcement.id in message.answers
        is_today = message.day == quotas.book.today()
        quotas.prune()
        for change in message.changes:
            quota = quotas.find(change.limits)
            quota.running_elsewhere[replica] = change.running
            if not any(change.running):
                del quota.running_elsewhere[replica]
            if is_today:
                spent = quotas.book.spending.elsewhere.setdefault(quota.account, {})
                spent[replica] = change.tokens_today
            quota.requests.take(change.requests, now)
            quota.tokens.take(change.tokens, now)
            if has_levels and quota.limits == change.limits:
                quota.lower_to(change.levels, 0, now)
            if quota.on_release:
                quota.on_release()
