"""Limits over several replicas. Each counts by itself, and tells the others what it has taken.

They talk through a channel of the store, and no request waits for that. So the replicas can
overshoot a limit by the requests that arrive while a message is on its way.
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

_GATHER_SECONDS, _BEAT_SECONDS = 0.02, 1.0
# A replica that has been silent for so long has no requests any more.
_SILENCE_SECONDS = 4.0


class _Change(msgspec.Struct):
    limits: Limits
    #: Taken since the last message.
    requests: int
    tokens: int
    running: int
    tokens_today: int
    #: What is left in its buckets of requests and of tokens.
    levels: tuple[float, float]


class _Message(msgspec.Struct):
    replica: str
    address: str
    signature: bytes
    day: int
    changes: list[_Change]
    #: It has just connected, and asks for everything.
    is_hello: bool = False
    #: The replicas that are to take over the levels. A hello's are for all.
    answers: list[str] = []


class SharedLimits:
    def __init__(self, connection: Connection, quotas: Quotas, processes: Processes) -> None:
        self._connection, self._quotas, self._processes = connection, quotas, processes
        self._changed: set[Quota] = set()
        self._newcomers: list[str] = []
        self._has_news = asyncio.Event()
        self._heard_at: dict[str, float] = {}
        quotas.on_change = self._note_change

    async def tell(self) -> None:
        """Runs while the store works. What was taken during an outage is told as levels."""
        for quota in self._quotas.by_name.values():
            quota.untold_requests = quota.untold_tokens = 0
        await self._send(is_hello=True)
        clock, beat_at = self._quotas.clock, 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _BEAT_SECONDS)
            if clock.now() - beat_at >= _BEAT_SECONDS:
                beat_at = clock.now()
                self._changed.update(x for x in self._quotas.by_name.values() if x.running)
                self.forget(beat_at - _SILENCE_SECONDS)
            await self._send()
            await asyncio.sleep(_GATHER_SECONDS)

    async def listen(self, subscription: PubSub) -> None:
        """This replica hears its own beats, so silence means that the connection is dead."""
        clock = self._quotas.clock
        heard_at = clock.now()
        while clock.now() - heard_at < _SILENCE_SECONDS:
            if event := await subscription.get_message(True, timeout=_BEAT_SECONDS):
                heard_at = clock.now()
                with contextlib.suppress(msgspec.DecodeError):
                    self._take(msgspec.json.decode(event["data"], type=_Message))
        raise TimeoutError

    def forget(self, silent_since: float = math.inf) -> None:
        for replica in [name for name, at in self._heard_at.items() if at < silent_since]:
            del self._heard_at[replica]
            self._processes.gone((self, replica))
            for quota in self._quotas.by_name.values():
                quota.running_elsewhere.pop(replica, None)

    def _note_change(self, quota: Quota) -> None:
        self._changed.add(quota)
        self._has_news.set()

    async def _send(self, is_hello: bool = False) -> None:
        self._has_news.clear()
        answers, self._newcomers = self._newcomers, []
        quotas = self._quotas.by_name.values() if is_hello or answers else self._changed
        changes, self._changed = list(map(self._change_of, quotas)), set()
        card, day = self._processes.card, self._quotas.book.today()
        message = _Message(card.id, card.address, card.signature, day, changes, is_hello, answers)
        await self._connection.client.publish(
            self._connection.channel, msgspec.json.encode(message)
        )

    def _change_of(self, quota: Quota) -> _Change:
        now, untold = self._quotas.clock.now(), (quota.untold_requests, quota.untold_tokens)
        quota.untold_requests = quota.untold_tokens = 0
        levels = quota.requests.level(now), quota.tokens.level(now)
        return _Change(quota.limits, *untold, quota.running, quota.own_tokens_today, levels)

    def _take(self, message: _Message) -> None:
        replica, own, now = message.replica, self._processes.card.id, self._quotas.clock.now()
        if replica == own:
            return
        self._heard_at[replica] = now
        card = ReplicaCard(id=replica, address=message.address, signature=message.signature)
        self._processes.heard_of((self, replica), card)
        if message.is_hello:
            self._newcomers.append(replica)
            self._has_news.set()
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
