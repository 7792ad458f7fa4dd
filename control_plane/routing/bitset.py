"""Sets of targets as bitsets.

Each target (an engine, or one of its data-parallel ranks) has a number, which is its bit. Union,
intersection and membership take a few machine words even for a thousand targets, so a placement
never has to scan the fleet.
"""

from bisect import bisect_left
from collections.abc import Callable

TargetSet = int


def numbers_after(members: TargetSet, after: int, limit: int) -> list[int]:
    """Up to `limit` members' numbers, starting after the number `after` and wrapping around."""
    numbers: list[int] = []
    ahead = members >> after + 1 << after + 1
    for rest in ahead, members ^ ahead:
        while rest and limit:
            lowest = rest & -rest
            numbers.append(lowest.bit_length() - 1)
            rest ^= lowest
            limit -= 1
    return numbers


def nth(members: TargetSet, position: int) -> int:
    """The number of the member that has `position` members below it."""
    return bisect_left(
        range(members.bit_length()),
        position + 1,
        key=lambda number: (members & (2 << number) - 1).bit_count(),
    )


class BitSlicedCounts:
    """One count per target, stored so that the minimum or sum over any set needs no scan.

    Slice `i` is the set of targets whose count has binary digit `i` set.
    """

    def __init__(self, count_of: Callable[[int], int], members: TargetSet) -> None:
        self._count_of = count_of
        self._counts: dict[int, int] = {}
        self._slices: list[TargetSet] = []
        #: The targets whose count must be read again before the next query.
        self.stale = members

    def least(self, members: TargetSet) -> TargetSet:
        """The members that share the lowest count."""
        self._refresh()
        for slice in reversed(self._slices):
            members = members & ~slice or members
        return members

    def at_least(self, members: TargetSet, count: int) -> TargetSet:
        self._refresh()
        if count >> len(self._slices):
            return 0
        enough = members
        for at, slice in enumerate(self._slices):
            enough = enough & slice if count >> at & 1 else enough | slice
        return enough & members

    def total(self, members: TargetSet) -> int:
        self._refresh()
        return sum((members & slice).bit_count() << at for at, slice in enumerate(self._slices))

    def _refresh(self) -> None:
        for number in numbers_after(self.stale, -1, self.stale.bit_count()):
            count = self._count_of(number)
            flipped, self._counts[number] = count ^ self._counts.get(number, 0), count
            self._slices += [0] * (count.bit_length() - len(self._slices))
            for at in range(flipped.bit_length()):
                if flipped >> at & 1:
                    self._slices[at] ^= 1 << number
        self.stale = 0
