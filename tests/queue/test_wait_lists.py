"""Whatever a request waits for, one list holds it and accounts for the time."""

import pytest

from tests.routing.rig import Rig, ask, text
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED


def for_a_model(rig):
    return rig.send(ask(model="later"))


def for_an_engine(rig):
    rig.add("a", capacity=1)
    rig.send()
    return rig.send()


def for_a_retry(rig):
    rig.add("a")
    sent = rig.send()
    sent.refuse(REASON_ENGINE_FAILED)
    return sent


def for_another_replica(rig):
    rig.add("a")
    rig.beat("a", other_attempts=[{"id": 1, "began": {}}])
    return rig.send(ask(text(0, 20_000)))


def for_a_trial(rig):
    rig.add("a")
    sent = rig.send()
    rig.remove("a")
    rig.clock.advance(0.06)  # The backoff ends first.
    return sent


WAITS = {
    "model": for_a_model,
    "engine": for_an_engine,
    "backoff": for_a_retry,
    "stagger": for_another_replica,
    "trial": for_a_trial,
}


def lists_holding(rig, sent):
    return [name for name, each in rig.scheduler.lists.items() if sent.job in each.waiters]


@pytest.mark.parametrize("name", WAITS)
def test_a_waiting_request_is_in_one_list_until_its_client_leaves(name):
    sent = WAITS[name](rig := Rig())
    assert lists_holding(rig, sent) == [name]
    before, tries = sent.job.waits.seconds[name], sent.job.tries
    rig.clock.advance(0.01)
    sent.job.cancel()
    assert lists_holding(rig, sent) == []
    assert 0.01 <= sent.job.waits.seconds[name] - before + 1e-9 < 0.06
    rig.add("b")
    rig.clock.advance(60)
    assert sent.job.tries == tries


@pytest.mark.parametrize("name", WAITS)
def test_every_wait_ends_in_an_answer_once_an_engine_is_free(name):
    sent = WAITS[name](rig := Rig())
    rig.add("b", model="later" if name == "model" else "m")
    rig.clock.advance(1)
    assert lists_holding(rig, sent) == []
    assert sent.finish().has_ended and sent.failure is None
