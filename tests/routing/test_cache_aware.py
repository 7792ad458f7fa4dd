import pytest

from tests.routing.rig import Rig, ask, text
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST

PREFIX = text("prefix", 4096)
EXACT = {"abilities": {"reports_cache": True}}


@pytest.mark.parametrize("engines", [4, 300])
def test_conversations_stay_where_they_are_cached(engines):
    rig = Rig([f"e{n}" for n in range(engines)])
    first = [rig.send(ask(text(n, 1000))).finish().engine for n in range(20)]
    for n in reversed(range(20)):
        assert rig.send(ask(text(n, 1000) + text(-n, 300))).finish().engine == first[n]
    assert len(set(first)) == min(engines, 20)


def test_cache_hits_do_not_keep_new_requests_from_the_idle_engines_of_a_large_fleet():
    rig, engines = Rig([f"e{n}" for n in range(64)]), set()
    rig.send(ask(PREFIX)).finish()
    for n in range(64):
        rig.send(ask(PREFIX)).finish()
        engines.add(rig.send(ask(text(n, 200))).first_token().engine)
    assert len(engines) >= 56


def test_a_miss_follows_load_and_not_the_size_of_the_cache():
    rig = Rig("a")
    for n in range(20):
        rig.send(ask(text(n, 2000))).finish()
    rig.add("b")
    rig.beat("b", elsewhere={"attempts": 50})
    assert rig.spread(ask(text(f"new {n}", 200)) for n in range(5)) == {"a": 5}


def test_affinity_gives_way_to_a_large_imbalance():
    rig = Rig("ab")
    assert rig.send(ask(PREFIX)).finish().engine == "a"
    rig.beat("a", elsewhere={"prefill_tokens": 8000})
    assert rig.explain(ask(PREFIX)).engine == "a"
    rig.beat("a", elsewhere={"prefill_tokens": 80_000})
    assert rig.send(ask(PREFIX)).engine == "b"


def test_a_hot_prefix_spreads_even_when_only_decoding_is_crowded():
    rig = Rig("abcd")
    engines = [rig.send(ask(PREFIX + text(n, 20))).first_token().engine for n in range(200)]
    assert set(engines[:5]) == {"a"}
    assert all(40 <= engines.count(name) <= 60 for name in "abcd")


def test_speeds_are_learned_and_a_long_prompt_takes_the_fast_engine():
    rig = Rig("ab")
    rig.measure(a=2000, b=20_000)
    speeds = [rig.routing.prefill_speed(engine) for engine in rig.engines.values()]
    assert speeds == pytest.approx([2000, 20_000])
    assert [rig.explain(ask(text(0, 8000))).engine, rig.send(ask(text(0, 8000))).engine] == [
        "b"
    ] * 2
    rig.clock.advance(100)
    assert rig.send(ask(text("later", 8000))).engine == "a", "a slow engine gets a new chance"


def test_a_plain_request_to_a_silent_engine_teaches_no_speed():
    rig = Rig()
    rig.add("a", abilities={"silent_when_plain": True})
    for n in range(5):
        sent = rig.send(ask(text(n, 1000), stream=False))
        rig.clock.advance(20)
        sent.finish()
    assert rig.routing.prefill_speed(rig.engines["a"]) == 0


def test_exact_reports_are_followed():
    rig = Rig()
    rig.add("a", **EXACT), rig.add("b", **EXACT)
    hashes = rig.demand(ask(PREFIX)).prompt.hashes
    rig.beat("b", cache={"stored": hashes})
    assert rig.explain(ask(PREFIX)).engine == "b"
    rig.beat("b", cache={"evicted": hashes[8:]})
    assert rig.cached(PREFIX) == {"a": 0, "b": 1024}
    rig.beat("b", cache={"cleared": True})
    assert rig.cached(PREFIX) == {"a": 0, "b": 0}


def test_a_prompt_counts_until_an_exact_engine_has_had_time_to_report_it():
    rig = Rig()
    rig.add("a", **EXACT)
    rig.send(ask(PREFIX)).finish()
    assert rig.cached(PREFIX) == {"a": 4096}
    rig.clock.advance(2)
    rig.send(ask(text(0, 200))).finish()
    assert rig.cached(PREFIX) == {"a": 0}


def test_a_refused_prompt_is_not_taken_to_be_cached():
    rig = Rig("a")
    rig.send(ask(PREFIX[:4096])).finish()
    rig.send(ask(PREFIX)).refuse(REASON_INVALID_REQUEST)
    assert rig.cached(PREFIX) == {"a": 1024}


@pytest.mark.parametrize("reports", [True, False], ids=["by cached_tokens", "by time"])
def test_the_capacity_of_a_cache_is_learned(reports):
    """The engine keeps a prompt for about ten others."""
    rig, last_used = Rig("a"), {}
    rig.measure(a=10_000)

    def use(topic):
        hit = turn - last_used.get(topic, -99) <= 10
        last_used[topic] = turn
        sent = rig.send(ask(text(topic, 4096)))
        rig.clock.advance(0.02 if hit else 0.41)
        sent.finish(prompt_tokens=5000, **{"cached_tokens": 4990 * hit} if reports else {})

    for turn in range(400):
        use(turn - 3 if turn % 4 == 1 else turn - 31 if turn % 4 == 3 else turn)
    assert rig.cached(text(396, 4096)) == {"a": 4096}
    assert rig.cached(text(300, 4096)) == {"a": 0}


def test_an_engine_that_always_says_zero_cached_tokens_keeps_its_affinity():
    rig = Rig("ab")
    for n in range(30):
        assert rig.send(ask(PREFIX)).finish(prompt_tokens=4096, cached_tokens=0).engine == "a"
        rig.send(ask(text(n, 500))).finish(prompt_tokens=500, cached_tokens=0)


def test_the_index_levels_off_and_a_departed_engine_leaves_nothing():
    rig = Rig("ab", max_index_blocks=300)
    holders = rig.routing.targets.index.holders
    for n in range(200):
        rig.send(ask(PREFIX[:2048] + text(n, 1000))).finish()
        if n % 20 == 0:
            rig.add(f"visitor {n}")
        if n % 20 == 10:
            rig.remove(f"visitor {n - 10}")
        assert len(holders) <= 300
    assert holders
    rig.remove("a"), rig.remove("b"), rig.add("c")
    assert not holders and rig.cached(PREFIX) == {"c": 0}


def test_other_replicas_prompts_count_until_the_weights_change_or_a_reset():
    rig = Rig("ab")
    for name in "ab":
        rig.beat(name, cache={"stored": rig.demand(ask(PREFIX)).prompt.hashes})
    rig.beat("a", profile={"models": [{"name": "m"}], "weights_version": "2"})
    assert rig.cached(PREFIX) == {"a": 0, "b": 4096}
    rig.routing.forget_caches()
    assert rig.cached(PREFIX) == {"a": 0, "b": 0}
