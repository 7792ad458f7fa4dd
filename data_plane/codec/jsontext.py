"""Parses JSON from clients, with a nesting limit and errors that name the field."""

import gc
import json
from typing import Any

import msgspec

from data_plane.contract.failure import Failure

JSON = "application/json"

Object = dict[str, Any]

# Far below Python's recursion limit, so that every hop can serialize what was accepted.
MAX_NESTING = 200
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_MAX_SEARCHED_BYTES = 1 << 20

dump = msgspec.json.encode
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


def load_object(body: bytes) -> Object:
    """Parse a request body. Raises a Failure that names the invalid field where possible."""
    try:
        value = msgspec.json.decode(body.removeprefix(_BYTE_ORDER_MARK))
    except RecursionError:
        raise Failure.invalid(f"the body {_TOO_DEEP}") from None
    except (msgspec.DecodeError, UnicodeError) as problem:
        raise _name_field(body) or Failure.invalid(f"the body is not JSON: {problem}") from None
    if type(value) is not dict:
        raise Failure.invalid("the body must be a JSON object")
    check_nesting(value)
    return value


def check_nesting(value: Object) -> None:
    if _is_too_deep(value, MAX_NESTING):
        key = next(key for key, item in value.items() if _is_too_deep(item, MAX_NESTING - 1))
        raise Failure.invalid(f"{key} {_TOO_DEEP}", key)


def split_object(text: str | bytes) -> dict[str, msgspec.Raw]:
    """Split an object into its keys and unparsed values, which is much faster than parsing it."""
    return _split(text.removeprefix(_BYTE_ORDER_MARK) if isinstance(text, bytes) else text)


def load_field(text: str | bytes, name: str) -> Any:
    """Parse a `_json` protobuf field. Raises Failure, since a gRPC peer can put anything there."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as problem:
        raise Failure.invalid(f"{name} is not JSON: {problem}", name) from None


def unparsed_field(text: str | bytes, name: str) -> msgspec.Raw:
    """Check that a `_json` field holds exactly one JSON value, and return it unparsed."""
    try:
        return _check_syntax(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as problem:
        raise Failure.invalid(f"{name} is not JSON: {problem}", name) from None


def count_values(value: object) -> int:
    """Count the values inside a parsed one, at any depth."""
    count, level = 0, [value]
    while level := gc.get_referents(*level):
        count += len(level)
    return count


def _is_too_deep(value: object, max_depth: int) -> bool:
    """Check the depth level by level. `gc.get_referents` lists a level's children in one C call."""
    level = [value]
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):
            return False
    return any(type(item) is dict or type(item) is list for item in level)


def _name_field(body: bytes) -> Failure | None:
    """Find the field with a value that `json` accepts but JSON forbids: NaN, a lone surrogate."""
    try:
        value = json.loads(body) if len(body) <= _MAX_SEARCHED_BYTES else None
    except (ValueError, RecursionError):
        return None
    for key, item in value.items() if type(value) is dict else ():
        try:
            json.dumps([key, item], allow_nan=False, ensure_ascii=False).encode()
        except UnicodeError:
            return Failure.invalid(f"{key} holds half of a UTF-16 surrogate pair", key)
        except ValueError:
            return Failure.invalid(f"{key} holds a number that is not finite", key)
        except RecursionError:
            return Failure.invalid(f"{key} {_TOO_DEEP}", key)
    return None
