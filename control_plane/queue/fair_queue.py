"""Weighted fair queueing with priority classes: the order in which waiting requests are served.

1. Higher classes go first. Once a request of a lower class has waited for `aging` seconds, that
   class gets every other turn.
2. Within a class, the team with the lowest cost served so far goes first.
3. Within a team, the lowest `Rank` goes first. The wait list chooses the ranks.

Requests that the same targets could take have the same *shape*. If one of them cannot be placed,
none can, so `serve` skips the rest of that shape and carries on with the others. That avoids both
head-of-line blocking and a scan of the whole queue.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from control_plane.admission.facts import Tenant

Item = TypeVar("Item")
Rank = tuple[int, float]


class Lane(NamedTuple):
    priority: int
    team: str
    shape: Hashable


@dataclass(order=True, slots=True)
class _Entry(Generic[Item]):
    rank: Rank
    order: int
    item: Item | None = field(compare=False)
    lane: Lane = field(compare=False)
    since: float = field(compare=False)
    cost: float = field(compare=False)


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        #: Each tenant's items, oldest first.
        self.tenants: dict[Tenant, dict[Item, None]] = {}
        self._entries: dict[Item, _Entry[Item]] = {}
        #: A heap per lane. A removed entry stays, without its item, until it reaches the top.
        self._lanes: dict[Lane, list[_Entry[Item]]] = {}
        self._removed = 0
        self._order = itertools.count()
        #: The cost served to each tenant, and each class's virtual time: that of the tenant served
        #: last. A tenant that begins to wait starts there, so being idle earns it no credit.
        self._served: dict[Tenant, float] = {}
        self._virtual_time: dict[int, float] = {}
        self._aged_went_last = False

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, item: Item, lane: Lane, rank: Rank, since: float, cost: float) -> None:
        """`since` is the time from which the item ages."""
        entry = _Entry(rank, next(self._order), item, lane, since, cost)
        self._entries[item] = entry
        heapq.heappush(self._lanes.setdefault(lane, []), entry)
        tenant, virtual_time = lane[:2], self._virtual_time.get(lane.priority, 0)
        self._served[tenant] = max(self._served.get(tenant, 0), virtual_time)
        self.tenants.setdefault(tenant, {})[item] = None

    def rerank(self, item: Item, rank: Rank) -> None:
        entry = self._entries[item]
        self.remove(item)
        self.add(item, entry.lane, rank, entry.since, entry.cost)

    def remove(self, item: Item) -> None:
        entry = self._entries.pop(item)
        entry.item, tenant = None, entry.lane[:2]
        del self.tenants[tenant][item]
        if not self.tenants[tenant]:
            del self.tenants[tenant]
        self._removed += 1
        heap = self._lanes[entry.lane]
        while heap and heap[0].item is None:
            heapq.heappop(heap)
            self._removed -= 1
        if not heap:
            del self._lanes[entry.lane]
        if not self._entries:
            self._served.clear()
            self._virtual_time.clear()
        elif self._removed > 2 * len(self._entries) + 64:
            self._rebuild(list(self._entries.values()))

    def reshape(self, shape_of: Callable[[Item], Hashable]) -> None:
        """Recompute all shapes, after a change to the fleet that affects them."""
        for item, entry in self._entries.items():
            entry.lane = entry.lane._replace(shape=shape_of(item))
        self._rebuild(self._entries.values())

    def serve(self, now: float, aging: float, take: Callable[[Item], bool]) -> None:
        """Offer items to `take` in order, until it has declined one of each shape.

        `take` must remove the item that it accepts, and may add and remove others.
        """
        declined: set[Hashable] = set()
        while heads := [h[0] for lane, h in self._lanes.items() if lane.shape not in declined]:
            priority = top = max(head.lane.priority for head in heads)
            oldest = min(heads, key=lambda head: head.since)
            if now - oldest.since >= aging and not self._aged_went_last:
                priority = oldest.lane.priority
            head = min(
                (head for head in heads if head.lane.priority == priority),
                key=lambda head: (self._served[head.lane[:2]], head),
            )
            assert head.item is not None
            tenant, served = head.lane[:2], self._served[head.lane[:2]]
            if not take(head.item):
                declined.add(head.lane.shape)
            elif self._entries:
                self._aged_went_last = priority != top
                self._virtual_time[priority], self._served[tenant] = served, served + head.cost

    def _rebuild(self, entries: Iterable[_Entry[Item]]) -> None:
        self._lanes, self._removed = {}, 0
        for entry in entries:
            heapq.heappush(self._lanes.setdefault(entry.lane, []), entry)


def victim_for(newcomer: Tenant, *queues: FairQueue[Item]) -> Item | None:
    """The item to evict for a newcomer when the queues are full, if any.

    The victim is the newest item of the team that has the most items in the lowest class. That
    class must be below the newcomer's, or the team must still have as many items afterwards.
    """
    counts = Counter[Tenant]()
    for queue in queues:
        counts.update({tenant: len(items) for tenant, items in queue.tenants.items()})
    tenant = min(counts, key=lambda each: (each[0], -counts[each]), default=newcomer)
    if (tenant[0], -counts[tenant]) >= (newcomer[0], -counts[newcomer] - 1):
        return None
    return next(next(reversed(each.tenants[tenant])) for each in queues if tenant in each.tenants)
