"""Reading, validating and ordering the lines of an input file."""

import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.batches import lines
from control_plane.batches.plan import plan_of
from data_plane.facade.batches.endpoints import BatchEndpoints
from tests.batches.rig import CHAT, jsonl, line, names

BOM = b"\xef\xbb\xbf"


async def pages(data, size=1 << 20):
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def plan(data, endpoint=CHAT):
    return await plan_of(pages(data), endpoint, BatchEndpoints(None), 100_000)


async def running_order(data, endpoint=CHAT):
    made = await plan(data, endpoint)
    assert not made.errors
    return [
        lines.parse(data[made.offsets[x] :][: made.sizes[x]], endpoint).custom_id
        for lane in made.lanes.values()
        for x in lane
    ]


@given(st.lists(st.sampled_from([b"a", b"bcd", b" ", b"\r", b"\n"])), st.integers(1, 9))
async def test_lines_do_not_depend_on_where_pages_end(pieces, size):
    data = b"".join(pieces)
    found = [x async for group in lines.split(pages(data, size), 5) for x in group]
    stripped = enumerate((text.lstrip() for text in data.split(b"\n")), 1)
    expected = [(number, text if len(text) <= 5 else None) for number, text in stripped if text]
    assert [(x.number, x.text) for x in found] == expected
    assert all(data.startswith(x.text, x.offset) for x in found if x.text)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda data: BOM + data,
        lambda data: BOM + b"\r\n" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n \t\n"),
        lambda data: data.replace(b"\n", b"\n" + BOM),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"content", "\u2028\x85".encode()),
    ],
)
async def test_files_as_editors_save_them_are_accepted(rewrite):
    assert await running_order(rewrite(jsonl("abc"))) == ["a", "b", "c"]


def changed(**fields):
    return json.dumps(line("b") | fields).encode()


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        (b'{"custom_id": "b",', "invalid_json_line", "not one whole JSON object"),
        (b"[1]", "invalid_json_line", "must be a JSON object"),
        (changed().replace(b"user", b"\xe9"), "invalid_json_line", "not UTF-8"),
        (b'{"body":' + b"[" * 50_000, "invalid_json_line", "not one whole JSON object"),
        (changed(custom_id="\ud800"), "invalid_json_line", "surrogate"),
        (changed(custom_id=None), "missing_required_parameter", "has no custom_id"),
        (changed(body=None), "missing_required_parameter", "has no body"),
        (changed(custom_id=7), "invalid_value", "string"),
        (changed(body="hi"), "invalid_value", "object as its body"),
        (changed(method="GET"), "invalid_method", "POST"),
        (changed(url="/v1/embeddings"), "mismatched_url", CHAT),
        (changed(custom_id="a"), "duplicate_custom_id", "'a' of line 1"),
        (changed(padding="x" * 100_000), "line_too_large", "--max-body-bytes"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
async def test_an_invalid_line_is_reported_with_its_number(text, code, words):
    (error,) = (await plan(jsonl("a") + b"\r\n" + text + b"\n" + jsonl("c"))).errors
    assert (error.line, error.code) == (3, code)
    assert error.message.startswith("line 3 ") and words in error.message


async def test_the_number_of_lines_and_of_errors_is_limited():
    data = b"".join(
        b'{"custom_id":"%d","method":"POST","url":"/v1/embeddings","body":{}}\n' % number
        for number in range(50_005)
    )
    (error,) = (await plan(data, "/v1/embeddings")).errors
    assert (error.line, error.code) == (50_001, "too_many_tasks")
    assert len((await plan(b"x\n" * 1000)).errors) == 100
    assert [error.code for error in (await plan(b"\n" * 3_000_000)).errors] == ["empty_file"]


@pytest.mark.parametrize("endpoint", [CHAT, "/v1/completions", "/v1/responses"])
async def test_lines_with_a_shared_prefix_run_together(endpoint):
    def request(system, document, question):
        rest = f"{document * 900} {question}"
        body = {
            CHAT: {"messages": [{"content": system * 900}, {"content": rest}]},
            "/v1/completions": {"prompt": system * 900 + rest},
            "/v1/responses": {"input": rest, "instructions": system * 900},
        }
        return line(system + document + question, endpoint, **body[endpoint])

    requests = [request(*parts) for parts in itertools.product("ABC", "123", "xyz")]
    random.Random(0).shuffle(requests)
    order = await running_order(jsonl(requests), endpoint)
    assert len(list(itertools.groupby(order, lambda name: name[0]))) == 3
    assert len(list(itertools.groupby(order, lambda name: name[:2]))) == 9


async def test_short_prompts_keep_their_order():
    assert await running_order(jsonl(names("n", 600))) == names("n", 600)
