"""Requests that crash engines, and the innocent ones beside them, under a virtual clock."""

from functools import partial
from random import Random

import pytest

from control_plane.admission.fingerprint import fingerprint_of
from control_plane.jobs.observer import Observer
from data_plane.contract.failure import Failure
from tests.routing.rig import MODEL, Rig, ask
from tokenplane.v1.engine_pb2 import AttachRequest, Hello
from tokenplane.v1.error_pb2 import (
    REASON_ENGINE_LOST,
    REASON_POISON,
    REASON_SHUTTING_DOWN,
    REASON_TIMEOUT,
)
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

STEP = 0.05
ABILITIES = {"resumes": True, "silent_when_plain": True}


class Fleet(Rig, Observer):
    """A prompt "poison N" crashes its engine at the answer's token N.

    With a `delay`, the engine is behind a sidecar, and its server exits that much later.
    """

    def __init__(self, engines=8, delay=0, **control):
        super().__init__(control=control)
        self.delay, self.crashed, self.dying, self._tokens = delay, [], set(), {}
        self.plane.observers.append(self)
        for number in range(engines):
            self.add(f"e{number}", abilities=ABILITIES)
        self._step()

    def add_sidecar(self, name):
        profile = {"name": name, "models": [{"name": MODEL}], "abilities": ABILITIES}
        hello = Hello(protocol_version=1, profile=profile, is_sidecar=True)
        self.links[name] = self.plane.attach(AttachRequest(hello=hello))

    def fail_attempts(self, name, reason=REASON_ENGINE_LOST, worked_until=None):
        for attempt in list(self.links[name].attempts.values()):
            end = Failure(reason, "the connection broke").end()
            if worked_until is not None:
                end.survived_seconds = max(worked_until - attempt.began_at, 0)
            attempt.end(end)

    def _crash(self, name, at):
        if self.delay:
            self.beat(name, condition={"trouble": "connection refused"})
            self.fail_attempts(name, worked_until=at)
        else:
            self.remove(name)

    def attempt_started(self, attempt):
        self._tokens[attempt] = attempt.job.past_deltas if attempt.job.streamed else 0

    def _step(self):
        self.clock.call_later(STEP, self._step)
        for attempt, done in list(self._tokens.items()):
            body, name = attempt.job.request.completion, attempt.engine.name
            if not attempt.open:
                del self._tokens[attempt]
            elif name in self.dying:
                continue
            elif body.prompts[0].text == f"poison {done}":
                self.crashed.append(name)
                self.dying.add(name)
                self.clock.call_later(self.delay, partial(self._crash, name, self.clock.now()))
            elif done == body.sampling.max_tokens:
                attempt.end(End(usage=Usage()))
            else:
                self._tokens[attempt] += 1
                if attempt.job.streamed:
                    attempt.delta("x", 1, 0, 0.0)

    def innocents(self, count, stream):
        sent = []
        for number in range(count):
            sent.append(self.send(ask(f"innocent {number}", 200, stream=stream)))
            self.clock.advance(2 / count)
        return sent


@pytest.mark.parametrize("delay", [0, 5])
@pytest.mark.parametrize("others_stream", [True, False])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("at", "others"), [(0, 0), (0, 40), (0, 400), (30, 0), (30, 40)])
def test_poison_takes_two_or_three_engines_and_the_innocent_finish(
    at, others, stream, others_stream, delay
):
    fleet = Fleet(delay=delay)
    innocents = fleet.innocents(others, others_stream)
    for _ in range(4):
        poison = fleet.send(ask(f"poison {at}", 100, stream=stream))
        fleet.clock.advance(30)
        assert poison.failure.reason == REASON_POISON
    crashes = 3 if at else 2
    assert len(fleet.crashed) == crashes and f"crashed {crashes} engines" in poison.failure.message
    assert [sent.failure for sent in innocents if sent.failure or not sent.has_ended] == []
    [entry] = fleet.plane.poison.listed()
    assert (list(entry.engines), b"poison" in entry.SerializeToString()) == (fleet.crashed, False)
    assert not any(engine.health.suspects for engine in fleet.engines.values())


def test_poison_is_found_though_its_client_leaves_and_sends_copies():
    fleet = Fleet(max_retries=1)
    assert fleet.send(ask("poison 0")).engine
    fleet.clock.advance(1)
    copies = [fleet.send(ask("poison 0", stream=number % 2)) for number in range(6)]
    fleet.clock.advance(5)
    assert ({sent.failure.reason for sent in copies}, len(fleet.crashed)) == ({REASON_POISON}, 2)
    assert fleet.send(ask("poison 0", 0)).engine, "other parameters make another request"


def test_poison_is_let_in_again_when_it_is_cleared_or_its_time_is_over():
    fleet = Fleet(poison_time=100)
    for forget in (lambda x: fleet.plane.poison.clear([x]), lambda x: fleet.clock.advance(100)):
        fleet.send(ask("poison 0"))
        fleet.clock.advance(5)
        [entry] = fleet.plane.poison.listed()
        forget(entry.hash)
        assert not fleet.plane.poison.listed()
    assert len(fleet.crashed) == 4 and fleet.send(ask("poison 0")).engine


@pytest.mark.parametrize(
    ("stream", "deaths", "seconds"), [(True, 5, 0.4), (True, 9, 11), (False, 5, 11)]
)
def test_a_long_answer_survives_unrelated_deaths(stream, deaths, seconds):
    fleet = Fleet(10)
    sent = fleet.send(ask("innocent", 3000, stream=stream))
    for death in range(deaths):
        # Unary answers are told from poison by the times at which their engines die.
        fleet.clock.advance(seconds * (1 if stream or death % 2 else 4))
        fleet.remove(sent.engine)
    fleet.clock.advance(160)
    assert (sent.has_ended, sent.failure, sent.job.tries) == (True, None, deaths + 1)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("seconds", [(10, 10), (2, 2), (0.2, 10), (10, 0.2), (15, 12)])
def test_two_unrelated_crashes_do_not_convict_a_long_request(seconds, stream):
    fleet = Fleet(3)
    sent = fleet.send(ask("innocent", 600, stream=stream))
    for gap in seconds:
        fleet.clock.advance(gap)
        fleet.remove(sent.engine)
    fleet.clock.advance(31)
    assert (sent.has_ended, sent.failure, sent.job.tries) == (True, None, 3)


def announce_shutdown(fleet, name):
    fleet.beat(name, condition={"stopping": True})
    fleet.fail_attempts(name, REASON_SHUTTING_DOWN)


def kill_while_stopping(fleet, name):
    fleet.beat(name, condition={"stopping": True})
    fleet.remove(name)


def drain_behind_a_sidecar(fleet, name):
    fleet.beat(name, condition={"trouble": "connection refused"})
    fleet.clock.advance(2)
    fleet.fail_attempts(name, worked_until=0)


def lose_the_sidecar(fleet, name):
    fleet.remove(name)


def miss_heartbeats(fleet, name):
    fleet.links.pop(name).close(Failure(REASON_TIMEOUT, "no heartbeat"))


def time_out(fleet, name):
    fleet.beat(name, condition={"trouble": "its probes time out"})
    for attempt in list(fleet.links[name].attempts.values()):
        attempt.fail(Failure(REASON_TIMEOUT, "silent"))


def crash(fleet, name):
    fleet.beat(name, condition={"trouble": "connection refused"})
    fleet.fail_attempts(name)


NO_CRASHES = [
    announce_shutdown,
    kill_while_stopping,
    drain_behind_a_sidecar,
    lose_the_sidecar,
    miss_heartbeats,
    time_out,
]


@pytest.mark.parametrize("stop", NO_CRASHES)
def test_only_a_crash_makes_a_suspect(stop):
    fleet = Fleet(3)
    for name in list(fleet.links) if stop is lose_the_sidecar else ():
        fleet.add_sidecar(name)
    sent = fleet.send(ask("innocent", 600, stream=False))
    for _ in range(2):
        fleet.clock.advance(0.5)
        stop(fleet, sent.engine)
        assert not fleet.plane.health.trials.suspicions
    fleet.clock.advance(31)
    assert (sent.has_ended, sent.failure, sent.job.tries) == (True, None, 3)


@pytest.mark.parametrize("stop", [*NO_CRASHES[:-1], crash])
@pytest.mark.parametrize("first", [0.5, 10])
@pytest.mark.parametrize(("engines", "requests"), [(4, 1), (4, 4), (4, 12), (8, 8)])
def test_long_unary_requests_outlast_a_rolling_restart(engines, requests, first, stop):
    """That holds even if each engine is killed, so that its restart looks like a crash."""
    fleet = Fleet(0)
    for name in (names := [f"e{number}" for number in range(engines)]):
        fleet.add_sidecar(name)
    sent = [fleet.send(ask(f"innocent {x}", 600, stream=False)) for x in range(requests)]
    fleet.clock.advance(first)
    while names:  # The order is the worst for the first request.
        names.remove(name := sent[0].engine if sent[0].engine in names else names[0])
        stop(fleet, name)
        fleet.clock.advance(5)
        if stop in (crash, drain_behind_a_sidecar):
            fleet.beat(name, condition={})
        else:
            fleet.add_sidecar(name)
        fleet.clock.advance(5)
    fleet.clock.advance(45)
    assert [(each.has_ended, each.failure) for each in sent] == [(True, None)] * requests
    assert not fleet.plane.poison.listed()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("count", [1, 200])
def test_engines_that_die_together_convict_no_one(count, stream):
    fleet = Fleet(3)
    innocents = fleet.innocents(count, stream)
    fleet.remove("e0")
    fleet.clock.advance(0.06)
    fleet.remove("e1")
    fleet.clock.advance(40)
    assert [sent.failure for sent in innocents if sent.failure or not sent.has_ended] == []


def test_nothing_is_lost_while_an_engine_dies_every_second():
    fleet, rng, sent = Fleet(12), Random(0), []
    for second in range(40):
        for number in range(20):
            sent.append(fleet.send(ask(f"{second} {number}", rng.randint(50, 400))))
            fleet.clock.advance(STEP)
        fleet.remove(rng.choice(list(fleet.links)))
        fleet.add(f"new{second}", abilities={"resumes": True})
    fleet.clock.advance(30)
    assert [each.failure for each in sent if each.failure or not each.has_ended] == []
    assert max(each.job.tries for each in sent) > 4


def test_a_copy_of_a_long_innocent_suspect_waits_only_for_a_while():
    fleet = Fleet(3)
    first = fleet.send(ask("innocent", 3000, stream=False))
    fleet.clock.advance(60)
    fleet.remove(first.engine)
    fleet.clock.advance(1)
    copy = fleet.send(ask("innocent", 3000, stream=False))
    fleet.clock.advance(10.1)
    assert copy.engine and first.job.tries == 2


def test_a_form_has_the_same_hash_under_any_boundary():
    def hashed(boundary, sound):
        body = f"--{boundary}\r\n\r\n{sound}\r\n--{boundary}--".encode()
        relay = {"path": "/a", "body": body, "content_type": f"form; boundary={boundary}"}
        request = Request(relay=relay)
        return fingerprint_of(request, "m", Rig("a").demand(request).prompt)

    assert hashed("one", "x") == hashed("other", "x") != hashed("one", "y")
