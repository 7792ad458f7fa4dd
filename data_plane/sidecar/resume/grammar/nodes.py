"""The nodes of a grammar over characters. They can form cycles, so they compare by identity."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

LAST_CHARACTER = 0x10FFFF
#: A set of characters, as inclusive ranges of code points.
Ranges = Sequence[tuple[int, int]]


class Unsupported(Exception):
    """The schema cannot be turned into a grammar, or that would take too much work."""


class Budget:
    """Bounds the work that a client's schema can cause."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise Unsupported("it is too complex")


@dataclass(eq=False, slots=True)
class Text:
    text: str


@dataclass(eq=False, slots=True)
class OneOf:
    """One character."""

    ranges: Ranges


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
    for first, last in removed:
        halves = ((low, min(high, first - 1), max(low, last + 1), high) for low, high in ranges)
        ranges = [(a, b) for each in halves for a, b in (each[:2], each[2:]) if a <= b]
    return ranges
