"""Optimistic transactions on one table of the store."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from control_plane.store.backends.backend import Value
from control_plane.store.store import Table

Result = TypeVar("Result")


class Transaction:
    """Collects changes, which are committed only if nothing that was read has changed."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.read: dict[str, bytes | None] = {}
        self.changes: dict[str, Value | int | None] = {}

    async def load(self, keys: Iterable[str]) -> None:
        """Read `keys` in one round trip, for later calls of `get` and `count`."""
        if missing := [key for key in keys if key not in self.read]:
            self.read.update(zip(missing, await self._table.get_many(missing), strict=True))

    def get(self, key: str) -> bytes | None:
        if key not in self.changes:
            return self.read[key]
        return change.data if isinstance(change := self.changes[key], Value) else None

    def count(self, key: str) -> int:
        return int(self.read[key] or 0) + self.added(key)

    def added(self, key: str) -> int:
        return change if isinstance(change := self.changes.get(key), int) else 0

    def add(self, key: str, amount: int) -> None:
        """Add to a counter. Unless it was loaded, this conflicts with no other transaction."""
        self.changes[key] = self.added(key) + amount


async def transact(table: Table, body: Callable[[Transaction], Awaitable[Result]]) -> Result:
    """Run `body` until its changes are committed without a conflict."""
    while True:
        result = await body(transaction := Transaction(table))
        if not transaction.changes or await table.commit(transaction.changes, transaction.read):
            return result
