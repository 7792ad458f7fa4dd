"""Compiles a JSON schema to a grammar that allows only values that are valid in the schema.

Like the engines' own grammars, it is stricter than the schema: for example, an object's properties
come in a fixed order. A schema with an unsupported constraint keyword is rejected. The one
exception is `oneOf`, which is treated as `anyOf`, as the engines do.
"""

import functools
import json
import re
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

from data_plane.sidecar.resume.grammar import strings
from data_plane.sidecar.resume.grammar.nodes import (
    Budget,
    Either,
    Node,
    Repeat,
    Unsupported,
    characters,
    either,
    optional,
    series,
)
from data_plane.sidecar.resume.grammar.numbers import Bound, Numbers

#: The limit keeps a small model from generating whitespace forever.
WHITESPACE = Repeat(characters(" \n\t"), 0, 64, re.compile(r"[ \n\t]*"))
_COMMA, _COLON = series(WHITESPACE, ",", WHITESPACE), series(WHITESPACE, ":", WHITESPACE)
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "boolean": set[str](),
    "null": set[str](),
}
_UNSUPPORTED = {
    *("multipleOf", "uniqueItems", "contains", "not", "if", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedProperties", "unevaluatedItems", "additionalItems", "$dynamicRef"),
}
_TYPE_SPECIFIC = set[str]().union(*_KEYWORDS.values())
_CONSTRAINTS = (
    _TYPE_SPECIFIC | _UNSUPPORTED | {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
)
_PYTHON_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
}


class Style(NamedTuple):
    """The choices in which the engines' grammars for the same schema differ."""

    required_first: bool = False
    #: The default of `additionalProperties` for an object that lists its properties.
    open_objects: bool = False


def grammar_of(schema: Any, style: Style, budget: Budget) -> Node:
    try:
        return series(WHITESPACE, _Compiler(schema, style, budget).value(schema))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Unsupported("it is malformed, or nested too deeply") from None


class _Compiler:
    def __init__(self, root: Any, style: Style, budget: Budget) -> None:
        self._root, self._style, self._budget = root, style, budget
        #: Compiled nodes by `$ref`, with "" for any value. Added before they are filled in, for
        #: cycles.
        self._shared: dict[str, Either] = {}
        self._numbers = Numbers(budget)
        self._matching = functools.cache(functools.partial(strings.matching, budget=budget))

    def value(self, schema: Any) -> Node:
        if schema is False:
            raise Unsupported("a part of it allows no value")
        own = self._constraints_of(schema)
        if unknown := sorted(key for key in _UNSUPPORTED & own.keys() if _is_in_use(key, own[key])):
            raise Unsupported(f"it uses {unknown[0]}")
        if own.keys() <= {"$ref"}:
            return self._once(own.get("$ref", ""))
        if "$ref" in own:
            return self.value(self._merged(self._find(own.pop("$ref")), own))
        if "allOf" in own:
            return self.value(self._merged(*own.pop("allOf"), own))
        if key := next((key for key in ("anyOf", "oneOf") if key in own), None):
            return either(self.value(self._merged(option, own)) for option in own.pop(key))
        named = own.get("type")
        kinds = [named] if isinstance(named, str) else list(dict.fromkeys(named or ()))
        if "const" in own or "enum" in own:
            return self._listed(own, kinds or list(_KEYWORDS))
        kinds = kinds or [kind for kind, keys in _KEYWORDS.items() if keys & own.keys()]
        return either(self._of_kind(kind, own) for kind in kinds or _KEYWORDS)

    def _constraints_of(self, schema: Any) -> dict[str, Any]:
        own = {} if schema is True else {key: schema[key] for key in _CONSTRAINTS & schema.keys()}
        self._budget.spend()
        for value in own.values():
            self._budget.spend_on(value)
        return own

    def _merged(self, *schemas: Any) -> dict[str, Any]:
        """Merge schemas into one. Raises Unsupported if two of them constrain the same thing."""
        merged: dict[str, Any] = {}
        for own in map(self._constraints_of, schemas):
            for group in (*({key} for key in own), _KEYWORDS["object"], {"items", "prefixItems"}):
                is_shared = group & own.keys() and group & merged.keys()
                if is_shared and not all(self._equal(own.get(x), merged.get(x)) for x in group):
                    raise Unsupported(f"it combines schemas that differ in {min(group)}")
            merged |= own
        return merged

    def _equal(self, one: Any, other: Any) -> bool:
        """`one == other`, within the budget."""
        if one is other:
            return True
        self._budget.spend_on(one)
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            one, other = list(one.values()), [other[key] for key in one]
        if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            self._budget.spend(len(one))
            return all(map(self._equal, one, other))
        return not isinstance(one, dict | list) and bool(one == other)

    def _once(self, reference: str) -> Node:
        if reference not in self._shared:
            shared = self._shared[reference] = Either()
            schema = self._find(reference) if reference else {"type": list(_KEYWORDS)}
            shared.options.append(self.value(schema))
        return self._shared[reference]

    def _find(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise Unsupported("it refers to another document")
        found = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found

    def _listed(self, schema: dict[str, Any], kinds: list[str]) -> Node:
        if beside := _TYPE_SPECIFIC & schema.keys():
            raise Unsupported(f"it has {min(beside)} beside a list of values")
        values = [schema["const"]] if "const" in schema else schema["enum"]
        types = {each for kind in kinds for each in _PYTHON_TYPES[kind]}
        return either(self._constant(value) for value in values if type(value) in types)

    def _constant(self, value: Any) -> Node:
        self._budget.spend()
        self._budget.spend_on(value)
        if isinstance(value, list):
            return _enclosed("[]", [self._constant(item) for item in value])
        if isinstance(value, dict):
            pairs = [series(self._constant(k), _COLON, self._constant(v)) for k, v in value.items()]
            return _enclosed("{}", pairs)
        spellings = dict.fromkeys(json.dumps(value, ensure_ascii=each) for each in (False, True))
        return either(map(series, spellings))

    def _of_kind(self, kind: str, schema: dict[str, Any]) -> Node:
        self._budget.spend()
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return series('"', self._string(schema), '"')
            case "number" | "integer":
                return self._numbers.between(*_bounds(schema), kind == "integer")
        return either(map(series, {"boolean": ("true", "false"), "null": ("null",)}[kind]))

    def _string(self, schema: dict[str, Any]) -> Node:
        has_length = "minLength" in schema or "maxLength" in schema
        if has_length + ("pattern" in schema) + ("format" in schema) > 1:
            raise Unsupported("a string has more than one of a length, a pattern and a format")
        if "format" in schema and schema["format"] not in strings.FORMATS:
            raise Unsupported("a string has an unknown format")
        if pattern := schema.get("pattern") or strings.FORMATS.get(schema.get("format", "")):
            return self._matching(pattern)
        return strings.any_text(*_counts(schema, "Length"))

    def _array(self, schema: dict[str, Any]) -> Node:
        least, most = _counts(schema, "Items")
        first = [self.value(each) for each in schema.get("prefixItems", ())][:most]
        if (further := schema.get("items", True)) is False or most == len(first):
            if least > len(first):
                raise Unsupported("a part of it allows no value")
            return _enclosed("[]", first)
        item, may_be_empty = self.value(further), not (first or least)
        first = first or [item]
        more = Repeat(series(_COMMA, item), max(least - len(first), 0), most and most - len(first))
        filled = _enclosed("[]", first, more)
        return either([filled, _enclosed("[]", [])]) if may_be_empty else filled

    def _object(self, schema: dict[str, Any]) -> Node:
        listed, required = schema.get("properties") or {}, dict.fromkeys(schema.get("required", ()))
        further = schema.get("additionalProperties", self._style.open_objects or not listed)
        unlisted = {key: schema.get("additionalProperties", True) for key in required}
        properties = listed | {key: each for key, each in unlisted.items() if key not in listed}
        names = list(properties)
        if self._style.required_first:
            names.sort(key=lambda name: name not in required)
        # Build from the last property backwards. `rest` is what may follow the current property,
        # and `firsts` are the alternatives for the object's first property.
        rest, firsts = series(), list[Node]()
        if further is not False:
            key = series('"', strings.any_text_except(names, self._budget), '"')
            pair = series(key, _COLON, self.value(further))
            rest = Repeat(series(_COMMA, pair))
            firsts = [series(pair, rest)]
        for name in reversed(names):
            if properties[name] is False and name not in required:
                continue
            pair = series(self._constant(name), _COLON, self.value(properties[name]))
            later = series(_COMMA, pair)
            if name in required:
                firsts = []
            firsts.append(series(pair, rest))
            rest = series(later if name in required else optional(later), rest)
        filled = [_enclosed("{}", [either(reversed(firsts))])] if firsts else []
        return either(filled if required else [*filled, _enclosed("{}", [])])


def _enclosed(brackets: str, items: list[Node], *more: Node) -> Node:
    parts = [part for item in items for part in (_COMMA, item)][1:]
    return series(
        brackets[0], WHITESPACE, *parts, *more, *([WHITESPACE] if items else ()), brackets[1]
    )


def _is_in_use(keyword: str, value: Any) -> bool:
    return not (keyword == "uniqueItems" and value is False)


def _counts(schema: dict[str, Any], of: str) -> tuple[int, int | None]:
    least, most = int(schema.get(f"min{of}", 0)), schema.get(f"max{of}")
    if least < 0 or (most is not None and most < least):
        raise Unsupported("a part of it allows no value")
    return least, None if most is None else int(most)


def _bounds(schema: dict[str, Any]) -> tuple[Bound | None, Bound | None]:
    lows, highs = (
        [Bound(Decimal(str(schema[key])), key[0] == "e") for key in keys if key in schema]
        for keys in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    )
    tightest = min(highs, key=lambda each: (each.value, not each.is_exclusive), default=None)
    return max(lows, default=None), tightest
