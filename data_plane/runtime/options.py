"""Exposes each field of a settings struct as a flag, an environment variable and a config key.

All setting values are parsed and validated here, whether they come from the command line, the SDK
or UpdateConfig. A setting whose items are structs takes tables, either from the config file or as
TOML inline tables.
"""

import contextlib
import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect

from data_plane.contract.failure import StartupError

Table = TypeVar("Table", bound=Struct)

VARIABLE_PREFIX = "TOKENPLANE_"
HIDDEN = "***"
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=password=)[^&\s]+")
# The start of a TOML array, as opposed to an IPv6 address such as [::1]:8000.
_ARRAY = re.compile(r"""\s*\[([\s"'{]|[\d.,\s]*\]\s*$)""")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class UsageError(StartupError):
    """An invalid flag, environment variable or config file."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        # The setting with the invalid value, if the error concerns one.
        self.key = key


class Option:
    def __init__(self, field: msgspec.structs.FieldInfo) -> None:
        self.key = field.name
        self.flag = flag_of(field.name)
        self.variable = VARIABLE_PREFIX + field.name.upper()
        self.default: Any = None if field.default is msgspec.NODEFAULT else field.default
        self.required = field.required
        self._annotation = field.type
        info = inspect.type_info(field.type)
        meta = info if isinstance(info, inspect.Metadata) else inspect.Metadata(info)
        self.description: str = (meta.extra_json_schema or {}).get("description", "")
        self.secret = bool((meta.extra or {}).get("secret"))
        self.positional = bool((meta.extra or {}).get("positional"))
        # Neither the config file nor a variable sets it, so its key can mean something else there.
        self.flag_only = bool((meta.extra or {}).get("flag_only"))
        self.reloadable = bool((meta.extra or {}).get("reloadable"))
        kind = _bare(info)
        self.repeats = isinstance(kind, inspect.VarTupleType)
        self._item = _bare(kind.item_type) if isinstance(kind, inspect.VarTupleType) else kind
        self.switch = isinstance(kind, inspect.BoolType)
        # The items' struct type, if they are tables. Some such settings also accept plain text.
        self.table = self._item.cls if isinstance(self._item, inspect.StructType) else None
        self._takes_text = isinstance(getattr(kind, "item_type", None), inspect.UnionType)

    @property
    def choices(self) -> list[str]:
        values = self._item.values if isinstance(self._item, inspect.LiteralType) else ()
        return [str(value) for value in values if value != ""]

    @property
    def placeholder(self) -> str:
        """The value's placeholder in the help text (argparse's metavar)."""
        if self.choices:
            return "|".join(self.choices)
        if isinstance(self._item, inspect.IntType | inspect.FloatType):
            return "N"
        if self.table and not self._takes_text:
            return "TABLE"
        return "ADDRESS" if "HOST:PORT" in self.description else self.key.split("_")[-1].upper()

    def convert(self, given: object, where: str) -> object:
        """Validate a value and convert it to the field's type. `where` names its source."""
        if not self.repeats:
            return self._checked(self._read(given), given, where)
        if self.table and isinstance(given, str) and _ARRAY.match(given):
            given = _inline_toml(given, where)
        items = given if isinstance(given, list | tuple) else [given]
        if self.table:
            return tuple(
                self._table(item, f"{where} number {n}") for n, item in enumerate(items, 1)
            )
        for item in items:
            self._checked([self._read(item)], item, where)
        return self._checked([self._read(item) for item in items], given, where)

    def from_variable(self, text: str) -> object:
        is_whole = not self.repeats or (self.table and "{" in text)
        return self.convert(text if is_whole else self._items(text), self.variable)

    def shown(self, value: object) -> object:
        """Return the value for display, with secrets and URL credentials redacted."""
        if isinstance(value, tuple | list):
            return [self.shown(item) for item in value]
        if isinstance(value, Struct):
            return {x.key: x.shown(getattr(value, x.key)) for x in options_of(type(value))}
        if self.secret:
            return HIDDEN if value else value
        return _URL_CREDENTIALS.sub(HIDDEN, value) if isinstance(value, str) else value

    def _table(self, item: object, where: str) -> object:
        assert self.table is not None
        if isinstance(item, str) and item.lstrip().startswith("{"):
            item = _inline_toml(item, where)
        if isinstance(item, Mapping):
            return read_table(self.table, item, where)
        if self._takes_text and isinstance(item, str):
            return self._checked([item], item, where)[0]
        raise UsageError(f'{where} must be a table, as in {{name = "a"}}', self.key)

    def _items(self, text: str) -> object:
        if _ARRAY.match(text):
            return _inline_toml(text, self.variable)
        # Do not split secrets at commas, which are part of the API key syntax.
        return (text if self.secret else text.replace(",", " ")).split()

    def _read(self, given: object) -> object:
        """Parse text into the field's type. Invalid input is returned for `_checked` to reject."""
        if isinstance(self._item, inspect.StrType):
            # Accept TOML's `weights_version = 7`, but not a float, which would turn 1.10 into 1.1.
            return str(given) if type(given) is int else given
        if not isinstance(given, str):
            return given
        text = given.strip().lower()
        try:
            if self.switch:
                return _BOOLEANS[text]
            if isinstance(self._item, inspect.IntType):
                return int(text)
            return float(text) if isinstance(self._item, inspect.FloatType) else text
        except (KeyError, ValueError):
            return given

    def _checked(self, value: object, given: object, where: str) -> Any:
        items = value if isinstance(value, list) else [value]
        # Non-UTF-8 bytes arrive as surrogates, which no protobuf or HTTP header can carry.
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            "".join(item for item in items if isinstance(item, str)).encode()
            if all(math.isfinite(item) for item in items if isinstance(item, float)):
                return msgspec.convert(value, self._annotation)
        if any(isinstance(item, float) and not math.isfinite(item) for item in items):
            raise UsageError(f"{where} must be {self._expected()}, and finite", self.key)
        if self.secret:
            raise UsageError(f"{where} must be {self._expected()}", self.key)
        hint = suggestion(given, self.choices) if isinstance(given, str) else ""
        raise UsageError(
            f"{where} must be {self._expected()}, not {self.shown(given)!r}{hint}", self.key
        )

    def _expected(self) -> str:
        kind = self._item
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            bounds = {"at least": kind.ge, "over": kind.gt, "at most": kind.le, "under": kind.lt}
            limits = " and ".join(f"{word} {at}" for word, at in bounds.items() if at is not None)
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return f"{noun} ({limits})" if limits else noun
        if isinstance(kind, inspect.DictType):
            return 'a table of weights of 0 or more, with names in quotes, as in {"a-1.5" = 90}'
        if isinstance(kind, inspect.StrType | inspect.StructType):
            kind = kind if isinstance(kind, inspect.StrType) else inspect.StrType()
            return f"text of at most {kind.max_length} characters" if kind.max_length else "text"
        return "true or false"


@dataclass(frozen=True)
class Group:
    """A settings struct as one section of the help. `without` lists fields the command sets."""

    name: str
    struct: type[Struct]
    without: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (self.struct.__doc__ or "").partition("\n")[0]

    @cached_property
    def options(self) -> list[Option]:
        return [option for option in options_of(self.struct) if option.key not in self.without]


@cache
def options_of(struct: type[Struct]) -> list[Option]:
    return [Option(field) for field in msgspec.structs.fields(struct)]


def reloadable_keys(*structs: type[Struct]) -> set[str]:
    """Return the settings of these structs that a running process can change."""
    return {option.key for struct in structs for option in options_of(struct) if option.reloadable}


def read_table(struct: type[Table], table: Mapping[str, object], where: str) -> Table:
    options, values = {option.key: option for option in options_of(struct)}, {}
    for written, value in table.items():
        if (option := options.get(written.replace("-", "_"))) is None:
            hint = suggestion(written, options) or f"; it takes: {', '.join(options)}"
            raise UsageError(f"{where} has no field {written!r}{hint}")
        if value is not None:  # A parent process passes unset fields as null.
            values[option.key] = option.convert(value, f"{where}: {option.key}")
    for option in options.values():
        if option.required and option.key not in values:
            raise UsageError(f"{where} needs {option.key}: {option.description}")
    try:
        return struct(**values)
    except ValueError as problem:
        raise UsageError(f"{where}: {problem}") from None


def _inline_toml(text: str, where: str) -> object:
    """Parse an inline array or table. The error never quotes it, since it may hold a secret."""
    try:
        return tomllib.loads(f"value = {text.strip()}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        raise UsageError(
            f'{where} is not valid TOML; write a list as ["a", "b"] and a table as {{name = "a"}}'
        ) from None


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a "did you mean" suffix for an error message, or "" if no known word is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower[close[0]]}?" if close else ""


def _bare(kind: inspect.Type) -> inspect.Type:
    """Strip a type's metadata and `| None`."""
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    if isinstance(kind, inspect.UnionType):
        return _bare(next(one for one in kind.types if not isinstance(one, inspect.NoneType)))
    return kind
