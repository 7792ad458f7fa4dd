"""One field of a settings struct, seen as a flag, a variable and a key of the config file.

Every value of a setting is read here: those of the command line, of the SDK and of UpdateConfig.
"""

import contextlib
import difflib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct, inspect

from data_plane.contract.failure import StartupError

VARIABLE_PREFIX = "TOKENPLANE_"
HIDDEN = "***"
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class UsageError(StartupError):
    """A mistake in a flag, a variable or the config file."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        #: The setting whose value is wrong, if it is that.
        self.key = key


class Option:
    def __init__(self, field: msgspec.structs.FieldInfo) -> None:
        self.key = field.name
        self.flag = flag_of(field.name)
        self.variable = VARIABLE_PREFIX + field.name.upper()
        self.default: Any = None if field.required else field.default
        self.required = field.required
        self._annotation = field.type
        info = inspect.type_info(field.type)
        meta = info if isinstance(info, inspect.Metadata) else inspect.Metadata(info)
        self.description: str = (meta.extra_json_schema or {}).get("description", "")
        self.secret = bool((meta.extra or {}).get("secret"))
        self.positional = bool((meta.extra or {}).get("positional"))
        kind = _bare(info)
        self.repeats = isinstance(kind, inspect.VarTupleType)
        self._item = _bare(kind.item_type) if isinstance(kind, inspect.VarTupleType) else kind
        self.switch = isinstance(kind, inspect.BoolType)

    @property
    def choices(self) -> list[str]:
        values = self._item.values if isinstance(self._item, inspect.LiteralType) else ()
        return [str(value) for value in values if value != ""]

    @property
    def placeholder(self) -> str:
        """What stands for the value in the help."""
        if self.choices:
            return "|".join(self.choices)
        if isinstance(self._item, inspect.IntType | inspect.FloatType):
            return "N"
        return "ADDRESS" if "HOST:PORT" in self.description else self.key.split("_")[-1].upper()

    def convert(self, given: object, where: str) -> object:
        """Check a value from any source and give it the field's type. `where` names the source."""
        if not self.repeats:
            return self._checked(self._read(given), given, where)
        items = given if isinstance(given, list | tuple) else [given]
        for item in items:
            self._checked([self._read(item)], item, where)
        return self._checked([self._read(item) for item in items], given, where)

    def from_variable(self, text: str) -> object:
        return self.convert(self._items(text) if self.repeats else text, self.variable)

    def shown(self, value: object) -> object:
        """The value as anyone may see it."""
        if isinstance(value, tuple | list):
            return [self.shown(item) for item in value]
        if self.secret:
            return HIDDEN if value else value
        return _URL_CREDENTIALS.sub(f"{HIDDEN}@", value) if isinstance(value, str) else value

    def _items(self, text: str) -> object:
        if text.lstrip().startswith(('["', "[]", "[ ")) or re.fullmatch(
            r"\s*\[[\d.,\s]*\]\s*", text
        ):
            try:
                return json.loads(text)
            except ValueError:
                raise UsageError(
                    f"{self.variable} begins like a JSON array but is not one"
                ) from None
        # Commas belong to the syntax of a client key.
        return (text if self.secret else text.replace(",", " ")).split()

    def _read(self, given: object) -> object:
        """What text stands for. Whatever makes no sense is left for `_checked` to refuse."""
        if isinstance(self._item, inspect.StrType):
            # TOML's `weights_version = 7`. A float would not keep its spelling, as in 1.10.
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

    def _checked(self, value: object, given: object, where: str) -> object:
        items = value if isinstance(value, list) else [value]
        # Bytes that are not UTF-8 arrive as surrogates, which no message or header can carry.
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
        if isinstance(kind, inspect.StrType):
            return f"text of at most {kind.max_length} characters" if kind.max_length else "text"
        return "true or false"


@dataclass(frozen=True)
class Group:
    """A settings struct under a heading of the help. A command sets `without` by itself."""

    name: str
    struct: type[Struct]
    without: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (self.struct.__doc__ or "").partition("\n")[0]

    @cached_property
    def options(self) -> list[Option]:
        return [option for option in options_of(self.struct) if option.key not in self.without]


def options_of(struct: type[Struct]) -> list[Option]:
    return [Option(field) for field in msgspec.structs.fields(struct)]


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about a misspelt word, or "" if nothing is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower[close[0]]}?" if close else ""


def _bare(kind: inspect.Type) -> inspect.Type:
    """A type without its metadata and its `| None`."""
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    if isinstance(kind, inspect.UnionType):
        return _bare(next(one for one in kind.types if not isinstance(one, inspect.NoneType)))
    return kind
