"""Daily usage in the shared store.

Each replica writes its own running totals under its own id, so writes are idempotent. After an
outage, or if the store has lost its data, a replica simply writes its totals again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from control_plane.store.shared.connection import Connection
from control_plane.teams.usage import DAY_SECONDS, MAX_DAYS, Payer, UsageBook, name_of, row_of
from tokenplane.v1.usage_pb2 import TeamUsage

_BATCH = 1000
_read_field = msgspec.json.Decoder(tuple[str, str, str]).decode
_read_counts = msgspec.json.Decoder(tuple[int, int, int, int]).decode


class SharedUsage:
    def __init__(self, connection: Connection, book: UsageBook, replica: str) -> None:
        self._client, self._book, self._replica = connection.client, book, replica
        self.dirty = book.dirty = set[tuple[int, Payer]]()

    def mark_all_dirty(self) -> None:
        self.dirty.update((day, x) for day, rows in self._book.days.items() for x in rows)

    async def flush(self) -> None:
        """Write the rows that have changed. If that fails, they stay dirty."""
        for _ in range(0, len(self.dirty), _BATCH):
            batch = [self.dirty.pop() for _ in range(min(len(self.dirty), _BATCH))]
            writes = self._client.pipeline(transaction=False)
            for day, payer in batch:
                if counts := self._book.days.get(day, {}).get(payer):
                    field = msgspec.json.encode((self._replica, *payer)).decode()
                    writes.hset(_key_of(day), field, msgspec.json.encode(counts).decode())
            for day in {day for day, _ in batch}:
                writes.expire(_key_of(day), MAX_DAYS * DAY_SECONDS)
            try:
                await writes.execute()
            except BaseException:
                self.dirty.update(batch)
                raise

    async def load_today(self) -> None:
        """Count other replicas' tokens, even stopped ones', against today's limits."""
        today, tokens = self._book.today(), Counter[tuple[str, str]]()
        for _, replica, (team, _), counts in await self._read(range(today, today + 1)):
            if replica != self._replica:
                tokens[team, replica] += counts[1] + counts[3]
        for (team, replica), count in tokens.items():
            known = self._book.elsewhere.setdefault(team, {})
            known[replica] = max(known.get(replica, (0, 0)), (today, count))

    async def rows(self, days: range) -> list[TeamUsage]:
        """The usage in `days`, with a separate row for each replica."""
        await self.flush()
        return [
            row_of(day, payer, list(counts)) for day, _, payer, counts in await self._read(days)
        ]

    async def _read(self, days: range) -> list[tuple[int, str, Payer, tuple[int, ...]]]:
        reads = self._client.pipeline(transaction=False)
        for day in days:
            reads.hgetall(_key_of(day))
        hashes = zip(days, await reads.execute(), strict=True)
        return [(day, *row) for day, fields in hashes for row in _rows_in(fields)]


def _rows_in(fields: Mapping[bytes, bytes]) -> Iterator[tuple[str, Payer, tuple[int, ...]]]:
    for field, value in fields.items():
        try:
            (replica, team, model), counts = _read_field(field), _read_counts(value)
        except msgspec.DecodeError:
            continue  # Skip an entry that was edited by hand.
        if min(counts) >= 0:
            yield replica, (team, model), counts


def _key_of(day: int) -> str:
    return f"tokenplane:usage:{name_of(day)}"
