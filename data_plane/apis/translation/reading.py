"""Reading a body so that no field is dropped in silence: each is taken, or it is reported."""

from collections.abc import Iterator
from typing import Any

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure

_WORDS = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_LONGEST_PATH = 200


class Untranslatable(Exception):
    """A field that chat has no place for. An engine with the API of its own may take it."""

    def __init__(self, path: str, value: object = None) -> None:
        self.path = path[:_LONGEST_PATH]
        self._what = f"{self.path} {value[:50]!r}" if isinstance(value, str) else self.path

    def failure(self, why: str) -> Failure:
        return Failure.invalid(f"{self._what} cannot be translated to chat, {why}", self.path)


class Fields:
    """One JSON object. A field that is null counts as missing. Wrong types raise Failure."""

    __slots__ = ("_left", "path")

    def __init__(self, value: object, path: str = "") -> None:
        if type(value) is not dict:
            raise Failure.invalid(f"{path} must be an object", path)
        self._left: Object = dict(value)
        self.path = path

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str, *types: type) -> Any:
        value = self._left.pop(key, None)
        if types and value is not None and type(value) not in types:
            raise self.wrong(key, " or ".join(_WORDS[each] for each in types))
        return value

    def require(self, key: str, *types: type) -> Any:
        if (value := self.take(key, *types)) is None:
            raise Failure.invalid(f"{self.path_of(key)} is required", self.path_of(key))
        return value

    def choice(self, key: str, *known: object) -> Any:
        """A field that is translated only with these values. With None it may be missing."""
        value = self._left.pop(key, None) if None in known else self.require(key)
        if value not in known:
            raise Untranslatable(self.path_of(key), value)
        return value

    def child(self, key: str) -> "Fields":
        """An object, which may be missing."""
        return Fields(self.take(key, dict) or {}, self.path_of(key))

    def each(self, key: str, values: list[Any] | None) -> Iterator["Fields"]:
        """The objects of a list that was taken. Each is closed when the next is asked for."""
        path = self.path_of(key)
        for place, value in enumerate(values or ()):
            fields = Fields(value, f"{path}[{place}]")
            yield fields
            fields.close()

    def skip(self, *keys: str) -> None:
        """For fields that change nothing of the answer."""
        for key in keys:
            self._left.pop(key, None)

    def close(self) -> None:
        """Raise Untranslatable if a field is left."""
        for key, value in self._left.items():
            if value not in (None, [], {}):
                raise Untranslatable(self.path_of(key))

    def wrong(self, key: str, expected: str) -> Failure:
        return Failure.invalid(f"{self.path_of(key)} must be {expected}", self.path_of(key))

    def __bool__(self) -> bool:
        return bool(self._left)


def given(**fields: Any) -> Object:
    """The fields that are not None."""
    return {key: value for key, value in fields.items() if value is not None}
