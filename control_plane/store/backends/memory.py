"""The backend for `--store memory`, whose tables end with the process."""

import asyncio
import bisect
import math
import time
from collections import defaultdict
from collections.abc import Sequence

from control_plane.store.backends.backend import Backend, Commit, Range, notify

_SWEEP_SECONDS = 60.0


class _Table:
    def __init__(self) -> None:
        #: Each key's value and expiry time.
        self.rows: dict[str, tuple[bytes, float]] = {}
        self.sorted_keys: list[str] = []

    def get(self, key: str) -> bytes | None:
        row = self.rows.get(key)
        return row[0] if row and row[1] > time.time() else None

    def set(self, key: str, value: bytes | None, expires_at: float) -> None:
        if value is not None:
            if key not in self.rows:
                bisect.insort(self.sorted_keys, key)
            self.rows[key] = value, expires_at
        elif self.rows.pop(key, None):
            del self.sorted_keys[bisect.bisect_left(self.sorted_keys, key)]

    def remove_expired(self) -> None:
        now = time.time()
        self.rows = {key: row for key, row in self.rows.items() if row[1] > now}
        self.sorted_keys = [key for key in self.sorted_keys if key in self.rows]


class MemoryBackend(Backend):
    kind = "memory"

    def __init__(self) -> None:
        super().__init__()
        self._tables = defaultdict[str, _Table](_Table)
        self._timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        self._sweep()
        notify(self.connect_listeners)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._tables[table].get, keys))

    async def commit(self, commit: Commit) -> bool:
        table = self._tables[commit.table]
        if any(table.get(key) != value for key, value in commit.expected.items()):
            return False
        expires_at = math.inf if commit.ttl is None else time.time() + commit.ttl
        for key, value in commit.changes.items():
            table.set(key, value, expires_at)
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

    def _sweep(self) -> None:
        for table in self._tables.values():
            table.remove_expired()
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
