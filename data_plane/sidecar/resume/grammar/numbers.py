"""Grammars for JSON numbers within bounds, built digit by digit.

A number is compared from the left with a bound that has as many integer digits. While its digits
equal the bound's, it is *tied*, and the bound restricts its next digit. After the first digit that
lies strictly inside the bound, any digits may follow.
"""

import functools
from decimal import Decimal
from typing import NamedTuple

from data_plane.sidecar.resume.grammar.nodes import (
    Budget,
    Node,
    OneOf,
    Repeat,
    Unsupported,
    characters,
    either,
    optional,
    series,
)

_ZERO = ord("0")
_DIGIT, _NONZERO = OneOf([(_ZERO, _ZERO + 9)]), OneOf([(_ZERO + 1, _ZERO + 9)])
_FRACTION = optional(series(".", Repeat(_DIGIT, 1)))
_EXPONENT = optional(series(characters("eE"), optional(characters("+-")), Repeat(_DIGIT, 1)))
_WHOLE = either([series("0"), series(_NONZERO, Repeat(_DIGIT))])
_INTEGER = series(optional(series("-")), _WHOLE)
_NUMBER = series(optional(series("-")), _WHOLE, _FRACTION, _EXPONENT)
_MAX_DIGITS = 40
# A number that is still tied to a bound after this many decimals must end there.
_MAX_TIED_DECIMALS = 17


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False


class _Tie(NamedTuple):
    """The digits of a bound that remain to be compared, without trailing zeros."""

    digits: str
    is_exclusive: bool


class Numbers:
    """Builds the numbers of one schema. Equal bounds, and equal ends of bounds, share nodes."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.between = functools.cache(self._build)
        self._digits = functools.cache(self._build_digits)

    def _build(self, low: Bound | None, high: Bound | None, is_integer: bool) -> Node:
        if low is None and high is None:
            return _INTEGER if is_integer else _NUMBER
        options = []
        if high is None or high.value >= 0:
            options += self._unsigned(
                low if low and low.value >= 0 else Bound(Decimal(0)), high, is_integer
            )
        if low is None or low.value < 0:
            least = _negated(high) if high and high.value <= 0 else Bound(Decimal(0))
            most = _negated(low) if low else None
            options += [series("-", each) for each in self._unsigned(least, most, is_integer)]
        return either(options)

    def _unsigned(self, low: Bound, high: Bound | None, is_integer: bool) -> list[Node]:
        shortest, least = _tie_of(low)
        longest, most = _tie_of(high) if high else (shortest, None)
        self._budget.spend(abs(longest - shortest) // 4)
        options = []
        for length in range(shortest, longest + 1):
            first = least if length == shortest else _Tie("1", False)
            if found := self._digits(
                length, first, most if length == longest else None, is_integer
            ):
                options.append(found)
        if high is None:
            tail = () if is_integer else (_FRACTION,)
            options.append(series(_NONZERO, Repeat(_DIGIT, shortest), *tail))
        return options

    def _build_digits(
        self, whole: int, low: _Tie | None, high: _Tie | None, is_integer: bool
    ) -> Node | None:
        """The rest of a number with `whole` digits left before its point. None if impossible."""
        self._budget.spend(2)
        if low == ("", False):
            low = None
        if low is None and high is None:
            if whole < 0:
                return Repeat(_DIGIT)
            return series(Repeat(_DIGIT, whole, whole), *(() if is_integer else (_FRACTION,)))
        may_end = whole <= 0 and low is None and high != ("", True)
        if (whole == 0 and is_integer) or whole < -_MAX_TIED_DECIMALS:
            return series() if may_end else None
        least = int(low.digits[:1] or 0) if low else -1
        most = int(high.digits[:1] or 0) if high else 10
        options = [series()] if may_end else []
        # A bound's own digit keeps the tie. The digits between the bounds break it.
        for first, last in sorted({(least, least), (least + 1, most - 1), (most, most)}):
            if max(least, 0) <= first <= last <= min(most, 9):
                ties = [
                    tie._replace(digits=tie.digits[1:]) if tie and first == digit else None
                    for tie, digit in ((low, least), (high, most))
                ]
                if rest := self._digits(whole - 1, ties[0], ties[1], is_integer):
                    digit = OneOf([(_ZERO + first, _ZERO + last)])
                    options.append(series("." if whole == 0 else "", digit, rest))
        return either(options) if options else None


def _negated(bound: Bound) -> Bound:
    return Bound(bound.value.copy_abs(), bound.is_exclusive)


def _tie_of(bound: Bound) -> tuple[int, _Tie]:
    """The bound's number of integer digits, and all of its digits."""
    if abs(bound.value.adjusted()) > _MAX_DIGITS or len(str(bound.value)) > 2 * _MAX_DIGITS:
        raise Unsupported("a number's bound has too many digits")
    whole, _, decimals = f"{bound.value.copy_abs():f}".partition(".")
    return len(whole), _Tie((whole + decimals).rstrip("0"), bound.is_exclusive)
