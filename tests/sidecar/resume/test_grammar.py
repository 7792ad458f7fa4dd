"""The grammar of what a schema still allows, against jsonschema and against llguidance's GBNF."""

import functools
import itertools
import json
from decimal import Decimal
from random import Random

import pytest
from jsonschema import Draft202012Validator, FormatChecker
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from data_plane.contract.failure import Failure
from data_plane.sidecar.resume.constraint import Constraint
from data_plane.sidecar.resume.grammar.matcher import Matcher
from data_plane.sidecar.resume.grammar.nodes import (
    Budget,
    Either,
    OneOf,
    Repeat,
    Series,
    Unsupported,
)
from data_plane.sidecar.resume.grammar.numbers import Bound, Numbers
from data_plane.sidecar.resume.grammar.schema import WHITESPACE, Style, grammar_of
from tests.harness import scripts

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SCHEMAS = [
    scripts.SCHEMA,
    {"type": "object"},
    True,
    {"properties": {"a": WHOLE, "ab": TEXT, 'q"': {"type": "null"}}, "required": ["ab"]},
    {"type": "object", "properties": {"a": WHOLE, "ab": False}, "additionalProperties": TEXT},
    {"type": "object", "required": ["x"], "additionalProperties": {"type": "boolean"}},
    {"type": "array", "items": {"type": ["number", "null"]}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [TEXT, WHOLE], "minItems": 2, "maxItems": 2},
    {"type": "array", "prefixItems": [TEXT], "items": WHOLE, "minItems": 3},
    {"type": "array", "maxItems": 0},
    {"anyOf": [{"const": {"k": [1, "é"]}}, {"enum": [1.5, None, "a\nb"]}, {"type": "boolean"}]},
    {"type": "string", "enum": ["a", 1]},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": r'^(ab|[^x-z]\d{2,3})+"?\\\W$'},
    *({"type": "string", "format": each} for each in ("uuid", "ipv4", "email")),
    {"type": "number", "exclusiveMinimum": -2.5, "maximum": 0.075},
    {"allOf": [{"$ref": "#/$defs/n"}], "maximum": 17, "$defs": {"n": WHOLE | {"minimum": -3}}},
]


def plenty():
    return Budget(10**7)


def written(node, rng, depth=0):
    """A random text of a grammar."""
    if isinstance(node, Series):
        return "".join(written(part, rng, depth + 1) for part in node.parts)
    if isinstance(node, Either):
        return written(node.options[-1] if depth > 30 else rng.choice(node.options), rng, depth + 1)
    if isinstance(node, Repeat):
        extra = 0 if depth > 30 else rng.choice(rng.blanks if node is WHITESPACE else (0, 1, 3))
        rounds = node.least + extra if node.most is None else min(node.least + extra, node.most)
        return "".join(written(node.part, rng, depth + 1) for _ in range(rounds))
    if isinstance(node, OneOf):
        first, last = rng.choice(node.ranges)
        return chr(rng.randint(first, min(last, first + 300)))
    return node.text


@functools.cache
def by_bytes():
    return LLTokenizer("byte")


def gbnf_takes(gbnf, text):
    matcher = LLMatcher(by_bytes(), gbnf_to_lark(gbnf), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("schema", SCHEMAS, ids=str)
def test_whatever_follows_a_cut_is_valid_and_the_original_may(schema):
    rng, validator = Random(1), Draft202012Validator(schema, format_checker=FormatChecker())
    for style in (Style(), Style(required_first=True, open_objects=True)) * 12:
        grammar = grammar_of(schema, style, plenty())
        # llguidance's lexer takes a space for the start of a comma, and so allows fewer of them.
        rng.blanks = (0,) if style == Style() else (0, 0, 1)
        text = written(grammar, rng)
        if "\\ud" not in text.lower():  # Two halves of a character count as one.
            validator.validate(json.loads(text))
        cut = rng.randrange(len(text))
        constraint = Constraint(schema, text[:cut])
        matcher = Matcher(grammar, plenty())
        assert matcher.feed(text[:cut])
        if style == Style():
            assert gbnf_takes(constraint.grammar, text[cut:])
            assert not gbnf_takes(constraint.grammar, text[cut:] + "]")
            constraint.check(text[cut:], has_stopped=True)
        stack, rest = rng.choice(matcher.stacks), ""
        while stack:
            node, done = stack.node, stack.done
            if isinstance(node, Series):
                node = Series(node.parts[done:])
            elif isinstance(node, Repeat):
                node = Repeat(node.part, max(node.least - done, 0), node.most and node.most - done)
            rest += written(node, rng)[done if hasattr(node, "text") else 0 :]
            stack = stack.below
        if "\\ud" not in (text[:cut] + rest).lower():
            validator.validate(json.loads(text[:cut] + rest))


@pytest.mark.parametrize("is_integer", [True, False])
def test_a_number_is_taken_just_if_it_is_within_its_bounds(is_integer):
    values = [
        Decimal(x) for x in ("-120", "-10.5", "-1", "0", "0.05", "0.5", "1", "9.99", "10", "105")
    ]
    bounds = [None, *(Bound(value, exclusive) for value in values for exclusive in (False, True))]
    steps = (-1, 0, 1) if is_integer else map(Decimal, ("-1", "-0.001", "0", "0.00", "0.01"))
    tried = {str(x + step) for step in steps for x in (map(int, values) if is_integer else values)}
    for low, high in itertools.product(bounds, bounds):
        try:
            grammar = Numbers(plenty()).between(low, high, is_integer)
        except Unsupported:
            grammar = Either()
        for text in tried | {"1000", "-1000"}:
            above = not low or (Decimal(text), False) >= low
            below = not high or (Decimal(text), high.is_exclusive) <= (high.value, False)
            matcher = Matcher(grammar, plenty())
            assert (matcher.feed(text) and matcher.may_end) == (above and below), (low, text, high)


def test_the_property_orders_of_all_engines_are_read():
    schema = {"properties": {"a": WHOLE, "b": WHOLE}, "required": ["b"]}
    for text in ('{"a": 1, "b"', '{"b": 1, "a"', '{"b": 1, "c"'):
        assert gbnf_takes(Constraint(schema, text).grammar, ": 2}")
    assert Constraint(schema, '{"b": 1}\n').grammar == ""


def nested(depth, make):
    return functools.reduce(lambda inner, _: make(inner), range(depth), WHOLE)


DOUBLING = {
    f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}", "type": "array"}] * 2} for n in range(40)
}


@pytest.mark.parametrize(
    ("schema", "text", "why"),
    [
        (WHOLE | {"multipleOf": 3}, "1", "uses multipleOf"),
        ({"$ref": "http://127.0.0.1:1/schema"}, "1", "another document"),
        ({"properties": 5}, "{", "malformed"),
        (TEXT | {"pattern": r"(a)\1"}, '"', "uses groupref"),
        (WHOLE | {"maximum": 1e300}, "1", "too many digits"),
        (WHOLE, "x", "does not conform to"),
        (nested(2000, lambda inner: {"items": inner}), "[", "nested too deeply"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d40": {}}}, "[", "too complex"),
        (TEXT | {"pattern": "((a?){999}){9999}"}, '"aaa', "too complex"),
        ({"enum": [f"{n:02000}" for n in range(900)]}, '"', "too large"),
    ],
    ids=range(10),
)
def test_a_schema_that_is_unknown_or_too_much_work_is_refused(schema, text, why):
    with pytest.raises(Failure, match=why):
        Constraint(schema, text)


def test_a_long_text_costs_few_steps():
    matcher = Matcher(grammar_of({"type": "object"}, Style(), plenty()), Budget(500))
    assert matcher.feed('{"file": "' + "x" * 10**6)


def test_an_engine_that_ignores_the_grammar_is_detected():
    for rest, has_stopped in (("7x", False), ("7", True)):
        with pytest.raises(Failure, match="does not conform to response_format"):
            Constraint(scripts.SCHEMA, '{"name": "", "tree": {"age": ').check(rest, has_stopped)
