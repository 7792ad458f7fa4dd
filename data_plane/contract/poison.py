"""The table of poison requests (those that crash engines), shared by replicas and engines.

Each process keeps a copy and exchanges entries with its peers. For each request hash, the entry
with the highest version wins.
"""

from collections.abc import Callable, Iterable

from data_plane.contract.names import MAX_NAME_CHARACTERS
from tokenplane.v1.poison_pb2 import PoisonRequest

_MAX_ENTRIES, _MAX_ENGINES = 1000, 16
_MAX_AGE_SECONDS = 1e9


class PoisonTable:
    """A bounded table. Entries carry an age, not a timestamp, since clocks are not synchronized."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # Keyed by request hash: the entry's creation time, and the entry.
        self._entries: dict[str, tuple[float, PoisonRequest]] = {}

    def get(self, hash: str) -> PoisonRequest | None:
        if hash not in self._entries:
            return None
        created_at, entry = self._entries[hash]
        entry.age.FromNanoseconds(int((self._now() - created_at) * 1e9))
        return entry

    def entries(self) -> list[PoisonRequest]:
        return [entry for hash in self._entries if (entry := self.get(hash)) is not None]

    def merge(self, entries: Iterable[PoisonRequest]) -> list[PoisonRequest]:
        """Merge the entries that are new or have a higher version, and return those."""
        updated = []
        for entry in entries:
            hash, known = (
                entry.hash[:MAX_NAME_CHARACTERS],
                self._entries.get(entry.hash[:MAX_NAME_CHARACTERS]),
            )
            if known is not None and entry.version <= known[1].version:
                continue
            kept = PoisonRequest(
                hash=hash,
                model=entry.model[:MAX_NAME_CHARACTERS],
                engines=[name[:MAX_NAME_CHARACTERS] for name in entry.engines[:_MAX_ENGINES]],
                age=entry.age,
                cleared=entry.cleared,
                version=entry.version,
            )
            age = min(max(entry.age.ToNanoseconds() / 1e9, 0), _MAX_AGE_SECONDS)
            self._entries[hash] = self._now() - age, kept
            updated.append(kept)
        while len(self._entries) > _MAX_ENTRIES:
            del self._entries[min(self._entries, key=lambda each: self._entries[each][0])]
        return [entry for entry in updated if entry.hash in self._entries]
