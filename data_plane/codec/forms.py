"""Converters between JSON values and the protobuf fields that can hold them exactly.

A `Form` converts one value, and a `Shape` (shape.py) combines forms to convert an object.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from data_plane.codec.jsontext import Object, dump

INT32_MIN, INT32_MAX = -(1 << 31), (1 << 31) - 1
_EXACT_IN_A_DOUBLE = 1 << 53
# Long lists are validated in slices, because validation makes a copy.
_SLICE = 65_536


def _never(value: Any) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Form:
    """Converts one kind of JSON value to and from a typed protobuf field."""

    # Completes the error message "temperature must be ...".
    expected: str
    # Returns the protobuf constructor argument, or None if the field cannot hold the value exactly.
    read: Callable[[Any], Any]
    # Converts the field back to JSON. None if no conversion is needed.
    write: Callable[[Any], Any] | None = None
    # Whether some engine accepts a value that `read` rejected. Such a value is passed through.
    tolerates: Callable[[Any], bool] = _never
    # Whether the value is a single item written without its enclosing list.
    is_bare: Callable[[Any], bool] | None = None
    # The JSON Schema of the common values, for the OpenAPI page.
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
    """Return `value` if it is a non-empty list of type `kind`, otherwise None."""
    try:
        for at in range(0, len(value), _SLICE) if type(value) is list else ():
            msgspec.convert(value[at : at + _SLICE], kind)
        return value if type(value) is list and value else None
    except msgspec.ValidationError:
        return None


def json_text(expected: str, *kinds: type) -> Form:
    """Return the form of a value that is stored as JSON text.

    The field's name must end in `_json`, which makes `Shape` parse it again on the way out.
    """

    def read(value: Any) -> str | None:
        return dump(value).decode() if value and type(value) in kinds else None

    return Form(expected, read, tolerates=any_of(*kinds), schema=schema_of(*kinds))


STRING = Form("a string", exactly(str), schema=schema_of(str))
BOOLEAN = Form("true or false", exactly(bool), schema=schema_of(bool))
NUMBER = Form("a number", read_number, schema=schema_of(float))
