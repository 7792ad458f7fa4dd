"""Waiting for a rate limit, under a virtual clock."""

from random import Random

import pytest

from control_plane.queue.limit_wait import REPLICA_GRACE_SECONDS
from tests.routing.rig import Rig, ask, text
from tests.teams.test_limits import callers
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT
from tokenplane.v1.history_pb2 import WAIT_REASON_RATE_LIMIT


def exhausted(keys=("key=1,team=t",), rig=None, **team):
    """A rig whose team has just used up its 6 requests a minute, which is one every 10 s."""
    rig = rig or Rig("a")
    keys = callers(*keys, **{"requests_per_minute": 6, "max_limit_wait": 30} | team)
    for _ in range(6):
        rig.send(ask(), keys[0]).finish()
    return rig, *keys


def states(sent):
    return "".join("x" if each.failure else "r" if each.engine else "w" for each in sent)


def test_requests_wait_in_order_and_those_that_cannot_start_in_time_are_refused_at_once():
    rig, key = exhausted()
    sent = [rig.send(ask(), key) for _ in range(4)]
    assert states(sent) == "wwwx"
    assert sent[0].job.waits.reason == WAIT_REASON_RATE_LIMIT
    assert (sent[3].failure.reason, sent[3].failure.retry_after) == (REASON_OVER_LIMIT, 40)
    assert rig.plane.demands() == {"m": 0}
    for expected in ("rwwx", "rrwx", "rrrx"):
        rig.clock.advance(10.01)
        assert states(sent) == expected
    assert sent[0].job.waits.seconds["limit"] == pytest.approx(10, abs=0.01)


def test_nothing_waits_by_default_or_beyond_its_own_deadline_or_for_a_daily_limit():
    rig, key = exhausted(max_limit_wait=0)
    assert rig.send(ask(), key).failure
    rig, key = exhausted()
    assert rig.send(ask(timeout={"seconds": 5}), key).failure.reason == REASON_OVER_LIMIT
    rig, (key,) = Rig("a"), callers("key=1,team=t", tokens_per_day=1, max_limit_wait=30)
    rig.plane.usage.__init__(lambda: 0)
    rig.send(ask(), key).finish(prompt_tokens=1)
    assert rig.send(ask(), key).failure


def test_a_cancelled_request_gives_up_its_turn_and_is_free():
    rig, key = exhausted()
    first, second = rig.send(ask(), key), rig.send(ask(), key)
    first.job.cancel()
    rig.clock.advance(10.01)
    assert second.engine and not first.engine
    assert rig.plane.usage.since_start()["t", "m"][0] == 6


def test_the_keys_of_a_team_take_turns():
    rig, greedy, modest = exhausted(("key=1,team=t", "key=2,team=t"))
    sent = [rig.send(ask(), key) for key in (greedy, greedy, greedy, modest)]
    rig.clock.advance(20.01)
    assert states(sent) == "rwwr"
    rig.clock.advance(10)
    assert states(sent) == "rrxr"


def test_a_key_at_its_own_limit_blocks_no_other():
    keys = "key=1,team=t,requests_per_minute=6", "key=2,team=t"
    rig, limited, other = exhausted(keys, requests_per_minute=7)
    assert states([rig.send(ask(), key) for key in (limited, limited, other)]) == "wwr"


def test_a_refund_admits_a_waiting_request_early():
    rig, (key,) = Rig("a"), callers("key=1,team=t", tokens_per_minute=3000, max_limit_wait=30)
    running, waiting = (rig.send(ask(text(number, 4000)), key) for number in range(2))
    rig.clock.advance(1)
    assert states([running, waiting]) == "rw"
    running.finish(prompt_tokens=2000)
    rig.clock.advance(0.01)
    assert waiting.engine


def test_the_wait_for_a_limit_does_not_shorten_the_wait_for_an_engine():
    rig = Rig(max_waiting_time=5)
    rig.add("a", capacity=1)
    rig, key = exhausted(rig=rig)
    blocker, sent = rig.send(), rig.send(ask(), key)
    rig.clock.advance(14)
    blocker.finish()
    assert sent.engine


def test_waiting_requests_are_bounded_and_crowd_out_no_other_team():
    rig, greedy, modest = exhausted(("key=1,team=t", "key=2,team=t"), Rig("a", max_queue=2))
    assert states([rig.send(ask(), key) for key in (greedy, greedy, greedy, modest)]) == "wxxw"
    rig, key = exhausted(rig=Rig("a", control={"max_concurrency": 2}))
    assert states([rig.send(ask(), key), rig.send(ask(), key), rig.send()]) == "wxr"
    rig, key = exhausted(max_concurrency=2)
    assert states([rig.send(ask(), key) for _ in range(3)]) == "wwx"


@pytest.mark.parametrize(("has_ended", "expected"), [(True, "r"), (False, "x")])
def test_a_request_on_another_replica_causes_a_refusal_only_if_it_goes_on(has_ended, expected):
    rig, (key,) = Rig("a"), callers("key=1,team=t", max_concurrency=1)
    (quota,) = rig.plane.quotas.of(key)
    quota.running_elsewhere["other"] = 1, 0
    sent = rig.send(ask(), key)
    rig.clock.advance(0.1)
    if has_ended:
        quota.running_elsewhere.clear()
        quota.on_release()
    rig.clock.advance(0.01 if has_ended else REPLICA_GRACE_SECONDS)
    assert states([sent]) == expected


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_keeps_the_limit_and_the_deadline_and_leaves_nothing_behind(seed):
    rng, rig, sent = Random(seed), Rig("a"), []
    specs = "key=1,team=t", "key=2,team=t,requests_per_minute=10", "key=3,team=t,max_concurrency=2"
    keys = callers(*specs, requests_per_minute=30, tokens_per_minute=3000, max_limit_wait=20)
    for _ in range(400):
        sent.append(rig.send(ask(), rng.choice(keys)))
        other = rng.choice(sent[-20:])
        if other.job.running:
            other.finish(prompt_tokens=rng.randint(1, 300))
        elif rng.random() < 0.2:
            other.job.cancel()
        rig.clock.advance(rng.random() * 0.6)
    rig.clock.advance(20.1)
    assert not rig.scheduler.limit_wait.waiters
    assert 30 < sum(bool(each.engine) for each in sent) <= 30 + rig.clock.now() / 2
    assert 10 < max(each.job.waits.seconds.get("limit", 0) for each in sent) <= 20.01
    assert {each.failure.reason for each in sent if each.failure} == {REASON_OVER_LIMIT}
    rig.plane.end_requests()
    for quota in rig.plane.quotas.by_account.values():
        assert (quota.running, quota.waiting, quota.running_tokens) == ([0, 0], [0, 0], 0)
