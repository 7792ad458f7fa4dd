"""Framing, and the per-token path."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.contract.deltas import TEXT
from data_plane.sidecar.stream.template import Shape, Template
from data_plane.sidecar.upstream.events import EventSplitter, data_of
from data_plane.sidecar.upstream.splice import Splice

STREAM = ': hello\n\ndata: {"a":"é"}\n\nevent: x\ndata:{"b":\ndata: 2}\n\n\ndata: [DONE]\n\n'


class Deltas(list):
    """The attempt that a template of `first` sends to."""

    def __init__(self, first, with_id):
        shape = Shape(TEXT, ["content"], "token_ids" if with_id else "")
        self._template = Template.of(first.strip(), shape, self)

    def unchecked_deltas(self):
        return self, 1

    def delta(self, id, text, token_id, kind, timestamp):
        self.append((text, token_id))

    def offer(self, event):
        return self._template.send(b"before%bafter" % event, 6, 6 + len(event))


def delta(text, token_id=None, **fields):
    ids = {} if token_id is None else {"token_ids": [token_id]}
    choice = {"delta": {"content": text} | fields, "finish_reason": None} | ids
    return b"data: " + json.dumps({"id": "x", "choices": [choice]}).encode() + b"\n\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_events_are_the_same_however_the_bytes_are_cut(line_end):
    stream = STREAM.replace("\n", line_end).encode()
    cuts = [[stream[:at], stream[at:]] for at in range(len(stream))]
    for pieces in [*cuts, [bytes([byte]) for byte in stream]]:
        splitter = EventSplitter(1024)
        data = [data_of(event) for piece in pieces for event in splitter.feed(piece)]
        assert list(filter(None, data)) == ['{"a":"é"}'.encode(), b'{"b":\n 2}', b"[DONE]"]


@given(st.text(min_size=1), st.text(min_size=1), st.none() | st.integers(0, 300_000))
def test_a_template_reads_the_text_and_id_that_a_parser_would(first, text, token_id):
    with_id = token_id is not None
    sent = Deltas(delta(first, 7 if with_id else None), with_id)
    assert sent.offer(delta(text, token_id))
    assert sent == [(text, token_id if with_id else -1)]


@pytest.mark.parametrize(
    "other",
    [
        delta("a", 1, tool_calls="b"),
        delta(None, 1),
        delta("a"),
        delta("a", 2**40),
        delta("a", 1).replace(b"[1]", b"[1, 2]"),
        delta("a", 1).replace(b"null", b'"stop"'),
    ],
)
def test_a_chunk_with_any_other_news_fits_no_template(other):
    sent = Deltas(delta("a", 1), True)
    assert not sent.offer(other)
    assert not sent


@given(st.data(), st.text("ab", min_size=1, max_size=12), st.text("ab", min_size=1, max_size=4))
def test_a_splice_stops_where_one_engine_would_have(data, text, stop):
    """The first engine held back what might begin the stop string."""
    end = text.find(stop) if stop in text else len(text)
    broke = data.draw(st.integers(0, min(end + len(stop), len(text)) - 1))
    sent = max(broke - len(stop) + 1, 0)
    splice, got = Splice(text[:sent], text[sent:broke], [stop], keep_stop=False), text[:sent]
    rest = text[broke:].split(stop)[0] if end >= broke else text[broke:]
    for at, character in enumerate(rest or [""]):
        got += splice.pass_on(character, last=at >= len(rest) - 1) if splice.open else character
        if splice.finish:
            break
    assert got == text[:end]
