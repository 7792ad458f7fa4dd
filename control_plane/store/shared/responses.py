"""Stored responses in the shared store, with in-memory copies that serve during an outage.

A response that the store has not accepted yet is pending, and is written when the store recovers.
The copy of any other response is valid only for COPY_SECONDS after this replica last synchronized
with the store, because soon after that the other replicas stop waiting for this one to confirm a
deletion.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable

import msgspec
from redis.exceptions import OutOfMemoryError, ResponseError

from control_plane.store.memory import MemoryStore
from control_plane.store.shared.connection import STORE_ERRORS, Connection
from control_plane.store.tombstones import Name, Tombstones
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

#: Must be less than the time for which a silent replica stays known to the others.
COPY_SECONDS = 45.0
# Written in the place of a deleted response, so that a delayed write cannot bring it back.
_DELETED = b""
_MAX_PENDING = 100_000
_BATCH = 1000

log = logging.getLogger("tokenplane.store")


class SharedResponses:
    def __init__(
        self,
        connection: Connection,
        memory: MemoryStore,
        tombstones: Tombstones,
        max_age: Callable[[], float],
    ) -> None:
        self._connection, self._memory, self._max_age = connection, memory, max_age
        self._tombstones = tombstones
        #: The responses and deletions that the store has yet to accept, the oldest first.
        self._pending: dict[Name, None] = {}
        self._flushed_at = time.monotonic()

    async def put(self, owner: str, key: str, value: bytes) -> None:
        self._drop_stale_copies()
        await self._memory.put(owner, key, value)
        self._keep_pending(name := (owner, key))
        if self._connection.error:
            return
        try:
            await self._connection.client.set(_key(name), value, ex=self._ttl_seconds())
        except ResponseError as refusal:
            log.warning("the store refused a response, which will be written later: %s", refusal)
        except STORE_ERRORS:
            pass
        else:
            if name not in self._tombstones:  # Otherwise the write may have overtaken the deletion.
                self._pending.pop(name, None)

    async def get(self, owner: str, key: str) -> bytes | None:
        if self._connection.is_readable:
            with contextlib.suppress(*STORE_ERRORS):
                if isinstance(
                    value := await self._connection.client.get(_key((owner, key))), bytes
                ):
                    if value == _DELETED:
                        await self._memory.delete(owner, key)
                    return value or None
        self._drop_stale_copies()
        return await self._memory.get(owner, key)

    async def delete(self, owner: str, key: str) -> bool:
        """Raises Failure unless the store has no copy any more."""
        name, connection = (owner, key), self._connection
        was_in_memory = await self._memory.delete(owner, key)
        problem = connection.error
        if connection.is_readable:
            try:
                was_stored = bool(await connection.client.strlen(_key(name)))
                if was_stored:
                    self._tombstones.add(name, 0).is_unconfirmed = True
                if name in self._tombstones:
                    await self._write_tombstones([name])
            except STORE_ERRORS as failed:
                problem = str(failed) or "it does not answer"
            else:
                return was_stored or was_in_memory
        if name in self._tombstones:
            self._keep_pending(name)
        raise Failure(REASON_UNAVAILABLE, f"the store did not delete it: {problem}")

    async def restore_tombstones(self) -> None:
        """Rewrite all tombstones, since the store may have restarted from an older snapshot."""
        names = list(self._tombstones)
        for start in range(0, len(names), _BATCH):
            await self._write_tombstones(names[start : start + _BATCH])

    async def flush(self) -> None:
        """Write the pending responses and tombstones. Raises one of STORE_ERRORS."""
        self._drop_stale_copies()
        self._flushed_at = time.monotonic()
        for name in list(self._pending):
            if (value := await self._memory.get(*name)) is not None:
                try:
                    await self._connection.client.set(
                        _key(name), value, ex=self._ttl_seconds(), nx=True
                    )
                except OutOfMemoryError:  # The store still serves reads, deletions and limits.
                    return
            if name in self._tombstones:
                await self._write_tombstones([name])
            self._pending.pop(name, None)

    async def _write_tombstones(self, names: list[Name]) -> None:
        """A store that is full refuses SET, so remove the values first, which is enough."""
        client, keys = self._connection.client, list(map(_key, names))
        await client.delete(*keys)
        with contextlib.suppress(OutOfMemoryError):
            async with client.pipeline(transaction=False) as pipeline:
                for key in keys:
                    pipeline.set(key, _DELETED, ex=self._ttl_seconds())
                await pipeline.execute()

    def _keep_pending(self, name: Name) -> None:
        self._pending[name] = None
        if len(self._pending) > _MAX_PENDING:
            del self._pending[next(iter(self._pending))]

    def _drop_stale_copies(self) -> None:
        if (now := time.monotonic()) - self._flushed_at > COPY_SECONDS:
            self._memory.keep_only(self._pending)
            self._flushed_at = now

    def _ttl_seconds(self) -> int:
        return math.ceil(self._max_age())


def _key(name: Name) -> bytes:
    return b"tokenplane:response:" + msgspec.json.encode(name)
