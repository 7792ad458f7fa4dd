"""A schema costs linear work or is refused within a budget, and ordinary schemas are continued."""

import asyncio
import contextlib
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.contract.failure import Failure
from data_plane.sidecar.resume import constraint
from data_plane.sidecar.resume.constraint import Constraint, take_constraint
from data_plane.sidecar.resume.grammar import gbnf
from data_plane.sidecar.resume.grammar.nodes import Budget, OneOf, without
from tests.harness.waiting import until
from tests.harness.work import assert_linear

SAFE = 2**53 - 1
SAFE_INTEGER = {"type": "integer", "minimum": -SAFE, "maximum": SAFE}


def object_of(schemas):
    properties = {f"p{n}": schema for n, schema in enumerate(schemas)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def all_required(schemas):
    schema = object_of(schemas)
    return schema | {"required": list(schema["properties"])}


def letters(count):
    return "".join(chr(0x4E00 + 2 * n) for n in range(count))


def pattern(text):
    return {"type": "string", "pattern": text}


def repeated(count, definition, **beside):
    """A `$ref` with other keywords beside it is compiled again for each use."""
    use = {"$ref": "#/$defs/d"} | (beside or {"type": definition["type"]})
    return object_of([use] * count) | {"$defs": {"d": definition}}


LINEAR = {
    "negated class": lambda n: (pattern(f"[^{letters(n)}]*"), '"' + "\u9fa0" * n),
    "repeated class": lambda n: (object_of([pattern(f"[^{letters(n)}]")] * n), "{"),
    "distinct bounds": lambda n: (
        object_of(SAFE_INTEGER | {"minimum": -at} for at in range(n)),
        "{",
    ),
    "optional properties": lambda n: (object_of([{"type": "null"}] * 2 * n), "{"),
    "open object": lambda n: ({"required": list(letters(n))}, "{"),
}
# Each is a part of size n that is used n times.
BUDGETED = {
    "long constant": lambda n: repeated(n, {"type": "string", "const": "x" * 2000 * n}),
    "other types in an enum": lambda n: repeated(
        n, {"type": "null", "enum": [None, *[1] * 99 * n]}
    ),
    "repeated types": lambda n: repeated(n, {"type": ["null"] * 99 * n}, minimum=1),
    "forbidden properties": lambda n: repeated(n, object_of([False] * 99 * n)),
    "repeated names": lambda n: repeated(n, {"type": "object", "required": ["a"] * 99 * n}),
    "empty schemas": lambda n: repeated(n, {"type": "null", "allOf": [{}] * n}),
    "equal subschemas": lambda n: repeated(n, {"const": [[0] * n]}, const=[[0] * n]),
}


def attempt(schema, text):
    with contextlib.suppress(Failure):
        Constraint(schema, text)


@pytest.mark.parametrize("shape", LINEAR.values(), ids=LINEAR)
def test_the_work_is_linear(shape):
    def prepare(size):
        schema, text = shape(size)
        return lambda: Constraint(schema, text)

    assert_linear(prepare, 15)


@pytest.mark.parametrize("shape", BUDGETED.values(), ids=BUDGETED)
def test_each_use_of_a_large_definition_is_charged(shape, monkeypatch):
    monkeypatch.setattr(constraint, "_SCHEMA_STEPS", 2000)
    assert Constraint(shape(3), "{").grammar
    with pytest.raises(Failure, match="too complex"):
        Constraint(shape(50), "{")


def test_a_long_tail_is_not_written_once_for_each_parse(monkeypatch):
    def prepare(size):
        choices = {"anyOf": [{"const": f"a{n}"} for n in range(size)]}
        schema = {"prefixItems": [choices, {"const": "x" * 100 * size}], "items": False}
        return lambda: attempt(schema, '["a')

    monkeypatch.setattr(gbnf, "_MAX_WRITTEN_CHARS", 10_000)
    assert_linear(prepare, 25)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (all_required([SAFE_INTEGER] * 5000), {f"p{n}": n * (-10) ** 11 for n in range(50)}),
        (object_of(SAFE_INTEGER | {"minimum": n} for n in range(300)), {"p0": 0, "p299": 299}),
        (object_of([{"type": "string", "format": "date-time"}] * 999), {}),
        (object_of([pattern(f"[^{letters(1900)}]+")] * 50), {"p0": "free text"}),
        ({"type": "array", "items": {"enum": [f"v{n}" for n in range(5000)]}}, ["v4999"]),
    ],
    ids=range(5),
)
def test_a_large_ordinary_schema_is_continued(schema, value):
    text = json.dumps(value)
    remaining = Constraint(schema, text[:-1])
    assert remaining.grammar.startswith("root ::=")
    remaining.check("," if "required" in schema else text[-1], "required" not in schema)


RANGES = st.lists(st.lists(st.integers(0, 20), min_size=2, max_size=2).map(sorted).map(tuple))


@given(RANGES, RANGES)
def test_ranges_are_subtracted_like_sets(kept, removed):
    def members(ranges):
        return {code for first, last in ranges for code in range(first, last + 1)}

    node = OneOf(without(kept, removed))
    assert {code for code in range(22) if chr(code) in node} == members(kept) - members(removed)


async def test_compilation_stops_when_the_client_leaves(monkeypatch):
    started, left, outcomes, spend = threading.Event(), threading.Event(), [], Budget.spend

    def pausing(budget, steps=1):
        started.set()
        left.wait(30)
        try:
            outcomes.append(spend(budget, steps))
        except asyncio.CancelledError:
            outcomes.append("stopped")
            raise

    monkeypatch.setattr(Budget, "spend", pausing)
    body = {"response_format": {"schema": object_of([SAFE_INTEGER] * 100)}}
    task = asyncio.create_task(take_constraint(body, "{"))
    await until(started.is_set)
    task.cancel()
    await asyncio.wait([task])
    left.set()
    assert await until(lambda: outcomes) == ["stopped"]
