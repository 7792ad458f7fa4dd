"""The benchmarks' figures count only if their check notices a damaged answer."""

import pytest

from benchmarks import http_engine
from benchmarks.answers import Question, fault_of
from benchmarks.load import Faults, Streams, crowd
from benchmarks.processes import Processes, free_port

QUESTION = Question.distinct(tokens=5, stream=True)


def events():
    """The role, five tokens and [DONE], as the HTTP engine sends them."""
    chat = http_engine.Chat([http_engine.Message(QUESTION.prompt)], QUESTION.tokens, stream=True)
    lines = b"".join(http_engine.writes(chat)).splitlines()
    return [line + b"\n\n" for line in lines if line.startswith(b"data:")]


def fault(sent, status=200):
    return fault_of(QUESTION, status, b"".join(sent))


def test_a_whole_answer_passes_also_with_comments():
    assert fault(events()) is None
    assert fault([b": waiting\n\n", *events()]) is None


@pytest.mark.parametrize(
    "order",
    [
        pytest.param([0, 2, 3, 4, 5, 6], id="first token lost"),
        pytest.param([0, 1, 2, 4, 5, 6], id="a token lost"),
        pytest.param([0, 1, 2, 3, 4, 6], id="last token lost"),
        pytest.param([0, 1, 2, 2, 3, 4, 5, 6], id="a token repeated"),
        pytest.param([0, 1, 2, 2, 4, 5, 6], id="one repeated in place of another"),
        pytest.param([0, 1, 3, 2, 4, 5, 6], id="two swapped"),
    ],
)
def test_wrong_tokens_are_corruption(order):
    sent = events()
    assert fault([sent[at] for at in order]).corrupted


def test_a_change_of_id_is_corruption():
    assert fault(events()[:3] + events()[3:]).corrupted


def test_a_missing_finish_reason_is_corruption():
    assert fault([event.replace(b'"length"', b"null") for event in events()]).corrupted


def test_the_answer_to_another_question_is_corruption():
    other = Question("something else", QUESTION.tokens, stream=True)
    assert fault_of(other, 200, b"".join(events())).corrupted


def test_visible_failures_are_not_corruption():
    sent, error = events(), b'data: {"error":{"message":"gone"}}\n\n'
    for failure in (fault(sent[:-1]), fault([*sent[:3], error, sent[-1]]), fault([], status=503)):
        assert failure is not None and not failure.corrupted


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.processes.BUILD", tmp_path)
    with Processes("engine") as processes:
        port = free_port()
        process = processes.python("benchmarks.http_engine", port, 0.002)
        await process.listens(port)
        yield process, port


async def test_every_token_is_counted_over_sockets(engine):
    process, port = engine
    before = process.cpu()
    streams = Streams(port, count=8, tokens=10, ramp=0)
    plain = await crowd(port, 2, lambda client: client.ask(Question.distinct(3, stream=False)))
    faults = Faults([*await streams.replies, *plain])
    assert (faults.checked, faults.total) == (10, 0)
    assert (streams.progress.tokens, streams.progress.flowing) == (80, 0)
    assert process.cpu() > before


async def test_streams_of_a_killed_server_are_failures(engine):
    process, port = engine
    streams = Streams(port, count=4, tokens=50_000, ramp=0)
    await streams.all_flowing()
    process.kill()
    faults = Faults(await streams.replies)
    assert (faults.total, faults.corrupted) == (4, 0)


async def test_a_client_that_hangs_up_at_any_moment_can_ask_again(engine):
    _, port = engine

    async def hang_up_then_ask(client):
        for microseconds in range(0, 3000, 50):
            await client.ask(Question.distinct(1000, stream=True), timeout=microseconds / 1e6)
        return await client.ask(Question.distinct(3, stream=True))

    assert Faults(await crowd(port, 4, hang_up_then_ask)).total == 0
