"""Engines have 40,000 tokens, compute 500 a second, and conversations pause for 10 s."""

from random import Random

import pytest
from msgspec.structs import replace

from control_plane.routing.kv.idle_ttl import IdleTtl
from control_plane.routing.kv.memory import KvMemory
from control_plane.routing.kv.size_estimate import SAMPLE_TOKENS
from data_plane.contract.other_attempts import began, ended, first_token
from tests.routing.rig import Rig, ask, caller, text
from tokenplane.v1.engine_pb2 import Start
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW

SIZE, PAUSE = 40_000, 10


def turn(rig, name, tokens, **usage):
    """A whole turn of a conversation, which must not wait."""
    sent = rig.send(ask(prompt(name, tokens)))
    assert sent.engine
    rig.clock.advance(sent.job.running.lease.prefill_tokens / 500)
    return sent.finish(**usage)


def prompt(name, tokens):
    return text(name, 64_000)[: 4 * tokens]


def thrash(rig, name, size=SIZE):
    """Two conversations evict each other's tail on one engine, which reports the misses."""
    others = rig.links.keys() - {name}
    for other in others:
        rig.beat(other, condition={"drained": True})
    tokens = size // 2 + 4096
    for number in range(6):
        sent = rig.send(ask(prompt(f"{name}{number % 2}", tokens)))
        rig.clock.advance(sent.job.running.lease.prefill_tokens / 500)
        sent.finish(prompt_tokens=tokens, cached_tokens=size - tokens if number > 1 else 1)
        rig.clock.advance(100)  # Too long a pause to raise the idle TTL.
    for other in others:
        rig.beat(other, condition={})


def taught(engines="a", size=SIZE, misses=True, busy=True, **routing):
    """A rig that has learned the pause, and in which nothing is live.

    `misses`: evictions have caused misses. `busy`: each engine runs an endless short request.
    """
    rig = Rig(control={"idle_timeout": 1e6, "request_timeout_secs": 1e6}, **routing)
    for name in engines:
        rig.add(name, kv_memory_tokens=size)
    for name in engines * misses:
        thrash(rig, name)
    for number in range(40):
        for name in engines:
            turn(rig, f"teacher {name}", 10_240 + 128 * number)
        rig.clock.advance(PAUSE)
    rig.clock.advance(PAUSE)
    for _ in engines * busy:
        rig.send().first_token()
    return rig


@pytest.fixture
def rig():
    """One engine, nearly filled by a conversation whose turn has just ended."""
    rig = taught()
    turn(rig, "live", 30_000)
    return rig


def memory_of(rig, name="a"):
    return rig.routing.targets_of(rig.engines[name])[0].memory


def keep_alive(rig, seconds, name="live", tokens=30_000):
    for _ in range(seconds // 5):
        rig.clock.advance(5)
        turn(rig, name, tokens)


def test_a_cold_prompt_waits_until_the_conversation_has_paused_for_longer_than_usual(rig):
    assert PAUSE <= memory_of(rig).idle_ttl.seconds < 1.1 * PAUSE
    cold = rig.send(ask(prompt("cold", 20_000)))
    keep_alive(rig, 60)  # Warm turns pass, and --max-waiting-time does not apply.
    rig.clock.advance(PAUSE - 1)
    assert (cold.was_held, cold.engine, cold.failure) == (True, "", None)
    rig.clock.advance(3)
    assert cold.engine == "a" and 70 < cold.job.waits.seconds["kv_memory"] < 75


def test_a_cold_prompt_goes_where_there_is_free_kv_and_a_warm_one_stays():
    rig = taught("ab")
    home = turn(rig, "live", 30_000).engine
    assert rig.send(ask(prompt("cold", 25_000))).engine not in ("", home)
    assert rig.send(ask(prompt("live", 39_000))).engine == home


def test_a_request_that_fits_is_not_stuck_behind_one_that_does_not(rig):
    large, tiny, small = (rig.send(ask(prompt(n, n))) for n in (20_000, 150, 3000))
    assert tiny.engine and not tiny.was_held
    rig.clock.advance(2)
    assert small.engine and not large.engine


def test_a_shared_opening_needs_no_more_kv_capacity(rig):
    assert rig.send(ask(prompt("live", 15_000) + prompt("own", 5000))).engine


@pytest.mark.parametrize(("limit", "timeout", "seconds"), [(40, None, 40), (300, 60, 30)])
def test_the_wait_ends_at_its_limit_or_halfway_to_the_deadline(limit, timeout, seconds):
    rig = taught(max_hold_time=limit)
    turn(rig, "live", 30_000)
    cold = rig.send(ask(prompt("cold", 20_000), timeout=timeout and {"seconds": timeout}))
    keep_alive(rig, seconds - 5)
    assert not cold.engine
    rig.clock.advance(5)
    assert cold.engine


@pytest.mark.parametrize(
    "setup", [{"size": 0}, {"max_hold_time": 0}, {"policy": "least_tokens"}, {"max_queue": 0}]
)
def test_nothing_waits_without_a_size_a_limit_the_policy_or_a_place_in_the_queue(setup):
    rig = taught(**setup)
    turn(rig, "live", 30_000)
    assert rig.send(ask(prompt("cold", 20_000))).engine


@pytest.mark.parametrize("setup", [{"misses": False}, {"busy": False}])
def test_nothing_waits_before_evictions_have_caused_misses_or_on_an_idle_engine(setup):
    rig = taught(**setup)
    turn(rig, "live", 30_000)
    assert rig.send(ask(prompt("cold", 20_000))).engine


def test_a_new_prompt_does_not_wait_for_conversations_that_have_ended():
    rig = taught(busy=False)
    for number in range(10):
        rig.send(ask(prompt(number, 3800))).finish()
    assert memory_of(rig).live_tokens >= 38_000
    assert rig.send(ask(prompt("new", 20_000))).engine


def test_nothing_waits_while_the_engine_has_time_to_recompute_all_its_prompts():
    rig = taught()
    rig.send(ask(prompt("long answer", 30_000))).first_token()
    rig.clock.advance(300)
    assert rig.send(ask(prompt("cold", 20_000))).engine


def test_a_short_chat_does_not_wait_on_a_full_and_busy_engine(rig):
    turn(rig, "live", 39_000)
    assert not rig.send(ask(prompt("cold", 20_000))).engine
    assert rig.send(ask(prompt("chat", 1000))).engine


def test_a_hold_lasts_at_most_three_times_the_recomputation_that_it_avoids(rig):
    turn(rig, "live", 37_000)
    cold = rig.send(ask(prompt("cold", 4000)))
    idle_ttl = memory_of(rig).idle_ttl
    conversations = SIZE / idle_ttl.typical_tokens
    recomputation = conversations * 4000 * idle_ttl.refill_seconds / SIZE
    while not cold.engine:
        turn(rig, "live", 37_000)
        rig.clock.advance(5)
    assert recomputation < cold.job.waits.seconds["kv_memory"] <= 3 * recomputation < 60


def test_the_usage_gauge_is_a_fraction_of_the_gpu_and_not_of_the_tier():
    rig = Rig()
    rig.add("a", kv_memory_tokens=3 * SIZE, kv_device_tokens=SIZE)
    rig.beat("a", load={"kv_usage": 0.9})
    assert memory_of(rig).live_tokens == 0.9 * SIZE


def test_the_size_follows_the_hits_up_and_the_misses_down_to_the_reported_size():
    rig = Rig()
    rig.add("a", kv_memory_tokens=SIZE)

    def play(cached_tokens):
        for number in range(20):
            hit = cached_tokens if number > 3 else 1
            turn(rig, number % 4, 16_384, prompt_tokens=16_384, cached_tokens=hit)
        return memory_of(rig)

    memory = play(16_384)
    assert memory.size >= 4 * 16_384 - 2 * SAMPLE_TOKENS and not memory.estimate.evictions_miss
    memory = play(1)
    assert memory.size == SIZE and memory.estimate.evictions_miss


def test_nothing_waits_if_prompts_are_seldom_continued():
    rig = Rig()
    rig.add("a", kv_memory_tokens=SIZE)
    for number in range(30):
        turn(rig, number - (number % 10 == 9), 15_000)
    assert memory_of(rig).idle_ttl.seconds == 0


@pytest.mark.parametrize("change", [{"max_hold_time": 0}, {"policy": "random"}, "a new engine"])
def test_a_change_frees_those_that_wait(rig, change):
    cold = rig.send(ask(prompt("cold", 20_000)))
    if type(change) is dict:
        rig.scheduler.configure(replace(rig.scheduler.settings, **change))
    else:
        rig.add("b", kv_memory_tokens=SIZE)
    rig.clock.advance(2)
    assert cold.engine


def test_a_prompt_that_is_too_long_is_left_to_the_engine_to_refuse(rig):
    assert rig.send(ask(prompt("cold", 50_000))).engine


def test_an_engine_without_a_size_may_take_the_place_of_one_with_it(rig):
    rig.remove("a")
    rig.add("b")
    assert rig.send(ask(prompt("cold", 20_000))).engine == "b"


def test_a_waiting_prompt_goes_when_the_engine_becomes_idle():
    rig = taught(busy=False)
    live = rig.send(ask(prompt("live", 30_000))).first_token()
    cold = rig.send(ask(prompt("cold", 39_000)))
    live.finish()
    rig.clock.advance(2)
    assert cold.was_held and cold.engine


def test_a_resumed_answer_is_never_held():
    rig = taught("ab")
    for name in "ab":
        rig.beat(
            name,
            profile={
                "models": [{"name": "m"}],
                "kv_memory_tokens": SIZE,
                "abilities": {"resumes": True},
            },
        )
    broken = rig.send(ask(prompt("broken", 20_000), 100)).first_token()
    other = turn(rig, "live", 30_000).engine
    assert other != broken.engine
    broken.refuse(REASON_ENGINE_LOST)
    rig.clock.advance(1)
    assert (broken.engine, broken.was_held) == (other, False)


def test_a_client_that_leaves_waits_no_longer(rig):
    rig.send(ask(prompt("cold", 20_000))).job.cancel()
    assert not rig.scheduler.kv_shortages()


def admitted_in_order(rig, sent):
    """Each gets the memory in turn, and leaves it without a next turn."""
    order = []
    for _ in range(100):
        rig.clock.advance(1)
        for name, each in sent.items():
            if each.engine and name not in order:
                order.append(name)
                each.finish()
    return order


def test_a_high_class_gets_free_kv_first_and_lower_ones_do_not_fill_it_meanwhile(rig):
    sent = {
        "low": rig.send(ask(prompt(1, 25_000), priority=PRIORITY_LOW)),
        "high": rig.send(ask(prompt(2, 25_000), priority=PRIORITY_HIGH)),
        "fits": rig.send(ask(prompt(3, 7000))),
    }
    assert admitted_in_order(rig, sent) == ["high", "fits", "low"]


def test_callers_take_turns_and_each_has_its_oldest_first(rig):
    names = ["x1", "x2", "x3", "y1"]
    sent = {name: rig.send(ask(prompt(name, 25_000)), caller(name[0])) for name in names}
    assert admitted_in_order(rig, sent) == ["x1", "y1", "x2", "x3"]


def test_explain_says_how_many_engines_would_end_the_waiting(rig):
    for number in range(3):
        rig.send(ask(prompt(number, 25_000)))
    reply = rig.explain(ask(prompt("cold", 25_000)))
    assert (reply.engine, reply.waits_for_kv_memory, reply.more_engines_needed) == ("", True, 3)
    assert reply.candidates[0].excluded == "would evict a live conversation"
    assert list(rig.scheduler.kv_shortages().values()) == [(3, 2)]
    assert not rig.explain(ask(prompt("live", 31_000))).waits_for_kv_memory


def test_the_engines_own_counts_and_usage_correct_the_estimate():
    dense, bypassed = taught(), taught()
    turn(dense, "live", 15_000, prompt_tokens=30_000)
    for _ in range(3):  # Until its own turns are too old to explain the figure.
        bypassed.beat("a", load={"kv_usage": 0.8})
    for rig in dense, bypassed:
        rig.clock.advance(1)
        assert rig.send(ask(prompt("cold", 15_000))).was_held


def test_a_pair_waits_for_its_prefill_engines_memory(rig):
    profile = {"models": [{"name": "m"}], "kv_memory_tokens": SIZE, "transfers": [{"method": "x"}]}
    rig.beat("a", profile=profile | {"role": ROLE_PREFILL})
    rig.add("d", role=ROLE_DECODE, transfers=[{"method": "x"}], kv_memory_tokens=SIZE)
    assert rig.send(ask(prompt("cold", 20_000))).was_held
    assert rig.send(ask(prompt("live", 31_000))).pair == ("a", "d")


def test_another_replicas_conversation_counts_too():
    rig = taught()
    hashes = rig.demand(ask(prompt("theirs", 30_000))).prompt.hashes
    start = Start(prefix_hashes=hashes, prompt_tokens=30_000, prefill_tokens=30_000)
    rig.beat("a", other_attempts=[began(1, start)], cache={"stored": hashes})
    [account] = rig.routing.targets_of(rig.engines["a"])
    assert account.backlog.tokens == 30_000
    rig.clock.advance(30)
    rig.beat("a", other_attempts=[first_token(1), ended(1, True, 5), ended(99, True, 5)])
    cold, warm = (rig.send(ask(prompt(name, 31_000))) for name in ("cold", "theirs"))
    rig.clock.advance(0.3)
    assert cold.was_held and warm.engine


@pytest.mark.parametrize("scale", [1, 1 / 40])
def test_the_idle_ttl_leaves_out_a_long_tail_at_any_pace(scale):
    idle_ttl = IdleTtl()
    for number, pause in enumerate([5] * 70 + [20] * 20 + [300] * 8):
        idle_ttl.ended([number], 1000, 0)
        idle_ttl.began([number], pause * scale)
    idle_ttl.update(1e6, 85 * scale, 0)
    assert 20 <= idle_ttl.seconds / scale < 22


@pytest.mark.parametrize("seed", range(20))
def test_a_memory_counts_each_token_once_and_keeps_nothing_of_what_is_gone(seed):
    rng, memory, running, prompts = Random(seed), KvMemory(50 * SAMPLE_TOKENS, IdleTtl()), [], [[]]
    for now in range(300):
        if running and rng.random() < 0.55:
            ending = running.pop(rng.randrange(len(running)))
            memory.end(ending, rng.random() < 0.8, rng.randrange(300), now)
        else:
            before = rng.choice(prompts[-5:])
            samples = before[: rng.randint(0, len(before))]
            samples += [rng.getrandbits(64) for _ in range(rng.randrange(8))]
            prompts.append(samples)
            running.append(
                memory.begin(samples, len(samples) * SAMPLE_TOKENS + rng.randint(1, 999), now)
            )
        groups = memory._running, memory._live, memory._stale
        assert all(group.tokens == sum(each.tokens for each in group.turns) for group in groups)
        assert all(owner.group for owner in memory._owners.values())
        assert sum(group.tokens for group in groups) <= max(memory.size, groups[0].tokens)
        memory.advance(now - 5)
    for each in running:
        memory.end(each, True, 0, 300)
    memory.clear()
    assert (memory.live_tokens, memory._owners) == (0, {})


def test_a_new_prompt_avoids_an_engine_whose_gpu_memory_is_full():
    rig = Rig()
    rig.add("a", kv_memory_tokens=3 * SIZE, kv_device_tokens=SIZE)
    rig.send(ask(prompt("running", 35_000))).first_token()
    rig.add("b", kv_memory_tokens=3 * SIZE)
    rig.beat("a", condition={"drained": True})
    for number in range(3):
        rig.send(ask(prompt(number, 12_000))).first_token()
    rig.beat("a", condition={})
    assert rig.send(ask(prompt("new", 20_000))).engine == "b"


def test_an_index_stops_following_evictions_once_evicted_blocks_keep_hitting():
    rig = Rig()
    rig.add("a", kv_memory_tokens=SIZE, abilities={"reports_cache": True})
    [target] = rig.routing.targets_of(rig.engines["a"])
    for number in range(15):
        hit = 16_384 if number > 4 else 1
        turn(rig, number % 5, 16_384, prompt_tokens=16_384, cached_tokens=hit)
        hashes = rig.demand(ask(prompt(number % 5, 16_384))).prompt.hashes
        rig.beat("a", cache={"evicted": hashes})
        assert number > 4 or not target.cache.match(hashes)
    assert target.cache.match(hashes) == len(hashes)
