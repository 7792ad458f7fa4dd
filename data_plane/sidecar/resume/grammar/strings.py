"""Grammars for the contents of a JSON string: any text, a pattern, or a format."""

import importlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from data_plane.sidecar.resume.grammar.nodes import (
    LAST_CHARACTER,
    Budget,
    Node,
    OneOf,
    Ranges,
    Repeat,
    Unsupported,
    characters,
    either,
    series,
    without,
)

_ANY: Ranges = [(0, LAST_CHARACTER)]
_NEEDS_ESCAPE: Ranges = [(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\"))]
_PLAIN = OneOf(without(_ANY, _NEEDS_ESCAPE))
_HEX = OneOf([(0x30, 0x39), (0x41, 0x46), (0x61, 0x66)])
_ESCAPE = series("\\", either([characters('"\\/bfnrt'), series("u", Repeat(_HEX, 4, 4))]))
_CHARACTER = either([_PLAIN, _ESCAPE])
_PLAIN_RUN = re.compile(r'[^"\\\x00-\x1f]*')
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}
_MAX_PATTERN_CHARS = 2000
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?(\.[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?)*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[\da-fA-F]{2})*(#[\w.~/?-]*)?",
}


def any_text(least: int = 0, most: int | None = None) -> Node:
    return Repeat(_CHARACTER, least, most, _PLAIN_RUN)


def any_text_except(taken: Collection[str], budget: Budget) -> Node:
    """Any text except those in `taken`. It must diverge from each at an unescaped character."""
    rests = defaultdict[str, set[str]](set)
    for text in taken:
        budget.spend()
        budget.spend_on(text)
        if text:
            rests[text[0]].add(text[1:])
    others = without(_PLAIN.ranges, [(ord(first), ord(first)) for first in rests])
    options = [series(OneOf(others), any_text())]
    for first in sorted(rests):
        options.append(series(_escaped(first), any_text_except(rests.pop(first), budget)))
    return either(options if "" in taken else [*options, series()])


def matching(pattern: str, budget: Budget) -> Node:
    """A grammar for a regular expression, which must match the whole text, as in the engines."""
    if len(pattern) > _MAX_PATTERN_CHARS:
        raise Unsupported("a pattern is too long")
    budget.spend(len(pattern) // 2)
    try:
        parsed = importlib.import_module("re._parser").parse(pattern)
    except (re.error, OverflowError) as problem:
        raise Unsupported(f"a pattern cannot be read: {problem}") from None
    if parsed.state.flags & ~re.UNICODE:
        raise Unsupported("a pattern has flags")
    return _sequence(parsed, budget, at_start=True, at_end=True)


def _sequence(items: Iterable[Any], budget: Budget, at_start: bool, at_end: bool) -> Node:
    listed, parts = list(items), list[Node]()
    for place, (operation, value) in enumerate(listed):
        budget.spend()
        first, last = at_start and place == 0, at_end and place == len(listed) - 1
        match operation.name:
            case "AT" if (value.name, True) in (("AT_BEGINNING", first), ("AT_END", last)):
                pass
            case "BRANCH":
                parts.append(either(_sequence(each, budget, first, last) for each in value[1]))
            case "SUBPATTERN" if not (value[1] or value[2]):
                parts.append(_sequence(value[3], budget, first, last))
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if getattr(value[1], "name", "") == "MAXREPEAT" else value[1]
                parts.append(Repeat(_sequence(value[2], budget, False, False), value[0], most))
            case _:
                parts.append(_written(_ranges(operation.name, value)))
    return series(*parts)


def _ranges(operation: str, value: Any) -> Ranges:
    match operation:
        case "LITERAL":
            return [(value, value)]
        case "NOT_LITERAL":
            return without(_ANY, [(value, value)])
        case "ANY":
            return without(_ANY, [(0x0A, 0x0A), (0x0D, 0x0D)])
        case "RANGE":
            return [value]
        case "CATEGORY":
            ranges = _CATEGORIES[value.name.rpartition("_")[2]]
            # Regex dialects disagree on non-ASCII letters and digits, so those are excluded.
            return without([(0, 0x7F)], ranges) if "_NOT_" in value.name else ranges
        case "IN":
            negated = value[0][0].name == "NEGATE"
            ranges = [each for kind, item in value[negated:] for each in _ranges(kind.name, item)]
            return without(_ANY, ranges) if negated else ranges
    raise Unsupported(f"a pattern uses {operation.lower()}")


def _written(ranges: Ranges) -> Node:
    """One of these characters, escaped as in JSON."""
    escaped = [each for each in '"\\\n\r\t' if any(a <= ord(each) <= b for a, b in ranges)]
    plain = without(ranges, _NEEDS_ESCAPE)
    return either([*([OneOf(plain)] if plain else ()), *map(series, map(_escaped, escaped))])


def _escaped(character: str) -> str:
    return json.dumps(character, ensure_ascii=False)[1:-1]
