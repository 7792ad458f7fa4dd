"""Sets of engines as the bits of an integer.

Each engine has a number, and so a bit; one with several data-parallel ranks has one for each.
Joining, cutting and testing such sets takes a few machine words even for a thousand engines, which
is why no decision has to scan the fleet.
"""

from bisect import bisect_left
from collections.abc import Callable

Members = int


def in_turn(members: Members, after: int, most: int) -> list[int]:
    """Up to `most` numbers of members, going round from the one that follows `after`."""
    numbers: list[int] = []
    ahead = members >> after + 1 << after + 1
    for rest in ahead, members ^ ahead:
        while rest and most:
            lowest = rest & -rest
            numbers.append(lowest.bit_length() - 1)
            rest ^= lowest
            most -= 1
    return numbers


def nth(members: Members, position: int) -> int:
    """The number of the member that has `position` members below it."""
    return bisect_left(
        range(members.bit_length()),
        position + 1,
        key=lambda number: (members & (2 << number) - 1).bit_count(),
    )


class Tally:
    """A count for each engine, from which the least or the sum of any set is read without a scan.

    For each binary digit it keeps the set of engines whose count has that digit.
    """

    def __init__(self, count_of: Callable[[int], int], members: Members) -> None:
        self._count_of = count_of
        self._counts: dict[int, int] = {}
        self._digits: list[Members] = []
        #: The engines whose count must be read again.
        self.stale = members

    def least(self, members: Members) -> Members:
        """Those that share the lowest count."""
        self._catch_up()
        for digit in reversed(self._digits):
            members = members & ~digit or members
        return members

    def at_least(self, members: Members, count: int) -> Members:
        self._catch_up()
        if count >> len(self._digits):
            return 0
        enough = members
        for at, digit in enumerate(self._digits):
            enough = enough & digit if count >> at & 1 else enough | digit
        return enough & members

    def total(self, members: Members) -> int:
        self._catch_up()
        return sum((members & digit).bit_count() << at for at, digit in enumerate(self._digits))

    def _catch_up(self) -> None:
        for number in in_turn(self.stale, -1, self.stale.bit_count()):
            count = self._count_of(number)
            flipped, self._counts[number] = count ^ self._counts.get(number, 0), count
            self._digits += [0] * (count.bit_length() - len(self._digits))
            for at in range(flipped.bit_length()):
                if flipped >> at & 1:
                    self._digits[at] ^= 1 << number
        self.stale = 0
