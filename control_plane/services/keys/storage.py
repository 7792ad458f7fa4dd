"""Keeps the issued keys in the store's table "keys", and in the journal.

    key/ID/REVISION   one version of a key, as a `KeyRecord`
    name/NAME         the id of the key that was last issued with that name

A version's row is never changed, so a delayed write cannot undo a newer one. Any version that the
store lacks is written again: one from a replica with another store, one whose write failed, or all
of them after the store has lost its data.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from google.protobuf.message import DecodeError

from control_plane.services.keys.issued import IssuedKeys
from control_plane.services.keys.journal import Journal
from control_plane.store.store import PAGE, Store
from data_plane.access.callers import key_id
from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.runtime.state_folder import state_folder
from tokenplane.v1.key_pb2 import KeyRecord

log = logging.getLogger("tokenplane.access")

_VERSIONS = "key/"
_RETRY_SECONDS = 0.5


class KeyStorage:
    def __init__(self, issued: IssuedKeys, store: Store, access: Access) -> None:
        self._issued, self._store, self._access = issued, store, access
        self._table = store.table("keys")
        self._journal: Journal | None = None
        self._journal_lock = asyncio.Lock()
        self._journal_error = ""
        # The positions in `issued.log` up to which the store and the journal are complete.
        self._stored = self._journaled = 0
        # The rows that are known to be in the store, and those that remain to be read.
        self._rows: set[str] = set()
        self._unread: set[str] = set()
        self._connections, self._loaded_connections = 0, -1
        self._wake = asyncio.Event()
        self._table.watch(self._on_write)
        store.on_connect(self._on_connect)

    def has_unsaved(self, name: str) -> bool:
        """Whether the store lacks a version of a key with this name."""
        pending = self._issued.log[self._stored :]
        return any(x.name == name and _row_of(x) not in self._rows for x in pending)

    async def load(self) -> None:
        """Read the journal and the store, before the router accepts requests."""
        if self._store.is_durable:
            folder = state_folder(self._access.settings.state_dir)
            self._journal = Journal(self._store, folder)
            if self._journal.may_exist():
                self._access.require_keys()  # Keys were issued, even if none can be read now.
                try:
                    self._issued.merge(await asyncio.to_thread(self._journal.read))
                except OSError as problem:
                    log.warning("cannot read %s: %s", self._journal.path, problem.strerror)
                self._journaled = len(self._issued.log)
        with contextlib.suppress(Failure):
            await self._read()
        await self._write_journal()

    async def run(self) -> None:
        """Follow other replicas' writes and retry failed operations, until cancelled."""
        while True:
            self._wake.clear()
            with contextlib.suppress(Failure):
                await self._read()
            with contextlib.suppress(Failure):
                await self.save()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._wake.wait()

    async def create(self, record: KeyRecord) -> bool:
        """Store a new key, and then apply it. False if its name is taken. Raises Failure."""
        holder = await self._table.get(name := f"name/{record.name}")
        if holder is not None:
            previous = self._issued.get(holder.decode(errors="replace"))
            if previous is None or not previous.revoked:
                return False
        rows = {name: key_id(record.sha256).encode(), _row_of(record): record.SerializeToString()}
        if not await self._table.put(rows, expected={name: holder}):
            return False
        self._rows.add(_row_of(record))
        self._issued.merge([record])
        await self._write_journal()
        return True

    async def save(self) -> None:
        """Write the versions that the journal or the store lacks. Raises Failure."""
        await self._write_journal()
        end = len(self._issued.log)
        while (start := self._stored) < end:
            records = self._issued.log[start : min(start + PAGE, end)]
            rows = {
                row: x.SerializeToString() for x in records if (row := _row_of(x)) not in self._rows
            }
            if rows:
                await self._table.put(rows)
                self._rows.update(rows)
            if self._stored == start:  # Otherwise a reconnection or another call has moved it.
                self._stored += len(records)

    def _on_connect(self) -> None:
        self._connections += 1
        self._wake.set()

    def _on_write(self, rows: Sequence[str]) -> None:
        self._unread.update(row for row in rows if row.startswith(_VERSIONS))
        self._wake.set()

    async def _read(self) -> None:
        if (connections := self._connections) != self._loaded_connections:
            await self._compare()
            self._loaded_connections = connections
        self._unread = {row for row in self._unread if row not in self._rows}
        unread = list(self._unread)
        for start in range(0, len(unread), PAGE):
            rows = unread[start : start + PAGE]
            self._merge(rows, await self._table.get_many(rows))
            self._unread.difference_update(rows)

    async def _compare(self) -> None:
        """List the store's rows, to find what each side lacks."""
        rows: list[str] = []
        while page := await self._table.keys(_VERSIONS, after=rows[-1] if rows else ""):
            self._access.require_keys()
            rows += page
        known, stored = list(map(_row_of, self._issued.log)), set(rows)
        self._rows = stored.intersection(known)
        self._unread |= stored - self._rows
        self._stored = next((n for n, row in enumerate(known) if row not in stored), len(known))

    def _merge(self, rows: Sequence[str], values: Sequence[bytes | None]) -> None:
        records = []
        for row, data in zip(rows, values, strict=True):
            try:
                if data:
                    records.append(KeyRecord.FromString(data))
                    self._rows.add(row)
            except DecodeError:
                log.warning("the store's record %r of an API key is corrupt", row)
        self._issued.merge(records)

    async def _write_journal(self) -> None:
        async with self._journal_lock:
            if self._journal is None or not (records := self._issued.log[self._journaled :]):
                return
            try:
                await asyncio.to_thread(self._journal.append, records)
            except OSError as problem:
                if self._journal_error != (error := str(problem.strerror)):
                    self._journal_error = error
                    log.warning("cannot copy the API keys to %s: %s", self._journal.path, error)
            else:
                self._journaled += len(records)
                self._journal_error = ""


def _row_of(record: KeyRecord) -> str:
    return f"{_VERSIONS}{key_id(record.sha256)}/{record.revision}"
