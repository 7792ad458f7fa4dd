"""The backend for `--store memory`, whose tables end with the process."""

import asyncio
import bisect
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from control_plane.store.backends.backend import Backend, Commit, Range, Value, counted, notify

_SWEEP_SECONDS, _SWEEP_KEYS = 10.0, 2000


class _Table:
    def __init__(self) -> None:
        #: Each key's value and expiry time.
        self.rows: dict[str, tuple[bytes, float]] = {}
        self.sorted_keys: list[str] = []

    def get(self, key: str) -> bytes | None:
        row = self.rows.get(key)
        return row[0] if row and row[1] > time.time() else None

    def set(self, key: str, value: Value | None) -> None:
        if value is not None:
            if key not in self.rows:
                bisect.insort(self.sorted_keys, key)
            self.rows[key] = value.data, math.inf if value.ttl is None else time.time() + value.ttl
        elif self.rows.pop(key, None):
            del self.sorted_keys[bisect.bisect_left(self.sorted_keys, key)]

    async def remove_expired(self) -> None:
        for start in reversed(range(0, len(self.sorted_keys), _SWEEP_KEYS)):
            for key in self.sorted_keys[start : start + _SWEEP_KEYS]:
                if self.get(key) is None:
                    self.set(key, None)
            await asyncio.sleep(0)


class MemoryBackend(Backend):
    kind = "memory"

    def __init__(self) -> None:
        super().__init__()
        self._tables = defaultdict[str, _Table](_Table)
        self._sweeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep())
        notify(self.connect_listeners)

    async def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None

    async def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._tables[table].get, keys))

    async def commit(self, commit: Commit) -> bool:
        table = self._tables[commit.table]
        if any(table.get(key) != value for key, value in commit.expected.items()):
            return False
        for key, value in commit.changes.items():
            table.set(key, counted(table.get(key), value) if isinstance(value, int) else value)
        notify(self.watchers.get(commit.table, ()), list(commit.changes))
        return True

    async def keys(self, span: Range) -> list[str]:
        table, found = self._tables[span.table], list[str]()
        keys = table.sorted_keys
        places = range(bisect.bisect_left(keys, span.start), bisect.bisect_left(keys, span.stop))
        for place in reversed(places) if span.reverse else places:
            if len(found) == span.limit:
                break
            if table.get(keys[place]) is not None:
                found.append(keys[place])
        return found

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for table in list(self._tables.values()):
                await table.remove_expired()
