"""A JSON object as a message: typed fields where they are exact, `extra_json` for the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from data_plane.codec.forms import Form, is_empty_list
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.transport.failure import Failure

# The fields that are set in a message, by name: what its constructor takes.
Fields = dict[str, Any]


class Key(NamedTuple):
    """A JSON key, and the field that holds its value if that has the form."""

    name: str
    form: Form
    field: str = ""


class Misfit(Exception):
    """A value that no engine would accept. `path` grows as the error rises."""

    def __init__(self, path: str, expected: str) -> None:
        self.path, self.expected = path, expected

    def failure(self) -> Failure:
        param = self.path.removeprefix(".")
        return Failure.invalid(f"{param} must be {self.expected}", param)


class Shape:
    """The keys of one kind of object, in their usual order. A key may be listed with two forms.

    A strict shape raises Misfit for a value that fits no form; another keeps it as JSON. `prefix`
    is for an object whose fields lie in the message of the object around it.
    """

    def __init__(self, *keys: Key, strict: bool = False, prefix: str = "") -> None:
        self._strict = strict
        self._extra, self._spelling = f"{prefix}extra_json", f"{prefix}spelling"
        self._keys = [Key(name, form, field or name) for name, form, field in keys]
        self._places: dict[str, list[tuple[int, Form, str]]] = {}
        for place, (name, form, field) in enumerate(self._keys):
            self._places.setdefault(name, []).append((place, form, field))
        self._place_of_field = {key.field: place for place, key in enumerate(self._keys)}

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
                        raise Misfit("", form.expected)
                    extra[name] = item
                    last = len(self._keys)
        except Misfit as misfit:
            raise Misfit(f".{name}{misfit.path}", misfit.expected) from None
        if extra:
            fields[self._extra] = dump(extra).decode()
        if bare or not usual:
            fields[self._spelling] = {"key_order": () if usual else list(value), "bare_keys": bare}
        return fields

    def write(self, fields: Fields) -> Object:
        """The object again. A typed field that was set since wins over a key in `extra_json`."""
        value: Object = {}
        place_of = self._place_of_field
        for place in sorted([place_of[field] for field in fields if field in place_of]):
            name, form, field = self._keys[place]
            item = fields[field]
            if form.write is not None:
                item = form.write(item)
            elif field.endswith("_json"):
                item = load_field(item, field)
            value[name] = item
        if text := fields.get(self._extra):
            extra = load_field(text, self._extra)
            if type(extra) is not dict:
                raise Failure.invalid(f"{self._extra} must be a JSON object", self._extra)
            for name, item in extra.items():
                typed = value.pop(name, item)
                both = typed is not item and type(typed) is dict and type(item) is dict
                value[name] = item | typed if both else typed
        if (spelling := fields.get(self._spelling)) is None:
            return value
        for name in spelling.bare_keys[:]:
            if type(item := value.get(name)) is list and len(item) == 1:
                value[name] = item[0]
        return {name: value[name] for name in spelling.key_order[:] if name in value} | value

    def json(self, message: Message) -> Object:
        return self.write(fields_of(message))

    def form(self) -> Form:
        """The form of a field that holds one such object."""

        def read(value: Any) -> Fields | None:
            return self.read(value) if type(value) is dict else None

        return Form("an object", read, self.json, schema=self.schema())

    def schema(self) -> Object:
        properties: Object = {}
        for name, places in self._places.items():
            schemas = [form.schema for _, form, _ in places]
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
        """The form of a repeated field. `read` and `write` stand in for the shape's own."""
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
            except Misfit as misfit:
                raise Misfit(f"[{len(done)}]{misfit.path}", misfit.expected) from None
            return done or None

        def write_all(messages: Sequence[Message]) -> list[Object]:
            return [write_one(message) for message in messages[:]]

        schema = {"type": "array", "items": self.schema()}
        return Form(expected, read_all, write_all, tolerates, schema=schema)


def fields_of(message: Message) -> Fields:
    return {field.name: value for field, value in message.ListFields()}
