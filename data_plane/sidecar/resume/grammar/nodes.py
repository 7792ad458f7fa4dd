"""The nodes of a grammar over characters. They can form cycles, so they compare by identity."""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from data_plane.runtime.large import raise_if_cancelled

LAST_CHARACTER = 0x10FFFF
_CHARACTERS_PER_STEP, _ITEMS_PER_STEP = 256, 16
#: A set of characters, as inclusive ranges of code points.
Ranges = Sequence[tuple[int, int]]


class Unsupported(Exception):
    """The schema cannot be turned into a grammar, or that would take too much work."""


class Budget:
    """Bounds the work that a client's schema can cause, and stops it if the client leaves.

    A step takes a few microseconds and at most about a kilobyte. Whatever grows with the schema or
    the text must spend steps, each time that it runs, since `$ref` can repeat any part.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> None:
        raise_if_cancelled()
        self.steps -= steps
        if self.steps < 0:
            raise Unsupported("it is too complex")

    def spend_on(self, value: object) -> None:
        """Spend for one pass over a JSON value, without its children."""
        if isinstance(value, str):
            self.spend(len(value) // _CHARACTERS_PER_STEP)
        elif isinstance(value, list | dict):
            self.spend(len(value) // _ITEMS_PER_STEP)


@dataclass(eq=False, slots=True)
class Text:
    text: str


@dataclass(eq=False, slots=True)
class OneOf:
    """One character."""

    #: Sorted and disjoint.
    ranges: Ranges

    def __post_init__(self) -> None:
        self.ranges = _merged(self.ranges)

    def __contains__(self, character: str) -> bool:
        after = bisect.bisect(self.ranges, (ord(character), LAST_CHARACTER))
        return after > 0 and ord(character) <= self.ranges[after - 1][1]


@dataclass(eq=False, slots=True)
class Series:
    parts: Sequence["Node"]


@dataclass(eq=False, slots=True)
class Either:
    options: list["Node"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Repeat:
    part: "Node"
    least: int = 0
    most: int | None = None
    #: Matches a run of characters that are each one `part`, so that the run takes a single step.
    run: re.Pattern[str] | None = None


Node = Text | OneOf | Series | Either | Repeat


def series(*parts: Node | str) -> Node:
    return Series([Text(part) if isinstance(part, str) else part for part in parts])


def either(options: Iterable[Node]) -> Node:
    if not (listed := list(options)):
        raise Unsupported("a part of it allows no value")
    return listed[0] if len(listed) == 1 else Either(listed)


def optional(part: Node) -> Node:
    return Repeat(part, 0, 1)


def characters(listed: str) -> OneOf:
    return OneOf([(ord(each), ord(each)) for each in listed])


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return _complement([*_complement(ranges), *removed])


def _complement(ranges: Ranges) -> Ranges:
    edges = [(-1, -1), *_merged(ranges), (LAST_CHARACTER + 1, LAST_CHARACTER + 1)]
    gaps = ((before[1] + 1, after[0] - 1) for before, after in itertools.pairwise(edges))
    return [(first, last) for first, last in gaps if first <= last]


def _merged(ranges: Ranges) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged
