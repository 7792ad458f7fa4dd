"""Which background requests run and which yield, under a virtual clock."""

from collections import Counter
from copy import copy

import pytest

from control_plane.jobs.records import State
from control_plane.observe.background import background_status
from tests.routing.rig import MODEL, Rig, ask, caller, text
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND, PRIORITY_LOW, Request

RESUMES = {"resumes": True}


def flex(prompt="hi", **fields):
    return ask(prompt, priority=PRIORITY_BACKGROUND, **fields)


def fill(rig, count, **fields):
    """Send background requests, and let the stages of growth pass."""
    sent = [rig.send(flex(**fields)) for _ in range(count)]
    rig.clock.advance(1)
    return sent


def running(requests):
    return [each.job.state is State.RUNNING for each in requests]


def with_engine(capacity, abilities=RESUMES, **settings):
    rig = Rig(**settings)
    rig.add("a", capacity=capacity, abilities=abilities)
    return rig


def test_background_work_takes_the_free_slots_and_no_more():
    rig = with_engine(6)
    interactive = rig.send().first_token()
    sent = fill(rig, 8)
    assert running(sent) == [True] * 5 + [False] * 3
    interactive.finish()
    rig.clock.advance(0.1)
    assert running(sent) == [True] * 6 + [False] * 2


def test_even_a_low_request_preempts_at_once_the_attempt_with_the_least_to_compute_again():
    rig = with_engine(3)
    sent = [rig.send(flex(text(n, tokens))) for n, tokens in enumerate((900, 300, 290))]
    rig.clock.advance(1)
    for each in [*sent, *[sent[2]] * 50]:
        each.first_token()
    assert rig.send(ask(priority=PRIORITY_LOW)).engine == "a"
    assert running(sent) == [True, False, True]
    assert sent[1].job.past_attempts[-1].outcome == "preempted"


def test_an_interactive_request_preempts_nothing_while_a_slot_is_free():
    rig = with_engine(3)
    sent = [each.first_token() for each in fill(rig, 2)]
    rig.send()
    rig.clock.advance(1)
    assert all(running(sent)) and not rig.plane.totals.preemptions


def test_preemption_is_no_fault_however_often_it_happens():
    rig = with_engine(1, control={"max_retries": 1, "max_resumptions": 0, "breaker_failures": 1})
    [sent] = fill(rig, 1)
    budget, health = vars(rig.plane._context.retry_budget), rig.engines["a"].health
    for _ in range(30):
        sent.first_token()
        interactive, before = rig.send(), dict(budget)
        rig.clock.advance(0.01)
        interactive.finish()
        rig.clock.advance(0.1)
        assert budget == before
    assert sent.job.request.completion.resume.choices[0].text == "x" * 30
    assert sent.finish().has_ended and sent.failure is None
    assert (sent.job.retries, sent.job.resumptions, rig.plane.totals.preemptions) == (0, 0, 30)
    assert rig.engines["a"].health == health and not rig.plane.health.trials.suspicions


def test_a_preempted_answer_is_charged_once():
    rig, team = with_engine(1), caller("t", tokens_per_day=10_000)
    sent = rig.send(flex(stream=False), team).first_token()
    rig.send().finish()
    rig.clock.advance(2)
    sent.finish(prompt_tokens=7, completion_tokens=2)
    assert (sent.job.tries, sent.job.charge, sent.job.charged_tokens <= 9) == (2, (7, 0, 2), True)


def test_a_stream_that_cannot_be_continued_keeps_its_slot():
    rig = with_engine(1, abilities={})
    sent = fill(rig, 1)[0].first_token()
    interactive = rig.send()
    assert running([sent, interactive]) == [True, False]
    sent.finish()
    assert interactive.engine == "a" and sent.failure is None
    interactive.finish()
    assert (rig.engines["a"].leases, rig.engines["a"].background) == (0, 0)


def test_an_interactive_request_goes_around_a_stream_that_cannot_be_continued():
    rig = with_engine(1, abilities={})
    sent = fill(rig, 1)[0].first_token()
    rig.add("b", capacity=9)
    assert rig.spread([ask()] * 4) == {"b": 4} and running([sent]) == [True]


def test_an_unseen_answer_that_cannot_be_continued_restarts_but_is_the_last_choice():
    rig = with_engine(2)
    continued, restarted = rig.send(flex(text(0, 2000))), rig.send(flex(stream=False))
    rig.clock.advance(1)
    continued.first_token()
    restarted.job.running.delta("thinking", 1, 1, 0.0)  # The engine continues only text.
    first = rig.send()
    assert running([continued, restarted]) == [False, True]
    second = rig.send()
    assert running([first, second, restarted]) == [True, True, False]
    first.finish(), second.finish()
    rig.clock.advance(60)
    assert running([restarted]) == [True]
    assert not restarted.job.request.completion.HasField("resume")


def test_an_unseen_answer_restarts_if_its_weights_are_gone():
    rig = Rig()
    rig.add("a", capacity=1, abilities=RESUMES, weights_version="old")
    sent = fill(rig, 1, stream=False)[0].first_token()
    rig.send().job.cancel()
    rig.remove("a")
    rig.add("b", weights_version="new")
    rig.clock.advance(40)
    assert sent.engine == "b" and sent.finish().failure is None


def test_teams_share_spare_capacity_by_weight():
    rig = with_engine(1)
    teams = [caller("heavy", weight=3)] * 40 + [caller("light")] * 40
    waiting, served = [rig.send(flex(), team) for team in teams], Counter()
    for _ in range(41):
        [sent] = [each for each in waiting if each.job.state is State.RUNNING]
        served[sent.finish().job.caller.team] += 1
        rig.clock.advance(0.1)
    assert served == {"heavy": 31, "light": 10}


def test_waiting_background_work_is_neither_refused_nor_in_the_way():
    control = {"max_concurrency": 3, "request_timeout_secs": 100, "first_token_timeout": 1e6}
    rig = with_engine(1, max_queue=3, max_waiting_time=30, control=control)
    interactive, sent = rig.send(), fill(rig, 3)
    assert rig.plane.demands() == {MODEL: 1}
    for _ in range(20):
        rig.clock.advance(20)
        interactive, earlier = rig.send(), interactive
        assert earlier.finish().failure is None and interactive.engine == "a"
    assert not any(each.has_ended for each in sent)
    assert rig.send(flex()).failure.reason == error.REASON_OVER_LIMIT
    interactive.finish()
    rig.clock.advance(99)
    assert running(sent) == [True, False, False]
    rig.clock.advance(3)
    assert sent[0].failure.reason == error.REASON_TIMEOUT


def test_a_full_queue_does_not_refuse_a_preempted_request():
    rig = with_engine(1, max_queue=0)
    sent = fill(rig, 1)[0].first_token()
    interactive = rig.send()
    rig.clock.advance(1)
    assert rig.send(flex()).failure.reason == error.REASON_OVER_LIMIT
    interactive.finish()
    rig.clock.advance(1)
    assert sent.finish().failure is None


def test_background_work_fails_once_no_engine_has_been_up_for_a_while():
    rig = with_engine(1)
    rig.beat("a", condition={"drained": True})
    [sent] = fill(rig, 1)
    rig.clock.advance(40)
    assert sent.failure.reason == error.REASON_UNAVAILABLE


def test_the_slots_of_an_engine_without_a_capacity_are_learned_from_its_gauges():
    rig = with_engine(0)
    sent = fill(rig, 8)
    for each in sent[:4]:
        each.first_token()
    rig.beat("a", load={"running": 4, "waiting": 4})
    assert running(sent) == [True] * 4 + [False] * 4
    rig.send().first_token()
    assert sum(running(sent)) == 3
    rig.clock.advance(3)
    assert sum(running(sent)) == 4  # One more is tried.
    rig.beat("a", load={"running": 5})
    rig.clock.advance(1)
    assert all(running(sent))


def test_a_busy_reply_to_background_work_holds_no_interactive_request_back():
    rig = with_engine(0)
    [sent] = fill(rig, 1)
    sent.refuse(error.REASON_BUSY)
    assert rig.send().finish().engine == "a"
    rig.clock.advance(1)
    assert sent.finish().failure is None and sent.job.retries == 0


@pytest.mark.parametrize("has_conversation", [True, False])
def test_finished_lines_do_not_push_an_idle_conversation_out_of_the_cache(has_conversation):
    rig = Rig()
    rig.add("a", abilities=RESUMES, kv_memory_tokens=100_000)
    if has_conversation:
        rig.send(ask(text("conversation", 50_000))).finish()
    rig.clock.advance(70)
    written = 0
    for number in range(20):
        sent = rig.send(flex(text(number, 10_000)))
        rig.clock.advance(0.1)
        if not sent.engine:
            break
        written += 10_000
        sent.finish()
    assert written == (30_000 if has_conversation else 200_000)
    rig.clock.advance(120)
    assert sent.engine == "a"


def test_background_work_yields_its_kv_memory():
    rig = Rig()
    rig.add("a", abilities=RESUMES, kv_memory_tokens=100_000)
    sent = []
    for number in range(4):
        sent.append(rig.send(flex(text(number, 20_000))))
        rig.clock.advance(2)
        sent[-1].first_token()
    interactive = rig.send(ask(text("large", 50_000)))
    assert interactive.engine == "a" and sum(running(sent)) == 2


def send_small_lines(rig, count):
    """Send a line every two seconds, and finish it six seconds after it has started."""
    sent, started = [], []
    for number in range(count):
        sent.append(rig.send(flex(text(f"{rig.clock.now()} {number}", 10_000))))
        rig.clock.advance(2)
        fresh = [x for x in sent if x.job.state is State.RUNNING and x not in started]
        started += [each.first_token() for each in fresh]
        yield sent
        if number >= 3 and (unfinished := [x for x in started if not x.has_ended]):
            unfinished[0].finish()


def test_small_lines_do_not_overtake_a_large_prompt_for_ever():
    rig = Rig()
    rig.add("a", abilities=RESUMES, kv_memory_tokens=100_000)
    for sent in send_small_lines(rig, 30):
        if len(sent) == 3:
            large = rig.send(flex(text("large", 85_000)))
        elif len(sent) == 10:
            assert not large.engine and all(each.engine for each in sent)
    assert large.engine == "a"


def test_a_large_prompt_that_a_conversation_keeps_out_holds_up_no_small_line():
    rig = Rig(control={"first_token_timeout": 1e6})
    rig.add("a", abilities=RESUMES, kv_memory_tokens=100_000)
    conversation = rig.send(ask(text("conversation", 30_000))).first_token()
    large = rig.send(flex(text("large", 70_000)))
    for _ in range(20):
        rig.clock.advance(2)
        conversation.first_token()
    small = rig.send(flex())
    rig.clock.advance(1)
    assert running([large, small]) == [False, True]


@pytest.mark.parametrize("is_embedding", [False, True])
def test_lines_without_a_first_token_fill_an_engine_without_a_capacity(is_embedding):
    rig = with_engine(0, abilities={"embeds": True})
    embedding = Request(embedding={"model": MODEL, "inputs": [{"text": "hi"}]})
    embedding.priority = PRIORITY_BACKGROUND
    sent = [rig.send(copy(embedding) if is_embedding else flex()) for _ in range(50)]
    rig.clock.advance(1)
    assert all(running(sent))


def test_a_pair_is_preempted_whole_for_either_of_its_slots():
    rig = Rig()
    for name, role in ("p", ROLE_PREFILL), ("d", ROLE_DECODE):
        rig.add(name, role=role, capacity=1, abilities=RESUMES, transfers=[{"method": "kv"}])
    [sent] = fill(rig, 1)
    assert sent.pair == ("p", "d")
    interactive = rig.send()
    assert interactive.pair == ("p", "d") and running([sent]) == [False]
    assert [engine.leases for engine in rig.engines.values()] == [1, 1]
    interactive.job.cancel()
    rig.clock.advance(1)
    assert sent.pair == ("p", "d")


def test_nothing_is_polled_once_the_background_work_has_ended():
    rig = with_engine(1)
    fill(rig, 1)[0].finish()
    rig.clock.advance(1)
    assert not rig.scheduler.lists["background"].is_active


def test_the_share_of_the_slots_is_reported():
    rig = with_engine(4)
    fill(rig, 5)
    rig.send()
    status = background_status(rig.plane)
    assert (status.running, status.share, status.waiting, status.preemptions) == (3, 0.75, 2, 1)
