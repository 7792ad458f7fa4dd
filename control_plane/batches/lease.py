"""The lease on a batch, through which all of its progress is written.

Each write is a compare-and-set on the batch's record, and atomically carries some results, the
positions of their lines and the new counts. So a line is either wholly recorded or not at all, and
a replica that was replaced while it was frozen can add nothing. That is why each custom_id appears
exactly once, whatever the clocks say. Time only decides when another replica may take over.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Self

from control_plane.batches.content import Changes
from control_plane.store.store import Table
from data_plane.contract.failure import Failure
from tokenplane.v1.batch_record_pb2 import BatchRecord

#: The holder writes at least this often.
RENEW_SECONDS = 1.0
#: Another replica takes over after it has seen no write for this long.
LEASE_SECONDS = 8.0


class LeaseLost(Exception):
    """The stored record is no longer this holder's. It must discard what it has not written."""


class Lease:
    def __init__(self, table: Table, key: str, stored: bytes) -> None:
        self._table, self._key = table, key
        self._adopt(stored)
        self._written_at = time.monotonic()

    @classmethod
    async def take(cls, table: Table, key: str, stored: bytes) -> Self | None:
        """Return None if the record is no longer `stored`. Raises Failure if the store does."""
        record = BatchRecord.FromString(stored)
        record.holder = secrets.token_hex(8)
        record.revision += 1
        new = record.SerializeToString()
        return cls(table, key, new) if await table.put({key: new}, expected={key: stored}) else None

    @property
    def is_current(self) -> bool:
        """False once another replica may have taken over."""
        return time.monotonic() - self._written_at < LEASE_SECONDS

    async def write(self, change: Callable[[BatchRecord], Changes | None]) -> None:
        """Apply `change` exactly once, waiting out a failure of the store. Raises LeaseLost.

        `change` edits a copy of the record, and returns other values to write. It is called again
        if a client has cancelled the batch meanwhile.
        """
        holder, revision = self.record.holder, self.record.revision
        while self.record.revision == revision:
            record = BatchRecord.FromString(self._stored)
            record.revision += 1
            changes = change(record) or {}
            changes[self._key] = new = record.SerializeToString()
            try:
                if await self._table.put(changes, expected={self._key: self._stored}):
                    self._adopt(new)
                    break
            except Failure:
                await asyncio.sleep(RENEW_SECONDS)
            # A write that failed may have been stored all the same. The revision tells.
            self._adopt(await self._read())
            if self.record.holder != holder or self.record.revision < revision:
                raise LeaseLost
        self._written_at = time.monotonic()

    async def _read(self) -> bytes:
        while True:
            try:
                return await self._table.get(self._key) or b""
            except Failure:
                await asyncio.sleep(RENEW_SECONDS)

    def _adopt(self, stored: bytes) -> None:
        self._stored = stored
        #: The record as last read or written.
        self.record = BatchRecord.FromString(stored)
