"""Engines that hang while they look healthy, under default settings and a virtual clock."""

import pytest

from control_plane.jobs.observer import Observer
from tests.routing.rig import Rig, ask, text
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.step_pb2 import End

NEVER = 1e9
PROMPT = text(0, 1000)


class Fleet(Rig, Observer):
    """Each engine takes `gap[name]` for a token or a check, and `prefill[name]` for a prompt."""

    def __init__(self, names="ab", **profile):
        super().__init__(control={"stall_timeout": 10})
        self.gap, self.prefill = dict.fromkeys(names, 0.1), dict.fromkeys(names, 0.1)
        self.checks, self.states, self._next = [], set(), {}
        self.plane.observers.append(self)
        for name in names:
            self.add(name, abilities={"resumes": True, "silent_when_plain": True}, **profile)
        self._step()

    def attempt_started(self, attempt):
        self._next[attempt] = [self.clock.now() + self.prefill[attempt.engine.name], 0]

    def _step(self):
        now = self.clock.now()
        self.clock.call_later(0.1, self._step)
        for name, link in self.links.items():
            self.states.add(self.engines[name].state)
            for frame in map(AttachResponse.FromString, link.outbox.frames()):
                self.checks += [[name, each.id, now] for each in frame.commands]
        for check in self.checks:
            name, id, since = check
            if id and now - since >= max(self.gap[name], self.prefill[name]):
                check[1] = 0
                self.links[name].handle(AttachRequest(results=[{"id": id}]))
        for attempt, (since, tokens) in list(self._next.items()):
            if attempt.open and now - since >= self.gap[attempt.engine.name]:
                self._next[attempt] = now, tokens + 1
                if attempt.job.streamed:
                    attempt.delta("x", 1, 0, 0.0)
                if tokens + 1 == attempt.job.request.completion.sampling.max_tokens:
                    attempt.end(End(usage=Usage()))

    def warm(self):
        """The engine that has PROMPT in its cache."""
        sent = self.send(ask(PROMPT))
        self.clock.advance(2)
        return sent.engine


@pytest.mark.parametrize("stream", [True, False])
def test_when_clients_give_up_first_the_next_try_goes_elsewhere(stream):
    fleet = Fleet()
    hung = fleet.warm()
    fleet.gap[hung] = NEVER
    first = fleet.send(ask(PROMPT, stream=stream))
    fleet.clock.advance(2)
    first.job.cancel()
    tries = [fleet.send(ask(PROMPT, stream=stream)) for _ in range(7)]
    assert first.engine == hung and hung not in {sent.engine for sent in tries}
    fleet.clock.advance(12)
    assert fleet.engines[hung].state == "stalled"
    fleet.gap[hung] = 0.1
    fleet.clock.advance(1)
    assert (fleet.engines[hung].state, fleet.engines[hung].health.degraded) == ("ready", False)


def test_a_sound_engine_keeps_its_conversation_when_a_client_gives_up():
    fleet = Fleet()
    warm = fleet.warm()
    first = fleet.send(ask(PROMPT, 1000, stream=False))
    fleet.clock.advance(5)
    first.job.cancel()
    fleet.clock.advance(0.3)
    assert fleet.send(ask(PROMPT)).engine == warm


@pytest.mark.parametrize(("stream", "profile"), [(True, {}), (False, {"capacity": 8})])
def test_the_requests_of_a_stalled_engine_move(stream, profile):
    fleet = Fleet(**profile)
    sent = fleet.send(ask(max_tokens=30, stream=stream))
    fleet.clock.advance(1)
    fleet.gap[hung := sent.engine] = NEVER
    fleet.clock.advance(12.5 if stream else 18)
    assert sent.engine != hung
    fleet.clock.advance(7)
    assert (sent.has_ended, sent.failure, fleet.engines[hung].state) == (True, None, "stalled")


@pytest.mark.parametrize("condition", [{"drained": True}, {"trouble": "its probes time out"}])
def test_an_engine_that_takes_no_new_work_is_judged_too(condition):
    fleet = Fleet()
    sent = fleet.send(ask(max_tokens=30))
    fleet.clock.advance(1)
    fleet.gap["a"] = NEVER
    fleet.beat("a", condition=condition)
    fleet.clock.advance(20)
    assert (sent.engine, sent.has_ended, sent.failure) == ("b", True, None)


def test_the_only_engine_keeps_its_requests_however_silent_it_is():
    fleet = Fleet("a")
    sent = fleet.send(ask(max_tokens=30))
    fleet.clock.advance(1)
    fleet.gap["a"] = NEVER
    fleet.clock.advance(100)
    assert (sent.job.tries, sent.has_ended, fleet.checks) == (1, False, [])


@pytest.mark.parametrize("slots", [0, 1, 8])
@pytest.mark.parametrize("case", ["long prefill", "long unary answer", "slow fleet"])
def test_healthy_silence_is_no_fault(case, slots):
    fleet = Fleet(capacity=slots)
    if case == "long prefill":
        fleet.prefill["a"], request = 200, ask(text(1, 50_000), 5)
    elif case == "long unary answer":
        request = ask(max_tokens=1000, stream=False)
        fleet.prefill["a"] = 100 if slots < 8 else 0.1  # A check would wait for the only slot.
    else:
        fleet.gap, request = {"a": 25, "b": 25}, ask(max_tokens=8)
    sent = fleet.send(request)
    fleet.clock.advance(330)
    assert (sent.engine, sent.has_ended, sent.failure, sent.job.tries) == ("a", True, None, 1)
    assert fleet.states == {"ready"}


@pytest.mark.parametrize("gauge", ["kv_usage", "computed_tokens"])
def test_an_engine_that_reports_progress_is_not_stalled_until_the_progress_stops(gauge):
    fleet = Fleet(capacity=8)
    sent = fleet.send(ask(max_tokens=30))
    fleet.clock.advance(1)
    fleet.gap["a"] = NEVER
    for chunk in range(1, 30):
        load = {gauge: chunk / 100 if gauge == "kv_usage" else chunk}
        fleet.beat("a", load=load)
        fleet.clock.advance(2)
    assert (sent.job.tries, fleet.states, fleet.checks) == (1, {"ready"}, [])
    for _ in range(7):
        fleet.beat("a", load=load)
        fleet.clock.advance(2)
    assert (sent.engine, fleet.engines["a"].state) == ("b", "stalled")
