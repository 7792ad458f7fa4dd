"""Tombstones of deleted responses. A tombstone takes precedence over any copy found later."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from data_plane.runtime.clock import Clock

#: A stored response's owner and id.
Name = tuple[str, str]

_MAX_TOMBSTONES = 200_000


@dataclass(slots=True)
class Deletion:
    deleted_at: float
    #: The response's `StoredResponse.copied_at`.
    copied_at: float
    #: Set if a DELETE removed the response but then failed to confirm that on all replicas. A retry
    #: of that DELETE must succeed, and not return 404.
    is_unconfirmed: bool = False


class Tombstones:
    """Keeps each tombstone until all copies of its response have expired, up to a limit."""

    def __init__(self, clock: Clock, max_age: Callable[[], float]) -> None:
        self._clock, self._max_age = clock, max_age
        self._deletions: OrderedDict[Name, Deletion] = OrderedDict()

    def __contains__(self, name: Name) -> bool:
        return name in self._deletions

    def __iter__(self) -> Iterator[Name]:
        """Iterate over a snapshot, so that the caller may await."""
        self._trim()
        return iter(list(self._deletions))

    def get(self, name: Name) -> Deletion | None:
        return self._deletions.get(name)

    def add(self, name: Name, copied_at: float) -> Deletion:
        deletion = self._deletions.setdefault(name, Deletion(self._clock.now(), copied_at))
        self._trim()
        return deletion

    def _trim(self) -> None:
        expired, deletions = self._clock.now() - self._max_age(), self._deletions
        while deletions and (
            len(deletions) > _MAX_TOMBSTONES or next(iter(deletions.values())).deleted_at < expired
        ):
            deletions.popitem(last=False)
