"""Shares rate limits between replicas through the store's Pub/Sub.

Each replica enforces the limits from its own counters, publishes what it has consumed, and
subtracts what the others publish. No request waits for the store, so together the replicas can
overshoot a limit by the requests that arrive while a message is in transit.
"""

import asyncio
import contextlib
import math

import msgspec
from redis.asyncio.client import PubSub

from control_plane.fleet.processes import Processes
from control_plane.store.shared.connection import Connection
from control_plane.teams.quota import Quota
from control_plane.teams.quotas import Quotas
from data_plane.access.callers import Limits
from tokenplane.v1.process_pb2 import ReplicaCard

_BATCH_SECONDS, _HEARTBEAT_SECONDS = 0.02, 1.0
# A replica that has published nothing for this long is assumed to have no requests in flight.
_SILENCE_SECONDS = 4.0


class _Change(msgspec.Struct):
    limits: Limits
    #: `requests` and `tokens` are the amounts consumed since the previous message.
    requests: int
    tokens: int
    running: int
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
    def __init__(self, connection: Connection, quotas: Quotas, processes: Processes) -> None:
        self._connection, self._quotas, self._processes = connection, quotas, processes
        self._changed: set[Quota] = set()
        self._newcomers: list[str] = []
        self._has_changes = asyncio.Event()
        self._heard_at: dict[str, float] = {}
        quotas.on_change = self._on_change

    async def publish(self) -> None:
        """Publish changes and heartbeats until the store fails.

        Consumption during an outage is not replayed, because the hello's bucket levels include it.
        """
        for quota in self._quotas.by_name.values():
            quota.unpublished_requests = quota.unpublished_tokens = 0
        await self._send(is_hello=True)
        clock, beat_at = self._quotas.clock, 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changes.wait(), _HEARTBEAT_SECONDS)
            if clock.now() - beat_at >= _HEARTBEAT_SECONDS:
                beat_at = clock.now()
                self._changed.update(x for x in self._quotas.by_name.values() if x.running)
                self.forget(beat_at - _SILENCE_SECONDS)
            await self._send()
            await asyncio.sleep(_BATCH_SECONDS)

    async def listen(self, subscription: PubSub) -> None:
        """Apply the other replicas' messages until the connection fails.

        A replica also receives its own heartbeats, so silence means that the connection is dead.
        """
        clock = self._quotas.clock
        heard_at = clock.now()
        while clock.now() - heard_at < _SILENCE_SECONDS:
            if event := await subscription.get_message(True, timeout=_HEARTBEAT_SECONDS):
                heard_at = clock.now()
                with contextlib.suppress(msgspec.DecodeError):
                    self._apply(msgspec.json.decode(event["data"], type=_Message))
        raise TimeoutError

    def forget(self, silent_since: float = math.inf) -> None:
        """Drop the replicas last heard from before `silent_since`; by default, all of them."""
        for replica in [name for name, at in self._heard_at.items() if at < silent_since]:
            del self._heard_at[replica]
            self._processes.gone((self, replica))
            for quota in self._quotas.by_name.values():
                quota.running_elsewhere.pop(replica, None)

    def _on_change(self, quota: Quota) -> None:
        self._changed.add(quota)
        self._has_changes.set()

    async def _send(self, is_hello: bool = False) -> None:
        self._has_changes.clear()
        answers, self._newcomers = self._newcomers, []
        quotas = self._quotas.by_name.values() if is_hello or answers else self._changed
        changes, self._changed = list(map(self._change_of, quotas)), set()
        card, day = self._processes.announcement, self._quotas.book.today()
        message = _Message(card.id, card.address, card.signature, day, changes, is_hello, answers)
        await self._connection.client.publish(
            self._connection.channel, msgspec.json.encode(message)
        )

    def _change_of(self, quota: Quota) -> _Change:
        now, unpublished = (
            self._quotas.clock.now(),
            (quota.unpublished_requests, quota.unpublished_tokens),
        )
        quota.unpublished_requests = quota.unpublished_tokens = 0
        levels = quota.requests.level(now), quota.tokens.level(now)
        return _Change(quota.limits, *unpublished, quota.running, quota.own_tokens_today, levels)

    def _apply(self, message: _Message) -> None:
        replica, own = message.replica, self._processes.announcement.id
        now = self._quotas.clock.now()
        if replica == own:
            return
        self._heard_at[replica] = now
        card = ReplicaCard(id=replica, address=message.address, signature=message.signature)
        self._processes.heard_of((self, replica), card)
        if message.is_hello:
            self._newcomers.append(replica)
            self._has_changes.set()
        for change in message.changes:
            quota = self._quotas.find(change.limits)
            quota.running_elsewhere[replica] = change.running
            if change.limits.tokens_per_day:
                days = self._quotas.book.elsewhere.setdefault(change.limits.name, {})
                days[replica] = message.day, change.tokens_today
            taken = change.requests, change.tokens
            for bucket, amount, level in zip(
                (quota.requests, quota.tokens), taken, change.levels, strict=True
            ):
                bucket.take(amount, now)
                if (message.is_hello or own in message.answers) and quota.limits == change.limits:
                    bucket.take(max(bucket.level(now) - level, 0), now)
