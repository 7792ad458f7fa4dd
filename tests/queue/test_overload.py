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


@pytest.mark.parametrize("clients", ["deadline", "give up"])
@pytest.mark.parametrize("load", [3, 10])
@pytest.mark.parametrize(("slots", "seconds"), [(2, 0.5), (8, 2), (16, 4)])
def test_good_answers_stay_near_capacity_and_service_is_normal_afterwards(
    clients, load, slots, seconds
):
    fleet = Fleet(slots, seconds)
    fleet.offer(load, 60, clients)
    fleet.clock.advance(60)
    assert fleet.good(until=60) >= 0.95 * fleet.rate * (60 - seconds)
    assert max(fleet.refusal_times(arrived_after=30)) < 3
    fleet.clock.advance(seconds + 2)
    after = fleet.arrive(clients)
    fleet.clock.advance(0.5)
    assert after.engine


@pytest.mark.parametrize("load", [3, 10])
def test_patient_clients_are_all_served_in_order(load):
    fleet = Fleet()
    fleet.offer(load, 20)
    fleet.clock.advance(25 * load)
    assert fleet.good(until=25 * load) == len(fleet.sent) > 60 * load
    starts = [sent.job.launched_at for sent in fleet.sent]
    assert starts == sorted(starts)


def test_500_requests_to_an_idle_engine_are_all_answered():
    fleet = Fleet(slots=32, seconds=5)
    for number in range(500):
        fleet.clock.call_later(number / 100, fleet.arrive)
    fleet.clock.advance(100)
    assert fleet.good(until=100) == 500


@pytest.mark.parametrize(("streams", "seconds"), [(2, 35), (4, 900)])
def test_long_streams_take_turns_on_one_slot(streams, seconds):
    rig = Rig()
    rig.add("a", capacity=1)
    for sent in [rig.send() for _ in range(streams)]:
        rig.clock.advance(seconds)
        assert sent.finish().failure is None


def test_a_cancelled_script_costs_another_scripts_requests_nothing():
    fleet = Fleet()
    cancelled = [fleet.arrive() for _ in range(100)]
    fleet.offer(5, 20)
    fleet.clock.call_later(5, lambda: [sent.job.cancel() for sent in cancelled])
    fleet.clock.advance(150)
    assert all(sent.has_ended and not sent.failure for sent in fleet.sent[100:])


def test_the_oldest_request_goes_first_again_when_clients_stop_giving_up():
    fleet = Fleet()
    burst = [fleet.arrive() for _ in range(100)]
    fleet.clock.call_later(2, lambda: [sent.job.cancel() for sent in burst[-10:]])
    fleet.offer(1.5, 60)
    fleet.clock.advance(35)
    assert all(sent.has_ended and not sent.failure for sent in burst[:90])


def test_a_long_deadline_is_refused_no_sooner_than_a_retry_could_follow():
    """A script with an SDK's defaults: a timeout of 600 s and two retries, for 900 s of work."""
    fleet = Fleet(slots=2, seconds=30)
    tries = {}

    def send(number):
        tries[fleet.send(ask(timeout={"seconds": 601})).job] = number

    def retry(job, failure):
        if failure and tries[job] < 3:
            fleet.clock.call_later(failure.retry_after, lambda: send(tries[job] + 1))

    fleet.plane.observers.append(observer := Observer())
    observer.ended = retry
    for _ in range(60):
        send(1)
    fleet.clock.advance(1000)
    assert fleet.good(until=1000) == 60
    assert min(fleet.refusal_times(-1)) > 500


def test_an_outage_ends_a_wait_after_30_s_however_long_it_has_been():
    rig = Rig()
    rig.add("a", capacity=1)
    rig.send()
    waiting = rig.send()
    rig.clock.advance(100)
    rig.beat("a", condition={"drained": True})
    rig.clock.advance(24)
    assert not waiting.has_ended
    rig.clock.advance(7)
    assert "no engine of 'm' is up: none came within 30 s" in waiting.failure.message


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
    fleet = Fleet(max_waiting_time=30)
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
    fleet.offer(10, 60, "give up", caller("flood"))
    fleet.offer(0.2, 60, "wait", calm)
    fleet.offer(1, 60, "wait", low)
    fleet.clock.call_later(30, lambda: [fleet.arrive("wait", calm) for _ in range(20)])
    fleet.clock.advance(100)
    assert not any(sent.failure for sent in fleet.sent if sent.job.caller is calm)
    assert any(40 < (x.job.launched_at or 0) < 60 for x in fleet.sent if x.job.caller is low)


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
    fleet.offer(10, 40, "give up")
    fleet.clock.advance(30)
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


def test_an_engine_that_asks_for_a_backoff_gets_it_and_so_do_clients():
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
