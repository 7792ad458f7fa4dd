"""Engines that hang while they look healthy, under default settings and a virtual clock."""

from collections import defaultdict

import pytest

from control_plane.jobs.observer import Observer
from tests.routing.rig import Rig, ask, text
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.step_pb2 import End

NEVER = 1e9
PROMPT = text(0, 1000)


class Fleet(Rig, Observer):
    """Each engine takes `gap[name]` for a token or a check, and `prefill[name]` for a prompt.

    `slow` is a prompt, and the seconds for which it pauses everything on any engine that gets it.
    """

    slow = None, 0

    def __init__(self, names="ab", **profile):
        super().__init__(control={"stall_timeout": 10})
        self.gap, self.prefill = dict.fromkeys(names, 0.1), dict.fromkeys(names, 0.1)
        self.checks, self.states, self._next = [], set(), {}
        self._paused_until = defaultdict(float)
        self.plane.observers.append(self)
        for name in names:
            self.add(name, abilities={"resumes": True, "silent_when_plain": True}, **profile)
        self._step()

    def attempt_started(self, attempt):
        done = attempt.job.transcript.deltas if attempt.job.streamed else 0
        self._next[attempt] = [self.clock.now() + self.prefill[attempt.engine.name], done]
        if attempt.job.request.completion.prompts[0].text == self.slow[0]:
            self._paused_until[attempt.engine.name] = self.clock.now() + self.slow[1]

    def _step(self):
        now = self.clock.now()
        self.clock.call_later(0.1, self._step)
        for name, link in self.links.items():
            self.states.add(self.engines[name].state)
            for frame in map(AttachResponse.FromString, link.outbox.frames()):
                self.checks += [[name, each.id, now] for each in frame.commands]
        for check in self.checks:
            name, id, since = check
            if now < self._paused_until[name]:
                continue
            if id and now - since >= max(self.gap[name], self.prefill[name]):
                check[1] = 0
                self.links[name].handle(AttachRequest(results=[{"id": id}]))
        for attempt, (since, tokens) in list(self._next.items()):
            if now < self._paused_until[attempt.engine.name]:
                continue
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


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("seconds", [15, 60, 200])
@pytest.mark.parametrize("tokens", [10, 100_000])
def test_a_slow_prefill_that_pauses_its_engine_is_never_cut(tokens, seconds, stream):
    fleet = Fleet("abcd", capacity=8)
    fleet.warm()
    others = [fleet.send(ask(f"other {number}", 100)) for number in range(8)]
    fleet.clock.advance(1)
    fleet.slow = (prompt := text(2, tokens)), seconds
    slow = fleet.send(ask(prompt, 5, stream=stream))
    first = slow.engine
    fleet.clock.advance(seconds + 2)
    assert (slow.has_ended, slow.failure, slow.engine) == (True, None, first)
    assert slow.job.tries <= 2
    fleet.clock.advance(seconds + 20)
    assert [(each.failure, each.job.transcript.deltas) for each in others] == [(None, 100)] * 8
    assert not (fleet.plane.health.trials.suspicions or fleet.plane.jobs)
    assert {(each.state, each.leases) for each in fleet.engines.values()} == {("ready", 0)}


def hedged(fleet, **fields):
    """A request whose engine "a" has frozen before the first token."""
    fleet.gap["a"] = NEVER
    sent = fleet.send(ask(max_tokens=30, **fields))
    fleet.beat("a", condition={"trouble": "no response", "frozen": True})
    fleet.clock.advance(1.05)
    return sent


def thaw(fleet, name):
    fleet.gap[name] = 0.1
    fleet.beat(name, condition={})


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("winner", "ab")
def test_the_attempt_that_answers_first_is_kept(winner, stream):
    fleet = Fleet()
    fleet.gap["b"] = NEVER
    sent = hedged(fleet, stream=stream)
    assert [engine.leases for engine in fleet.engines.values()] == [1, 1]
    thaw(fleet, winner)
    fleet.clock.advance(7)
    assert (sent.engine, sent.has_ended, sent.failure) == (winner, True, None)
    assert [engine.leases for engine in fleet.engines.values()] == [0, 0]


@pytest.mark.parametrize("loser", "ab")
def test_either_attempt_may_fail(loser):
    fleet = Fleet()
    fleet.gap["b"] = NEVER
    sent = hedged(fleet)
    fleet.remove(loser)
    fleet.clock.advance(60)
    thaw(fleet, *fleet.links)
    fleet.clock.advance(7)
    assert (sent.has_ended, sent.failure, sent.job.transcript.deltas) == (True, None, 30)


def test_requests_wait_for_an_only_engine_that_is_frozen_but_not_for_one_that_is_down():
    fleet = Fleet("a")
    running, waiting = hedged(fleet), fleet.send()
    fleet.clock.advance(200)
    thaw(fleet, "a")
    fleet.clock.advance(7)
    assert [(x.has_ended, x.failure) for x in (running, waiting)] == [(True, None)] * 2
    fleet.beat("a", condition={"trouble": "connection refused"})
    refused = fleet.send()
    fleet.clock.advance(35)
    assert "no engine" in refused.failure.message


def test_a_client_that_leaves_cancels_both_attempts():
    fleet = Fleet()
    fleet.gap["b"] = NEVER
    hedged(fleet).job.cancel()
    assert [engine.leases for engine in fleet.engines.values()] == [0, 0]


def test_a_cancelled_pair_does_not_start_its_own_second_attempt():
    rig, transfers = Rig(control={"stall_timeout": 10}), [{"method": "kv"}]
    rig.add("a", role="ROLE_PREFILL", transfers=transfers)
    rig.add("decode", role="ROLE_DECODE", transfers=transfers, capacity=1)
    sent = rig.send()
    rig.add("b", role="ROLE_PREFILL", transfers=transfers)
    rig.beat("a", condition={"trouble": "no response", "frozen": True})
    rig.clock.advance(1.5)
    assert rig.plane.waiting() == [sent.job]
    sent.job.cancel()
    assert [engine.leases for engine in rig.engines.values()] == [0, 0, 0]


def test_a_second_attempt_that_is_still_queued_is_withdrawn_when_the_first_answers():
    fleet = Fleet(capacity=1)
    fleet.gap["a"] = NEVER
    sent, blocker = fleet.send(ask(max_tokens=30)), fleet.send(ask("long", 1000))
    fleet.beat("a", condition={"trouble": "no response", "frozen": True})
    fleet.clock.advance(5)
    assert fleet.plane.waiting() == [sent.job]
    thaw(fleet, "a")
    fleet.clock.advance(7)
    assert (sent.has_ended, sent.failure, sent.job.tries) == (True, None, 1)
    assert not (blocker.has_ended or fleet.plane.waiting())


@pytest.mark.parametrize(("frozen", "seconds"), [(True, 10), (False, 320)])
def test_a_second_attempt_leaves_an_engine_that_hangs_too(frozen, seconds):
    fleet = Fleet("abc", capacity=8)
    fleet.warm()
    fleet.gap["b"] = NEVER
    fleet.beat("c", condition={"drained": True})
    sent = hedged(fleet)
    fleet.beat("c", condition={})
    fleet.beat("b", condition={"trouble": "no response" * frozen, "frozen": frozen})
    fleet.clock.advance(seconds)
    assert (sent.engine, sent.has_ended, sent.failure) == ("c", True, None)


def test_a_regenerated_answer_that_differs_ends_only_the_second_attempt():
    fleet = Fleet("a")
    sent = fleet.send(ask(max_tokens=30))
    fleet.clock.advance(1)
    fleet.add("b")
    fleet.gap, fleet.prefill["b"] = {"a": NEVER, "b": NEVER}, 0.1
    fleet.beat("a", condition={"trouble": "no response", "frozen": True})
    fleet.clock.advance(1.5)
    sent.job.running.delta("different", 1, 0, 0.0)
    assert (sent.has_ended, fleet.engines["b"].leases) == (False, 0)
    thaw(fleet, "a")
    fleet.clock.advance(7)
    assert (sent.engine, sent.failure, sent.job.transcript.deltas) == ("a", None, 30)
