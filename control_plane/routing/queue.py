"""The order in which waiting requests get their turn.

1. Resumptions, then the classes from high to low. Once a lower class has waited for `patience`,
   it gets every other turn.
2. Within a class, the team that has been served the fewest tokens for its weight.
3. Within a team, short prefills first. A long one is overtaken only for a bounded time. In an
   overload it is the newest first (`overload.py`).
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
#: A class and a team.
Share = tuple[int, str]
#: Within a lane the lowest goes first.
Due = tuple[int, float]


class Lane(NamedTuple):
    priority: int
    team: str
    #: Equal for requests that the same engines could take: if one of them must wait, all must.
    fit: Hashable


@dataclass(order=True, slots=True)
class _Entry(Generic[Item]):
    due: Due
    order: int
    item: Item | None = field(compare=False)
    lane: Lane = field(compare=False)
    since: float = field(compare=False)
    tokens: float = field(compare=False)


class Queue(Generic[Item]):
    def __init__(self) -> None:
        self._entries: dict[Item, _Entry[Item]] = {}
        #: Heaps. A removed entry stays, without its item, until it comes to the top.
        self._lanes: dict[Lane, list[_Entry[Item]]] = {}
        self._removed = 0
        self._order = itertools.count()
        #: Tokens served, by class and team. A team that begins to wait starts at its class's
        #: `_level`, the count of the team served last, so that being idle saves up no credit.
        self._served: dict[Share, float] = {}
        self._level: dict[int, float] = {}
        self._aged_went_last = False
        #: The items of each class and team, oldest first.
        self.shares: dict[Share, dict[Item, None]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, item: Item, lane: Lane, due: Due, since: float, tokens: float) -> None:
        entry = _Entry(due, next(self._order), item, lane, since, tokens)
        self._entries[item] = entry
        heapq.heappush(self._lanes.setdefault(lane, []), entry)
        share, level = lane[:2], self._level.get(lane.priority, 0)
        self._served[share] = max(self._served.get(share, 0), level)
        self.shares.setdefault(share, {})[item] = None

    def move(self, item: Item, due: Due) -> None:
        entry = self._entries[item]
        self.remove(item)
        self.add(item, entry.lane, due, entry.since, entry.tokens)

    def remove(self, item: Item) -> None:
        entry = self._entries.pop(item)
        entry.item, share = None, entry.lane[:2]
        del self.shares[share][item]
        if not self.shares[share]:
            del self.shares[share]
        self._removed += 1
        heap = self._lanes[entry.lane]
        while heap and heap[0].item is None:
            heapq.heappop(heap)
            self._removed -= 1
        if not heap:
            del self._lanes[entry.lane]
        if not self._entries:
            self._served.clear()
            self._level.clear()
        elif self._removed > 2 * len(self._entries) + 64:
            self._rebuild(list(self._entries.values()))

    def refit(self, fit_of: Callable[[Item], Hashable]) -> None:
        """The fleet has changed in a way that tells more requests apart, or fewer."""
        for item, entry in self._entries.items():
            entry.lane = entry.lane._replace(fit=fit_of(item))
        self._rebuild(self._entries.values())

    def serve(self, now: float, patience: float, place: Callable[[Item], bool]) -> None:
        """Offer requests to `place` in turn, until it has refused each fit.

        `place` removes the item that it takes, and may add and remove others.
        """
        refused: set[Hashable] = set()
        while heads := [heap[0] for lane, heap in self._lanes.items() if lane.fit not in refused]:
            priority = top = max(head.lane.priority for head in heads)
            oldest = min(heads, key=lambda head: head.since)
            if now - oldest.since >= patience and not self._aged_went_last:
                priority = oldest.lane.priority
            head = min(
                (head for head in heads if head.lane.priority == priority),
                key=lambda head: (self._served[head.lane[:2]], head),
            )
            assert head.item is not None
            share, served = head.lane[:2], self._served[head.lane[:2]]
            if not place(head.item):
                refused.add(head.lane.fit)
            elif self._entries:
                self._aged_went_last = priority != top
                self._level[priority], self._served[share] = served, served + head.tokens

    def _rebuild(self, entries: Iterable[_Entry[Item]]) -> None:
        self._lanes, self._removed = {}, 0
        for entry in entries:
            heapq.heappush(self._lanes.setdefault(entry.lane, []), entry)


def to_give_way(newcomer: Share, *queues: Queue[Item]) -> Item | None:
    """Whose place a newcomer gets when all are taken.

    It is the newest of the team that has the most waiting in the lowest class, if that class is
    below the newcomer's, or if that team would still have as many.
    """
    counts = Counter[Share]()
    for queue in queues:
        counts.update({share: len(items) for share, items in queue.shares.items()})
    share = min(counts, key=lambda each: (each[0], -counts[each]), default=newcomer)
    if (share[0], -counts[share]) >= (newcomer[0], -counts[newcomer] - 1):
        return None
    return next(next(reversed(each.shares[share])) for each in queues if share in each.shares)
