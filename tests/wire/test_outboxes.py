from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_plane.contract.deltas import TEXT
from data_plane.wire.outbox import FRAME_BYTES, Assembler
from data_plane.wire.request_outbox import RequestOutbox
from data_plane.wire.steps import StepOutbox, deliver
from tests.harness.scripted import chat
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Start
from tokenplane.v1.output_pb2 import Output

SIZES = st.sampled_from([0, 3, 3, 60_000, 300_000, 700_000])
NEWS = st.lists(st.tuples(st.integers(1, 6), st.booleans(), SIZES, st.integers(0, 3)), max_size=25)


@given(NEWS)
def test_each_requests_news_arrives_whole_and_in_order(news):
    outbox, assembler = StepOutbox(AttachRequest), Assembler()
    sent, got = {id: [] for id in range(1, 7)}, {id: [] for id in range(1, 7)}
    sinks = {
        id: SimpleNamespace(
            delta=lambda text, number, *_, id=id: got[id].append((number, len(text))),
            output=lambda output, id=id: got[id].append((output.created, len(output.raw))),
        )
        for id in got
    }

    def write(count):
        for _ in range(count):
            if (data := outbox.take()) is None:
                return
            assert len(data) < 2 * FRAME_BYTES
            frame = AttachRequest.FromString(data)
            if frame.HasField("fragment"):
                frame = AttachRequest.FromString(assembler.add(frame.fragment) or b"")
            deliver(frame.step, sinks)

    for number, (id, is_delta, size, writes) in enumerate(news):
        sent[id].append((number, size))
        if is_delta:
            outbox.delta(id, "x" * size, number, TEXT, 0.0)
        else:
            outbox.output(id, Output(created=number, raw=bytes(size)))
        write(writes)
    write(1000)
    assert got == sent


def test_all_that_is_ready_travels_in_one_frame():
    outbox = StepOutbox(AttachRequest)
    for id in range(512):
        outbox.delta(id, "token", id, TEXT, 0.0)
    (frame,) = map(AttachRequest.FromString, outbox.frames())
    assert frame.step.ids == frame.step.token_ids == list(range(512))


def test_a_lone_surrogate_harms_no_other_request():
    outbox = StepOutbox(AttachRequest)
    outbox.delta(1, "a\ud83d", 0, TEXT, 0.0)
    outbox.delta(2, "é", 0, TEXT, 0.0)
    assert AttachRequest.FromString(outbox.take()).step.texts == ["a?", "é"]


def started(*sizes):
    outbox = RequestOutbox(AttachResponse)
    for id, size in enumerate(sizes):
        outbox.start(Start(id=id), chat("x" * size))
    return outbox


@given(st.integers(0, 40_000))
def test_a_start_is_framed_as_protobuf_would(size):
    frame = AttachResponse.FromString(started(size).take())
    assert frame == AttachResponse(starts=[Start(id=0, request=chat("x" * size))])


def test_a_cancel_overtakes_a_large_start():
    outbox = started(30 << 20)
    outbox.take()
    outbox.cancel(99)
    assert AttachResponse.FromString(outbox.take()).cancels == [99]


def test_a_cancelled_start_is_never_sent():
    outbox = started(5, 5, 1 << 20)
    outbox.cancel(0)
    outbox.cancel(2)
    (frame,) = map(AttachResponse.FromString, outbox.frames())
    assert [start.id for start in frame.starts] == [1]


def test_a_pause_never_overtakes_its_own_start():
    outbox = started(1 << 20)
    outbox.pause(0, True)
    *pieces, last = map(AttachResponse.FromString, outbox.frames())
    assert (pieces[-1].fragment.last, last.pauses) == (True, [0])


@pytest.mark.parametrize("frames_before", range(4, 12))
def test_a_cancel_among_many_large_starts_keeps_within_the_peers_limit(frames_before):
    outbox, assembler, whole = started(*[1 << 20] * 6), Assembler(), []
    for number, frame in enumerate(map(AttachResponse.FromString, outbox.frames())):
        for id in frame.cancels:
            assembler.discard(id)
        if frame.HasField("fragment") and assembler.add(frame.fragment):
            whole.append(frame.fragment.id)
        if number == frames_before:
            outbox.cancel(1)
    assert sorted(whole) == [0, 2, 3, 4, 5]
