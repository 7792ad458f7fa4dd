"""Usage by day in the store.

Each replica writes its own totals under its own id, so writing them again does no harm. That is how
they are settled after an outage, and put back if the store has lost them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from control_plane.store.shared.connection import Connection
from control_plane.teams.usage import DAY_SECONDS, MOST_DAYS, Payer, UsageBook, name_of, row_of
from tokenplane.v1.usage_pb2 import TeamUsage

_BATCH = 1000
_read_field = msgspec.json.Decoder(tuple[str, str, str]).decode
_read_counts = msgspec.json.Decoder(tuple[int, int, int, int]).decode


class SharedUsage:
    def __init__(self, connection: Connection, book: UsageBook, replica: str) -> None:
        self._client, self._book, self._replica = connection.client, book, replica
        self.unsettled = book.unsettled = set[tuple[int, Payer]]()

    def unsettle_all(self) -> None:
        self.unsettled.update((day, x) for day, rows in self._book.days.items() for x in rows)

    async def settle(self) -> None:
        for _ in range(0, len(self.unsettled), _BATCH):
            batch = [self.unsettled.pop() for _ in range(min(len(self.unsettled), _BATCH))]
            writes = self._client.pipeline(transaction=False)
            for day, payer in batch:
                if counts := self._book.days.get(day, {}).get(payer):
                    field = msgspec.json.encode((self._replica, *payer)).decode()
                    writes.hset(_key_of(day), field, msgspec.json.encode(counts).decode())
            for day in {day for day, _ in batch}:
                writes.expire(_key_of(day), MOST_DAYS * DAY_SECONDS)
            try:
                await writes.execute()
            except BaseException:
                self.unsettled.update(batch)
                raise

    async def learn_today(self) -> None:
        """Count the other replicas' tokens against the day's limits, also if they are gone."""
        today, tokens = self._book.today(), Counter[tuple[str, str]]()
        for _, replica, (team, _), counts in await self._read(range(today, today + 1)):
            if replica != self._replica:
                tokens[team, replica] += counts[1] + counts[3]
        for (team, replica), count in tokens.items():
            known = self._book.elsewhere.setdefault(team, {})
            known[replica] = max(known.get(replica, (0, 0)), (today, count))

    async def rows(self, days: range) -> list[TeamUsage]:
        """One for each replica that has any."""
        await self.settle()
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
            continue  # Someone has edited it by hand.
        if min(counts) >= 0:
            yield replica, (team, model), counts


def _key_of(day: int) -> str:
    return f"tokenplane:usage:{name_of(day)}"
