"""More load than the engines can serve, under default settings and a virtual clock."""

from random import Random

import pytest

from control_plane.jobs.observer import Observer
from data_plane.access.callers import ANONYMOUS
from data_plane.contract.failure import Failure
from tests.routing.rig import Rig, ask, caller
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW, Progress
from tokenplane.v1.step_pb2 import End

PATIENCE = 8


class Fleet(Rig, Observer):
    """Two engines whose answers take `seconds`, give or take a half."""

    def __init__(self, slots=8, seconds=2.0, **options):
        super().__init__(**options)
        self.rate, self.seconds = slots / seconds, seconds
        self.rng, self.sent, self.ended_at = Random(0), [], {}
        self.plane.observers.append(self)
        for name in "ab":
            self.add(name, capacity=slots // 2)

    def attempt_started(self, attempt):
        def finish():
            if attempt.open:
                attempt.delta("x", 1, 0, 0.0)
                attempt.end(End(usage=Usage()))

        self.clock.call_later(self.seconds * self.rng.uniform(0.5, 1.5), finish)

    def ended(self, job, failure):
        self.ended_at[job] = self.clock.now(), failure

    def arrive(self, clients="wait", caller=ANONYMOUS):
        request = ask(timeout={"seconds": PATIENCE}) if clients == "deadline" else ask()
        self.sent.append(sent := self.send(request, caller))
        if clients == "give up":
            self.clock.call_later(PATIENCE, sent.job.cancel)
        return sent

    def offer(self, load, seconds, *how):
        """Plan Poisson arrivals at so many times the capacity."""
        at = 0
        while (at := at + self.rng.expovariate(load * self.rate)) < seconds:
            self.clock.call_later(at, lambda: self.arrive(*how))

    def good(self, until):
        return sum(at <= until and not failure for at, failure in self.ended_at.values())

    def refusal_times(self, arrived_after):
        return [
            at - job.arrived_at
            for job, (at, failure) in self.ended_at.items()
            if failure and job.arrived_at > arrived_after
        ]


@pytest.mark.parametrize("clients", ["deadline", "give up", "wait"])
@pytest.mark.parametrize("load", [3, 10])
@pytest.mark.parametrize(("slots", "seconds"), [(2, 0.5), (8, 2), (16, 4)])
def test_good_answers_stay_near_capacity_and_service_is_normal_afterwards(
    clients, load, slots, seconds
):
    fleet = Fleet(slots, seconds)
    fleet.offer(load, 60, clients)
    fleet.clock.advance(60)
    assert fleet.good(until=60) >= 0.9 * fleet.rate * (60 - seconds)
    assert max(fleet.refusal_times(arrived_after=30)) < 3
    fleet.clock.advance(seconds + 2)
    after = fleet.arrive(clients)
    fleet.clock.advance(0.5)
    assert after.engine


def test_without_shedding_clients_that_give_up_get_next_to_nothing():
    fleet = Fleet(shed_overload=False)
    fleet.offer(3, 60, "give up")
    fleet.clock.advance(60)
    assert fleet.good(until=60) < 0.4 * fleet.rate * 60


@pytest.mark.parametrize("burst", ["at once", "three times the load"])
def test_a_burst_that_fits_is_queued_also_beside_further_traffic(burst):
    fleet = Fleet()
    if burst == "at once":
        for _ in range(int(26 * fleet.rate)):
            fleet.arrive()
    else:
        fleet.offer(3, 11)
        fleet.clock.advance(11)
    fleet.offer(0.6, 60)
    fleet.clock.call_later(5, fleet.sent[-1].job.cancel)  # One impatient client changes nothing.
    fleet.clock.advance(100)
    assert [sent.failure for sent in fleet.sent if sent.failure] == []
    assert (
        max(sent.job.launched_at - sent.job.arrived_at for sent in fleet.sent if sent.engine) > 15
    )


def test_of_a_burst_that_does_not_fit_the_excess_is_refused_early_and_told_the_true_wait():
    fleet = Fleet()
    burst = [fleet.arrive() for _ in range(int(70 * fleet.rate))]
    again = []

    def come_back(job, failure):
        if failure and job.arrived_at == 0:
            fleet.clock.call_later(failure.retry_after, lambda: again.append(fleet.arrive()))

    fleet.plane.observers.append(observer := Observer())
    observer.ended = come_back
    fleet.clock.advance(200)
    served = sum(sent.failure is None for sent in burst)
    assert served >= 27 * fleet.rate
    assert sorted(fleet.refusal_times(-1))[(len(burst) - served) // 2] < 12
    assert sum(sent.failure is None for sent in again) == len(burst) - served
    # They were not sent away for longer than it took.
    assert max(at for at, _ in fleet.ended_at.values()) < 100


def test_a_tight_deadline_behind_a_burst_is_refused_early_and_alone():
    fleet = Fleet()
    burst = [fleet.arrive() for _ in range(int(25 * fleet.rate))]
    fleet.clock.advance(6)
    hurried = fleet.arrive("deadline")
    fleet.clock.advance(1)
    assert hurried.failure.reason == error.REASON_UNAVAILABLE
    assert "overloaded" in hurried.failure.message and 10 < hurried.failure.retry_after < 30
    fleet.clock.advance(30)
    assert not any(sent.failure for sent in burst)


def test_a_flood_costs_another_caller_nothing_and_leaves_a_low_class_its_turns():
    fleet, calm, low = Fleet(), caller("calm"), caller("low", PRIORITY_LOW)
    fleet.offer(10, 60, "wait", caller("flood"))
    fleet.offer(0.2, 60, "wait", calm)
    fleet.offer(1, 60, "wait", low)
    fleet.clock.call_later(30, lambda: [fleet.arrive("wait", calm) for _ in range(20)])
    fleet.clock.advance(100)
    assert not any(sent.failure for sent in fleet.sent if sent.job.caller is calm)
    late = [sent for sent in fleet.sent if sent.job.caller is low and sent.job.arrived_at > 40]
    assert any(sent.engine for sent in late)


def test_the_wait_for_a_paused_model_is_no_overload_and_does_not_count():
    fleet = Fleet()
    for name in "ab":
        fleet.beat(name, condition={"paused": True})
    fleet.offer(0.25, 80)
    fleet.clock.advance(80)
    for name in "ab":
        fleet.beat(name, condition={})
    fleet.clock.advance(40)
    assert len(fleet.sent) > 60 and not any(sent.failure for sent in fleet.sent)


def test_the_request_of_a_lost_engine_is_not_shed():
    fleet = Fleet()
    fleet.offer(10, 40)
    fleet.clock.advance(20)
    victims = [sent for sent in fleet.sent if sent.engine == "a" and not sent.has_ended]
    fleet.remove("a")
    fleet.clock.advance(20)
    assert len(victims) == 4 and [sent.engine for sent in victims] == ["b"] * 4


@pytest.mark.parametrize("limit", [{"max_queue": 4}, {"control": {"max_concurrency": 5}}])
@pytest.mark.parametrize("newcomer", [caller("high", PRIORITY_HIGH), caller("other", PRIORITY_LOW)])
def test_one_key_cannot_fill_the_queue_for_the_others(limit, newcomer):
    rig, flood = Rig(**limit), caller("flood", PRIORITY_LOW)
    rig.add("a", capacity=1)
    running, *waiting, refused = [rig.send(ask(), flood) for _ in range(6)]
    assert refused.failure.reason == error.REASON_OVER_LIMIT
    welcome = rig.send(ask(), newcomer)
    assert [bool(sent.failure) for sent in (*waiting, welcome)] == [0, 0, 0, 1, 0]
    assert rig.send(ask(), flood).failure and not running.failure


@pytest.mark.parametrize("moved", [False, True])
def test_a_clients_own_resume_buys_no_priority(moved):
    rig = Rig(max_queue=2)
    rig.add("a", capacity=1, abilities={"resumes": True})

    def pretend():
        request = ask(moved=moved)
        request.completion.resume.choices.append(Progress(text="x", token_ids=[1], deltas=1))
        return rig.send(request, caller("low", PRIORITY_LOW))

    running, honest, pretender = rig.send(), rig.send(), pretend()
    assert pretend().failure.reason == error.REASON_OVER_LIMIT
    running.finish()
    assert (honest.engine, pretender.engine) == ("a", "")


def test_requests_wait_in_the_router_while_an_engine_has_a_queue_of_its_own():
    rig = Rig("a")
    running = [rig.send() for _ in range(3)]
    rig.beat("a", load={"running": 1, "waiting": 2, "saturated_at": 3})
    first, second = rig.send(), rig.send()
    assert (first.engine, second.engine) == ("", "")
    running[0].finish()
    assert (first.engine, second.engine) == ("a", "")
    rig.beat("a", load={"running": 3, "waiting": 0})
    assert second.engine == "a"


def test_an_engine_that_asks_for_a_rest_gets_it_and_clients_are_told():
    rig = Rig("a")
    first = rig.send()
    first.job.running.end(Failure(error.REASON_BUSY, "later", retry_after=20).end())
    rig.clock.advance(5)
    second = rig.send()
    assert (first.failure.retry_after, second.failure.retry_after, second.engine) == (20, 15, "")
    rig.clock.advance(14)
    third = rig.send()
    rig.clock.advance(1.1)
    assert third.engine == "a"


def test_a_keys_limits_tell_the_true_wait():
    rig, slow, few = (
        Rig("a"),
        caller("slow", requests_per_minute=2),
        caller("few", max_concurrency=1),
    )
    rig.send(ask(), slow), rig.send(ask(), slow)
    rig.clock.advance(10)
    assert rig.send(ask(), slow).failure.retry_after == pytest.approx(20, abs=0.01)
    rig.clock.advance(20.01)
    assert rig.send(ask(), slow).engine
    first = rig.send(ask(), few)
    rig.clock.advance(7)
    first.finish(), rig.send(ask(), few)
    assert rig.send(ask(), few).failure.retry_after == pytest.approx(7, abs=0.01)
