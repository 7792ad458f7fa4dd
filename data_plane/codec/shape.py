"""Lossless mapping between a JSON object and a protobuf message.

A key goes into a typed field if that field can hold its value exactly. All other keys go into
`extra_json`. The message's `spelling` field records an unusual key order, and which lists were
written as a single bare item, so that the same JSON can be rebuilt. For example:

    {"stop": "x", "seed": null}  ->  stop=["x"], extra_json='{"seed":null}', bare_keys=["stop"]
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message
from msgspec import Raw

from data_plane.codec.forms import Form, is_empty_list
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.contract.failure import Failure

# A message's set fields by name, as its constructor takes them.
Fields = dict[str, Any]
# A message's set fields by descriptor, as from `ListFields`. Keys without a field go by name.
Present = dict[object, Any]


class Key(NamedTuple):
    """Maps a JSON key to the protobuf field that holds its value, if the value fits `form`."""

    name: str
    form: Form
    field: str = ""


class InvalidValue(Exception):
    """A value that no engine would accept. `path` is extended as the exception propagates."""

    def __init__(self, path: str, expected: str) -> None:
        self.path, self.expected = path, expected

    def failure(self) -> Failure:
        param = self.path.removeprefix(".")
        return Failure.invalid(f"{param} must be {self.expected}", param)


class Shape:
    """Converts one kind of JSON object. `keys` are in their usual order, and may repeat a name.

    `of` lists the message types that hold the fields. A strict shape rejects a value that
    fits no form, while others keep it in `extra_json`. `prefix` is for an object whose fields are
    flattened into its parent's message.
    """

    def __init__(
        self, *keys: Key, of: Sequence[type[Message]], strict: bool = False, prefix: str = ""
    ) -> None:
        self._strict = strict
        self._extra, self._spelling = f"{prefix}extra_json", f"{prefix}spelling"
        known = {field.name: field for message in of for field in message.DESCRIPTOR.fields}
        self._extra_field, self._spelling_field = known[self._extra], known[self._spelling]
        self._has_bare_keys = any(key.form.is_bare for key in keys)
        self._places: dict[str, list[tuple[int, Form, str]]] = {}
        self._writers: list[tuple[object, str, Callable[[Any], Any] | None]] = []
        for place, (name, form, field) in enumerate(keys):
            field = field or name
            self._places.setdefault(name, []).append((place, form, field))
            write = partial(load_field, name=field) if field.endswith("_json") else form.write
            if (writer := known.get(field, field)) not in (each[0] for each in self._writers):
                self._writers.append((writer, name, write))
        self._after_all = len(keys)

    def read(self, value: Object) -> Fields:
        fields: Fields = {}
        extra: Object = {}
        bare: list[str] = []
        usual, last, name = True, -1, ""
        try:
            for name, item in value.items():
                places = self._places.get(name, ()) if item is not None else ()
                for place, form, field in places:
                    is_bare = form.is_bare is not None and form.is_bare(item)
                    if (typed := form.read([item] if is_bare else item)) is not None:
                        fields[field] = typed
                        if is_bare:
                            bare.append(name)
                        usual, last = usual and place > last, place
                        break
                else:
                    if places and self._strict and not (form := places[-1][1]).tolerates(item):
                        raise InvalidValue("", form.expected)
                    extra[name] = item
                    last = self._after_all
        except InvalidValue as invalid:
            raise InvalidValue(f".{name}{invalid.path}", invalid.expected) from None
        if extra:
            fields[self._extra] = dump(extra).decode()
        if bare or not usual:
            fields[self._spelling] = {"key_order": () if usual else list(value), "bare_keys": bare}
        return fields

    def write(self, present: Present) -> Object:
        """Rebuild the JSON object. A typed field overrides the same key in `extra_json`."""
        value: Object = {}
        for field, name, write in self._writers:
            if field in present:
                item = present[field]
                value[name] = item if write is None or type(item) is Raw else write(item)
        if self._extra_field in present:
            extra = load_field(present[self._extra_field], self._extra)
            if type(extra) is not dict:
                raise Failure.invalid(f"{self._extra} must be a JSON object", self._extra)
            for name in value.keys() & extra.keys():
                typed, item = value.pop(name), extra[name]
                extra[name] = item | typed if type(typed) is type(item) is dict else typed
            value.update(extra)
        if (spelling := present.get(self._spelling_field)) is None:
            return value
        for name in spelling.bare_keys[:] if self._has_bare_keys else ():
            if type(item := value.get(name)) is list and len(item) == 1:
                value[name] = item[0]
        ordered = {name: value[name] for name in spelling.key_order[:] if name in value}
        return ordered if len(ordered) == len(value) else ordered | value

    def json(self, message: Message) -> Object:
        return self.write(dict(message.ListFields()))

    def form(self) -> Form:
        """Return the form of a field that holds one object of this shape."""

        def read(value: Any) -> Fields | None:
            return self.read(value) if type(value) is dict else None

        return Form("an object", read, self.json, schema=self.schema())

    def schema(self) -> Object:
        properties: Object = {}
        for name, places in self._places.items():
            schemas = [form.schema for _, form, _ in places if form.schema] or [{}]
            properties[name] = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
        return {"type": "object", "properties": properties, "additionalProperties": True}

    def list_form(
        self,
        expected: str = "a list of objects",
        *,
        read: Callable[[Object], Fields] | None = None,
        write: Callable[[Any], Object] | None = None,
        tolerates: Callable[[Any], bool] = is_empty_list,
    ) -> Form:
        """Return the form of a repeated field. `read` and `write` override the shape's own."""
        read_one, write_one = read or self.read, write or self.json

        def read_all(value: Any) -> list[Fields] | None:
            if type(value) is not list:
                return None
            done: list[Fields] = []
            try:
                for item in value:
                    if type(item) is not dict:
                        return None
                    done.append(read_one(item))
            except InvalidValue as invalid:
                raise InvalidValue(f"[{len(done)}]{invalid.path}", invalid.expected) from None
            return done or None

        def write_all(messages: Sequence[Message]) -> list[Object]:
            return list(map(write_one, messages[:]))

        schema = {"type": "array", "items": self.schema()}
        return Form(expected, read_all, write_all, tolerates, schema=schema)
