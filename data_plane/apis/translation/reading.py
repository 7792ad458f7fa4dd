"""Reads a request body so that every field is accounted for.

A field is either taken (translated), ignored (dropped, and reported to the client), or raises
`Untranslatable` because the answer would be wrong without it. Whatever is left in an object when
it is closed counts as ignored, so a field that a client adds next week needs no change here.
"""

import re
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.runtime.large import raise_if_cancelled

MAX_IGNORED_NAMES, MAX_NAME_LENGTH = 32, 64
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_MAX_PATH_LENGTH = 200
_LIST_INDEX = re.compile(r"\[\d+\]")
_UNSAFE_CHARACTER = re.compile(r"[^A-Za-z0-9_.:\[\]-]")


def field_name(path: str, value: object = None) -> str:
    """Name a field for headers, logs and metrics, such as `tools[].type:web_search`."""
    name = _LIST_INDEX.sub("[]", path[:_MAX_PATH_LENGTH])
    if isinstance(value, str):
        name += f":{value[:MAX_NAME_LENGTH]}"
    return _UNSAFE_CHARACTER.sub("_", name[:MAX_NAME_LENGTH]) or "_"


class Untranslatable(Exception):
    """The answer depends on a field that chat cannot express. The request may still be relayed."""

    def __init__(self, path: str, value: object = None) -> None:
        self.path = path[:_MAX_PATH_LENGTH]
        self.name = field_name(path, value)
        self._what = f"{self.path} {value[:50]!r}" if isinstance(value, str) else self.path

    def failure(self, why: str) -> Failure:
        return Failure.invalid(f"{self._what} cannot be translated to chat, {why}", self.path)


class ReaderState:
    """Part of a reader's state. `copy` also copies each attribute, which a checkpoint needs."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(zip(vars(self), map(copy, vars(self).values()), strict=True))
        return twin


class Fields:
    """The unread fields of one JSON object. Null counts as missing; a wrong type raises Failure."""

    __slots__ = ("_ignored", "_unread", "path")

    def __init__(self, value: object, path: str = "", parent: "Fields | None" = None) -> None:
        if type(value) is not dict:
            raise Failure.invalid(f"{path} must be an object", path)
        self._unread: Object = dict(value)
        # An ordered set, shared by all the objects of one request.
        self._ignored: dict[str, None] = {} if parent is None else parent._ignored
        self.path = path

    def __copy__(self) -> "Fields":
        twin = Fields(self._unread, self.path)
        twin._ignored = dict(self._ignored)
        return twin

    @property
    def ignored(self) -> list[str]:
        """The names of the fields that have been dropped anywhere in the request."""
        return list(self._ignored)

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str, *types: type) -> Any:
        value = self._unread.pop(key, None)
        if types and value is not None and type(value) not in types:
            raise self.type_error(key, " or ".join(_TYPE_NAMES[each] for each in types))
        return value

    def require(self, key: str, *types: type) -> Any:
        if (value := self.take(key, *types)) is None:
            raise Failure.invalid(f"{self.path_of(key)} is required", self.path_of(key))
        return value

    def choice(self, key: str, *known: object) -> Any:
        """Take a field whose other values are untranslatable. List None if it is optional."""
        value = self._unread.pop(key, None) if None in known else self.require(key)
        if value not in known:
            raise Untranslatable(self.path_of(key), value)
        return value

    def choice_or_ignore(self, key: str, *known: object) -> Any:
        """Take an optional field whose other values are ignored, and read as None."""
        value = self._unread.pop(key, None)
        if value is None or value in known:
            return value
        self.ignore(key, value)
        return None

    def child(self, key: str) -> "Fields":
        """Take an optional object. The caller closes it."""
        return Fields(self.take(key, dict) or {}, self.path_of(key), self)

    def each(self, key: str, values: list[Any] | None, first: int = 0) -> Iterator["Fields"]:
        """Iterate over the objects of a list that was taken, closing each one after its turn.

        If `values` is a slice of the list, `first` is its position there.
        """
        path = self.path_of(key)
        for index, value in enumerate(values or (), first):
            raise_if_cancelled()
            fields = Fields(value, f"{path}[{index}]", self)
            yield fields
            fields.close()

    def skip(self, *keys: str) -> None:
        """Drop bookkeeping fields, such as an item's id, without reporting them."""
        for key in keys:
            self._unread.pop(key, None)

    def ignore(self, key: str, value: object = None) -> None:
        if len(self._ignored) < MAX_IGNORED_NAMES:
            self._ignored[field_name(self.path_of(key), value)] = None

    def ignore_as(self, other: "Fields") -> None:
        """Report what was ignored under another root object."""
        for name in other._ignored:
            if len(self._ignored) < MAX_IGNORED_NAMES:
                self._ignored[name] = None

    def discard(self, kind: object) -> None:
        """Drop the whole object, and report it by its type."""
        self.ignore("type", kind)
        self._unread.clear()

    def close(self) -> None:
        """Report the unread fields as ignored."""
        for key, value in self._unread.items():
            if value not in (None, [], {}):
                self.ignore(key)

    def type_error(self, key: str, expected: str) -> Failure:
        return Failure.invalid(f"{self.path_of(key)} must be {expected}", self.path_of(key))

    def __bool__(self) -> bool:
        return bool(self._unread)


def without_none(**fields: Any) -> Object:
    """Return the fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}
