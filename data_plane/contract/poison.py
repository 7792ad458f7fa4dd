"""The table of poison requests that replicas and engines each keep, and exchange."""

from collections.abc import Callable, Iterable

from data_plane.contract.names import LONGEST_NAME
from tokenplane.v1.poison_pb2 import PoisonRequest

_MOST_ENTRIES, _MOST_ENGINES = 1000, 16
_OLDEST_SECONDS = 1e9


class PoisonTable:
    """Entries travel with their ages, since no two processes share a clock."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        #: By hash, each with the time at which it was made.
        self._entries: dict[str, tuple[float, PoisonRequest]] = {}

    def get(self, hash: str) -> PoisonRequest | None:
        if hash not in self._entries:
            return None
        made_at, entry = self._entries[hash]
        entry.age.FromNanoseconds(int((self._now() - made_at) * 1e9))
        return entry

    def entries(self) -> list[PoisonRequest]:
        return [entry for hash in self._entries if (entry := self.get(hash)) is not None]

    def merge(self, entries: Iterable[PoisonRequest]) -> list[PoisonRequest]:
        """Take in those that are news, and give them."""
        news = []
        for entry in entries:
            hash, known = entry.hash[:LONGEST_NAME], self._entries.get(entry.hash[:LONGEST_NAME])
            if known is not None and entry.version <= known[1].version:
                continue
            kept = PoisonRequest(
                hash=hash,
                model=entry.model[:LONGEST_NAME],
                engines=[name[:LONGEST_NAME] for name in entry.engines[:_MOST_ENGINES]],
                age=entry.age,
                cleared=entry.cleared,
                version=entry.version,
            )
            age = min(max(entry.age.ToNanoseconds() / 1e9, 0), _OLDEST_SECONDS)
            self._entries[hash] = self._now() - age, kept
            news.append(kept)
        while len(self._entries) > _MOST_ENTRIES:
            del self._entries[min(self._entries, key=lambda each: self._entries[each][0])]
        return [entry for entry in news if entry.hash in self._entries]
