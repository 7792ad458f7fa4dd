"""The forms of JSON value that a typed field can hold exactly."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from data_plane.codec.jsontext import Object, dump

INT32_MIN, INT32_MAX = -(1 << 31), (1 << 31) - 1
_EXACT_IN_A_DOUBLE = 1 << 53
# A long list is checked in slices, since checking makes a copy.
_SLICE = 65_536


def _never(value: Any) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Form:
    """How one kind of JSON value goes into a typed field and comes out again."""

    #: Ends the sentence "temperature must be ...".
    expected: str
    #: The value as a message's constructor takes it, or None if the field cannot hold it exactly.
    read: Callable[[Any], Any]
    #: The JSON value of a field that is set. None if they are the same.
    write: Callable[[Any], Any] | None = None
    #: Whether some engine accepts a value that `read` turned down.
    tolerates: Callable[[Any], bool] = _never
    #: Whether a value is one item that stands without a list around it.
    is_bare: Callable[[Any], bool] | None = None
    #: The JSON Schema of the usual values, for the OpenAPI page.
    schema: Object = field(default_factory=dict)


def schema_of(*kinds: Any) -> Object:
    schemas = [msgspec.json.schema(kind) for kind in kinds]
    return {"anyOf": schemas} if len(schemas) > 1 else schemas[0]


def exactly(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if type(value) is kind else None


def any_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


def integer(
    low: int = INT32_MIN, high: int = INT32_MAX, tolerates: Callable[[Any], bool] = _never
) -> Form:
    def read(value: Any) -> int | None:
        if type(value) is float and value.is_integer():
            value = int(value)
        return value if type(value) is int and low <= value <= high else None

    expected = f"a whole number from {low} to {high}"
    return Form(expected, read, tolerates=tolerates, schema={"type": "integer"})


def read_number(value: Any) -> float | None:
    exact = type(value) is float or (type(value) is int and abs(value) <= _EXACT_IN_A_DOUBLE)
    return value if exact else None


def read_list(value: Any, kind: Any) -> Any:
    """`value` if it is a list of the type `kind` with something in it."""
    try:
        for at in range(0, len(value), _SLICE) if type(value) is list else ():
            msgspec.convert(value[at : at + _SLICE], kind)
        return value if type(value) is list and value else None
    except msgspec.ValidationError:
        return None


def json_text(expected: str, *kinds: type) -> Form:
    """A value that stays JSON, in a field of its own. Its `_json` name has it parsed again."""

    def read(value: Any) -> str | None:
        return dump(value).decode() if value and type(value) in kinds else None

    return Form(expected, read, tolerates=any_of(*kinds), schema=schema_of(*kinds))


STRING = Form("a string", exactly(str), schema=schema_of(str))
BOOLEAN = Form("true or false", exactly(bool), schema=schema_of(bool))
NUMBER = Form("a number", read_number, schema=schema_of(float))
