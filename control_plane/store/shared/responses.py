"""Stored responses in the store, with a copy in memory that serves while the store is down."""

import contextlib
import logging
import math
from collections.abc import Callable

import msgspec
from redis.exceptions import ResponseError

from control_plane.store.interface import Store
from control_plane.store.shared.connection import STORE_ERRORS, Connection

# Written in the place of a deleted response, so that no replica's copy brings it back.
_DELETED = b""
_MOST_PENDING = 100_000

log = logging.getLogger("tokenplane.store")


class SharedResponses:
    def __init__(self, connection: Connection, memory: Store, max_age: Callable[[], float]) -> None:
        self._connection, self._memory, self._max_age = connection, memory, max_age
        #: What the store has yet to be told, by owner and key: whether that is a deletion.
        self._pending: dict[tuple[str, str], bool] = {}

    async def put(self, owner: str, key: str, value: bytes) -> None:
        await self._memory.put(owner, key, value)
        await self._write_or_keep(owner, key, value)

    async def get(self, owner: str, key: str) -> bytes | None:
        if not self._connection.error and (owner, key) not in self._pending:
            with contextlib.suppress(*STORE_ERRORS):
                if isinstance(value := await self._connection.client.get(_name(owner, key)), bytes):
                    if value == _DELETED:
                        await self._memory.delete(owner, key)
                    return value or None
        return await self._memory.get(owner, key)

    async def delete(self, owner: str, key: str) -> bool:
        if was_there := await self.get(owner, key) is not None:
            await self._memory.delete(owner, key)
            await self._write_or_keep(owner, key, _DELETED)
        return was_there

    async def settle(self) -> None:
        for name, is_deletion in list(self._pending.items()):
            value = _DELETED if is_deletion else await self._memory.get(*name)
            if value is not None:
                await self._write(*name, value)
            if self._pending.get(name) == is_deletion:
                del self._pending[name]

    async def _write_or_keep(self, owner: str, key: str, value: bytes) -> None:
        if not self._connection.error and (owner, key) not in self._pending:
            with contextlib.suppress(*STORE_ERRORS):
                await self._write(owner, key, value)
                return
        self._pending[owner, key] = value == _DELETED
        if len(self._pending) > _MOST_PENDING:
            del self._pending[next(iter(self._pending))]

    async def _write(self, owner: str, key: str, value: bytes) -> None:
        try:
            await self._connection.client.set(
                _name(owner, key), value, ex=math.ceil(self._max_age())
            )
        except ResponseError as refusal:  # It is full, say, and still serves the limits.
            log.warning("the store refused a response, which stays in memory: %s", refusal)


def _name(owner: str, key: str) -> bytes:
    return b"tokenplane:response:" + msgspec.json.encode((owner, key))
