"""Merges the JSON deltas of a streamed message, the way OpenAI's clients do.

A delta that cannot be parsed is returned unchanged, so that the facade reports it to the client.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

_Object = dict[str, Any]
# A later delta overwrites these keys. Other strings and lists are concatenated.
_OVERWRITTEN_KEYS = frozenset(("id", "type", "name", "role", "format"))


def join_tool_calls(pieces: Sequence[str]) -> str:
    """Merge tool call deltas. Each is a JSON list of calls, or of fragments keyed by `index`."""
    calls: dict[object, _Object] = {}
    for piece in pieces:
        try:
            for part in msgspec.json.decode(piece, type=list[_Object]):
                index = part.pop("index", None)
                _merge(calls.setdefault(index if type(index) is int else object(), {}), part)
        except (msgspec.DecodeError, RecursionError):
            return piece
    return msgspec.json.encode(list(calls.values())).decode()


def join_objects(pieces: Sequence[str]) -> str:
    whole: _Object = {}
    for piece in pieces:
        try:
            _merge(whole, msgspec.json.decode(piece, type=_Object))
        except (msgspec.DecodeError, RecursionError):
            return piece
    return msgspec.json.encode(whole).decode()


def _merge(whole: _Object, piece: _Object) -> None:
    for key, value in piece.items():
        before: Any = whole.get(key)
        if type(before) is dict and type(value) is dict:
            _merge(before, value)
        elif (
            type(before) is type(value)
            and type(value) in (str, list)
            and key not in _OVERWRITTEN_KEYS
        ):
            whole[key] = before + value
        elif value not in (None, "") or key not in whole:
            whole[key] = value
