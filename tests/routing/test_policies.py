from typing import get_args

import pytest

from control_plane.routing.policies.bucket import LONG, SHORT, Bucket
from control_plane.routing.settings import PolicyName, RoutingSettings
from tests.routing.rig import Rig, ask, text


@pytest.mark.parametrize("policy", get_args(PolicyName))
def test_every_policy_keeps_to_capacity_and_to_engines_that_work(policy):
    rig = Rig(policy=policy)
    for name in "abcd":
        rig.add(name, capacity=3)
    rig.beat("b", condition={"drained": True})
    requests = [ask(text(n % 2, 300), session="s") for n in range(10)]
    assert rig.spread(requests) == {"a": 3, "c": 3, "d": 3, "": 1}


@pytest.mark.parametrize("policy", ["cache_aware", "least_tokens", "round_robin", "session"])
def test_a_burst_of_distinct_prompts_is_spread_evenly(policy):
    rig = Rig("abcd", policy=policy)
    assert set(rig.spread(ask(text(n, 500)) for n in range(40)).values()) == {10}


@pytest.mark.parametrize("policy", ["cache_aware", "least_tokens", "round_robin"])
def test_ties_take_turns(policy):
    rig = Rig("abcdefg", policy=policy)
    assert "".join(rig.send().finish().engine for _ in range(14)) == "abcdefg" * 2


def test_random_is_about_even():
    counts = Rig("abcd", policy="random").spread(ask() for _ in range(800))
    assert len(counts) == 4 and min(counts.values()) > 160


@pytest.mark.parametrize("policy", ["least_tokens", "power_of_two", "cache_aware"])
def test_work_for_other_replicas_counts(policy):
    rig = Rig("abc", policy=policy)
    rig.beat("a", elsewhere={"attempts": 5, "active_tokens": 90_000, "prefill_tokens": 50_000})
    assert rig.spread(ask() for _ in range(30)).keys() == {"b", "c"}


def test_least_tokens_counts_half_of_max_tokens_or_all_with_ignore_eos():
    rig, endless = Rig("ab", policy="least_tokens"), ask(max_tokens=600)
    endless.completion.sampling.ignore_eos = True
    rig.send(endless), rig.send(ask(max_tokens=1000))
    assert [engine.active_tokens for engine in rig.engines.values()] == [601, 501]
    assert rig.send().engine == "b"


def homes(rig):
    return [rig.send(ask(session=f"key {n}")).finish().engine for n in range(100)]


def test_sessions_stick_on_every_replica_and_only_a_lost_engine_moves_them():
    rig = Rig("abcd", policy="session")
    before = homes(rig)
    assert set(before) == set("abcd") and before == homes(Rig("dcba", policy="session"))
    rig.remove("b")
    assert all(new == old or old == "b" for old, new in zip(before, homes(rig), strict=True))


def test_user_is_a_session_key_and_one_key_cannot_swamp_an_engine():
    def request():
        request = ask()
        request.completion.user = "someone"
        return request

    rig = Rig("abcd", policy="session")
    assert len(rig.spread(request() for _ in range(4))) == 1
    assert max(rig.spread(request() for _ in range(96)).values()) <= 36


@pytest.mark.parametrize(
    ("tokens", "loads", "score", "group"),
    [
        (1000, (1000, 900), 0.0937, SHORT),
        (1000, (1000, 800), 0.1875, LONG),
        (100_000, (85_000, 100_000), 0.0995, LONG),
        (100_000, (0, 50_000), 0.6634, SHORT),
        (1000, (0, 0), 0, SHORT),
        (500_000, (0, 0), 0, LONG),
    ],
)
def test_the_bucket_rule(tokens, loads, score, group):
    bucket = Bucket(RoutingSettings())
    assert bucket.spill_score(tokens, loads) == pytest.approx(score, abs=1e-4)
    assert bucket.group_for(tokens, loads) == group


def test_bucket_groups_keep_the_listed_order_follow_the_fleet_and_spill():
    def groups():
        return [{rig.send(ask(text(0, n))).finish().engine for _ in range(4)} for n in (10, 200)]

    rig = Rig("abc", enable_dynamic_bucket=True, server_group_threshold=100)
    assert groups() == [{"a", "b"}, {"c"}]
    rig.routing.list_engines("cba")
    assert groups() == [{"c", "b"}, {"a"}]
    rig.remove("a")
    assert groups() == [{"c"}, {"b"}]
    assert [rig.send().engine, rig.send().engine] == ["c", "b"]


def test_bucket_never_spills_a_prompt_to_an_engine_that_is_too_small():
    rig = Rig(policy="bucket", server_group_threshold=100)
    rig.add("large", context_limit=10_000), rig.add("small", context_limit=150)
    assert rig.spread(ask(text(n, 500)) for n in range(5)) == {"large": 5}
    assert rig.send().engine == "small"
