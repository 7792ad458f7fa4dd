"""Each data-parallel rank is a target of its own. Health and drains belong to the whole engine."""

from collections import Counter

import pytest

from tests.routing.rig import Rig, ask, text
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_INVALID_REQUEST
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Profile


def target(sent):
    return sent.job.running and (sent.engine, sent.job.running.lease.target.rank)


def test_a_conversation_stays_on_its_rank_and_new_ones_spread():
    rig = Rig()
    rig.add("a", ranks=4)
    first = []
    for n in range(8):
        first.append(target(sent := rig.send(ask(text(n, 1000)))))
        sent.finish()
    assert Counter(first) == {("a", rank): 2 for rank in range(4)}
    for n in reversed(range(8)):
        sent = rig.send(ask(text(n, 1000) + text(-n, 200)))
        assert target(sent) == first[n]
        sent.finish()


@pytest.mark.parametrize("policy", ["cache_aware", "least_tokens", "round_robin", "session"])
def test_each_rank_takes_its_share_of_the_capacity_and_no_more(policy):
    rig = Rig(policy=policy)
    rig.add("a", ranks=2, capacity=4)
    rig.add("b", capacity=1)
    sent = [rig.send(ask(text("same", 1000), session="one")) for _ in range(6)]
    assert Counter(map(target, sent)) == {("a", 0): 2, ("a", 1): 2, ("b", None): 1, None: 1}
    next(each for each in sent if target(each) == ("a", 1)).finish()
    assert target(sent[-1]) == ("a", 1)


def test_the_engines_capacity_holds_if_it_does_not_divide_by_its_ranks():
    rig = Rig()
    rig.add("a", ranks=2, capacity=3)
    assert rig.spread([ask() for _ in range(4)]) == {"a": 3, "": 1}


def test_a_drain_and_a_breaker_take_all_ranks_out():
    rig = Rig(policy="round_robin")
    rig.add("a", ranks=3)
    for sent in [rig.send() for _ in range(rig.plane.settings.breaker_failures)]:
        sent.refuse(REASON_ENGINE_FAILED)
        sent.job.cancel()
    rig.add("b", ranks=2)
    rig.add("c", ranks=2)
    rig.beat("c", condition={"drained": True})
    assert rig.spread([ask() for _ in range(6)]) == {"b": 6}


def test_a_clients_own_rank_is_honoured_or_refused():
    rig = Rig()
    rig.add("one", ranks=1)
    rig.add("two", ranks=2)
    assert {target(rig.send(ask(rank=1))) for _ in range(4)} == {("two", 1)}
    assert {target(rig.send(ask(rank=0))) for _ in range(4)} == {("one", None), ("two", 0)}
    refused = rig.send(ask(rank=2)).failure
    assert (refused.reason, refused.param) == (REASON_INVALID_REQUEST, "x-data-parallel-rank")


def test_other_replicas_work_and_prefixes_count_for_their_rank():
    rig = Rig()
    rig.add("a", ranks=2)
    prompt = ask(text("elsewhere", 2000))
    rig.beat("a", elsewhere={"attempts": 9, "ranks": [{"attempts": 9}, {}]})
    assert {target(rig.send()) for _ in range(3)} == {("a", 1)}
    rig.beat("a", cache={"stored": rig.demand(prompt).prompt.hashes, "rank": 0})
    route = rig.explain(prompt)
    assert [(each.rank, each.cached_tokens) for each in route.candidates] == [(0, 2000), (1, 0)]
    assert route.HasField("rank") and route.rank == 0
    rig.beat("a", cache={"cleared": True, "rank": 1})
    assert not any(each.cached_tokens for each in rig.explain(prompt).candidates)


def test_the_number_of_ranks_may_change_under_running_requests():
    rig = Rig()
    rig.add("a", ranks=2, capacity=2)
    running = [rig.send() for _ in range(2)]
    profile = Profile()
    profile.CopyFrom(rig.engines["a"].profile)
    profile.ranks = 1
    rig.beat("a", profile=profile)
    waiting = rig.send()
    assert target(waiting) is None
    running[0].finish()
    assert target(waiting) == ("a", None)


def test_both_legs_of_a_pair_have_ranks_of_their_own():
    rig = Rig(policy="round_robin")
    rig.add("p", ranks=2, role=ROLE_PREFILL, transfers=[{"method": "x"}])
    rig.add("d", ranks=3, role=ROLE_DECODE, transfers=[{"method": "x"}])
    pairs = [rig.send().job.running for _ in range(6)]
    assert Counter(pair.prefill.lease.target.rank for pair in pairs) == {0: 3, 1: 3}
    assert Counter(pair.decode.lease.target.rank for pair in pairs) == {0: 2, 1: 2, 2: 2}
