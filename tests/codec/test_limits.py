"""Counting a body's items without building them, and converting large bodies in slices."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.codec import large_requests, limits, slices
from data_plane.codec.jsontext import dump
from data_plane.codec.requests import decode_request, request_json
from data_plane.contract.failure import Failure

TEXTS = st.text('"\\{[,a\xe9', max_size=12)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=12,
)


def counts(value):
    """Containers, strings and commas."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str)), 0
    inner = map(counts, [*value, *value.values()] if isinstance(value, dict) else value)
    return tuple(map(sum, zip((1, 0, max(len(value) - 1, 0)), *inner, strict=True)))


@given(VALUES, st.integers(1, 9), st.booleans())
def test_items_are_counted_exactly_wherever_the_text_is_cut(value, piece, escaped):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_CHUNK_BYTES", piece)
        tally = limits.Tally()
        tally.add_json(json.dumps(value, ensure_ascii=escaped).encode())
    assert (tally._containers, tally._strings, tally._values) == counts(value)


def test_only_a_string_with_a_wide_character_is_charged_as_wide():
    plain = "a" * (4 << 20)
    apart, inside = dump(["\N{GRINNING FACE}", plain]), dump([plain + "\N{GRINNING FACE}"])
    assert (
        limits.parsing_bytes(apart)
        < 4 * len(plain)
        < 7 * len(plain)
        <= limits.parsing_bytes(inside)
    )


MESSAGE = {"content": [{"type": "text", "text": "é"}], "role": "user", "mine": None}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("chat", {"z": 1, "messages": [MESSAGE, {"role": "a", "content": "b"}] * 3, "n": 2}),
        ("chat", {"messages": [MESSAGE, MESSAGE, {"role": 5}]}),
        ("chat", {"messages": [MESSAGE, MESSAGE, 5]}),
        ("chat", {"messages": [], "input_ids": [1]}),
        ("chat", {"prompt_token_ids": [1]}),
        ("completion", {"stream": False, "prompt": "alone"}),
        ("completion", {"prompt": ["alone"]}),
        ("completion", {"prompt": list(range(30)), "stream": True}),
        ("completion", {"prompt": [*range(30), -1]}),
        ("completion", {"prompt": [*range(30), "mixed"]}),
        ("completion", {"prompt": ["mixed " * 3, *range(30)]}),
        ("completion", {"prompt": ["mixed " * 3, [1] * 9]}),
        ("embedding", {"input": [[1, 2, 3, 4, 5]] * 4, "user": "u"}),
        ("embedding", {"input": ["a", "b" * 20, ""] * 2}),
    ],
)
def test_a_body_comes_out_of_slices_as_it_does_whole(monkeypatch, kind, value):
    def outcome(decode):
        try:
            return decode(kind, json.dumps(value).encode())
        except Failure as failure:
            return failure.message

    monkeypatch.setattr(large_requests, "MAX_JSON_BYTES", 0)
    monkeypatch.setattr(slices, "_SLICE_BYTES", 8)
    monkeypatch.setattr(slices, "_SLICE_IDS", 4)
    request = outcome(large_requests.decode_any_size)
    assert request == outcome(decode_request)
    if not isinstance(request, str):
        written = slices.write_object(large_requests.large_request_json(request))
        assert written == dump(request_json(request)) == dump(value)
