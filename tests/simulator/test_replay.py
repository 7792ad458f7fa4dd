from dataclasses import replace

import pytest

from benchmarks.routing.scenarios import OURS, Scenario
from benchmarks.routing.workloads import Shape
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator import planning
from control_plane.simulator.replay import Replay
from control_plane.simulator.report import FleetSize
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from control_plane.simulator.traffic import OpenLoop

SPEEDS = {"prefill_rate": (1024,), "step_time": 0.1, "step_time_per_request": 0.01}


def replay(trace, fleet, policy="cache_aware", **settings):
    settings = SimulateSettings(**settings)
    player = Replay(settings, fleet, RoutingSettings(policy))
    result = player.run(OpenLoop(trace, settings))
    assert (result.summary.requests, result.summary.failed) == (len(trace), 0)
    assert not any(engine.leases for engine in player.planes[0].registry.engines.values())
    return result


def test_chunked_prefill_and_a_cache_hit_take_the_times_of_the_formula():
    trace = [TracedRequest(0, 2048, 3, (0, 1, 2, 3)), TracedRequest(20, 2048, 3, (0, 1, 2, 4))]
    result = replay(trace, FleetSize(1), chunk_tokens=1024, **SPEEDS)
    assert result.samples.first_token == pytest.approx([2.2, 0.6])
    assert result.samples.per_token == pytest.approx([0.11, 0.11])
    assert result.summary.hit_rate == 3 / 8


def test_a_batch_slows_decoding_and_capacity_makes_requests_wait():
    trace = [TracedRequest(0, 1, 11, (n,)) for n in range(10)]
    assert replay(trace, FleetSize(1), **SPEEDS).summary.per_token.mean == pytest.approx(0.2, 0.02)
    alone = replay(trace, FleetSize(1), capacity=1, **SPEEDS).summary
    assert alone.per_token.mean == pytest.approx(0.11) and alone.first_token.p99 > 10


@pytest.mark.parametrize(("blocks", "hit_rate"), [(3, 0.5), (2, 0)])
def test_the_cache_drops_what_was_used_least_recently(blocks, hit_rate):
    trace = [TracedRequest(n, 512, 1, (n % 3,)) for n in range(6)]
    assert replay(trace, FleetSize(1), cache_tokens=512 * blocks).summary.hit_rate == hit_rate


def test_a_step_grows_with_the_running_tokens():
    trace = [TracedRequest(0, 100_000 - 50, 101, tuple(range(196)))]
    result = replay(trace, FleetSize(1), step_time=0.1, step_time_per_token=1e-6)
    assert result.samples.per_token == pytest.approx([0.2])


def test_a_request_waits_until_running_ones_leave_it_memory():
    trace = [TracedRequest(n, 1000, 11, (2 * n, 2 * n + 1)) for n in range(2)]
    roomy, tight = (replay(trace, FleetSize(1), cache_tokens=n, **SPEEDS) for n in (2048, 2047))
    assert tight.samples.first_token[1] == pytest.approx(tight.samples.whole[0] - 1 + 1.0766, 1e-3)
    assert roomy.samples.first_token[1] < 1.3


def test_an_arrival_in_a_stretch_of_decoding_waits_for_the_step_under_way():
    trace = [TracedRequest(0, 1024, 100, (0, 1)), TracedRequest(1.1 + 5.5 * 0.11, 1024, 1, (2, 3))]
    result = replay(trace, FleetSize(1), **SPEEDS)
    assert result.samples.first_token == pytest.approx([0.055 + 1.11, 1.1])
    assert result.samples.whole[1] == pytest.approx(1.1 + 99 * 0.11 + 1)


def test_three_replicas_spread_bursts_nearly_as_well_as_one():
    spread = Shape(8, 3, 2, 10, 0.3, 100).trace(600)
    bursts = [replace(each, arrival=each.arrival // 1) for each in spread]
    one, three = (replay(bursts, FleetSize(6), replicas=n).summary for n in (1, 3))
    assert three.first_token.mean < 1.2 * one.first_token.mean


def test_a_split_request_pays_for_prefill_transfer_and_a_step():
    result = replay(
        [TracedRequest(0, 1024, 2, (0, 1))], FleetSize(0, 1, 1), transfer_rate=512, **SPEEDS
    )
    assert result.samples.first_token == pytest.approx([1.1 + 2 + 0.1])


def test_a_prompt_that_travels_in_fragments_arrives():
    assert replay([TracedRequest(0, 102_400, 2, tuple(range(200)))], FleetSize(1)).samples.whole


@pytest.mark.parametrize(("tokens", "per_second"), [(250, 100), (8000, 10)])
def test_holding_does_not_throttle_an_engine_with_slow_steps_and_a_fast_prefill(tokens, per_second):
    """An engine that is measured under light load looks slow when the load rises."""
    arrivals = [2 * n for n in range(10)] + [20 + n / per_second for n in range(20 * per_second)]
    size = -(-tokens // 512)
    trace = [
        TracedRequest(at, tokens, 2, tuple(range(n * size, (n + 1) * size)))
        for n, at in enumerate(arrivals)
    ]
    result = replay(trace, FleetSize(1), prefill_rate=(1e9,), step_time=1, chunk_tokens=10**8)
    assert max(result.samples.first_token[-per_second:]) < 2.1


def test_overload_fails_no_request_and_a_seed_repeats_a_run():
    trace = Shape(20, 2, 2, 4, 0.5, 20).trace(100)
    first, again = (replay(trace, FleetSize(2), "random", capacity=1, **SPEEDS) for _ in range(2))
    assert first == again and first.summary.first_token.p99 > 60


@pytest.mark.parametrize("cache_reports", ["exact", "none"])
def test_cache_aware_beats_the_published_rules_on_a_busy_fleet(cache_reports):
    settings = SimulateSettings(cache_reports=cache_reports, cache_tokens=300_000)
    results = Scenario(settings, engines=4).run(Shape(11, 3, 2, 10, 0.5, 100).trace(600))
    means = {name: result.summary.first_token.mean for name, result in results.items()}
    assert means.pop(OURS) < 0.9 * min(means.values())


BURST = [TracedRequest(0, 1024, 50, (2 * n, 2 * n + 1)) for n in range(11)]


@pytest.mark.parametrize(
    ("goal", "fleet"), [(1.2, FleetSize(11)), (2.3, FleetSize(6)), (0.5, None)]
)
def test_the_fewest_engines_for_a_goal(goal, fleet):
    settings = SimulateSettings(goal_first_token=goal)
    assert planning.fewest_engines(lambda f: replay(BURST, f, **SPEEDS), settings) == fleet


def test_a_goal_for_later_tokens_makes_a_split_best():
    trace = [TracedRequest(n, 1024, 50, (2 * n, 2 * n + 1)) for n in range(30)]
    settings = SimulateSettings(engines=3, goal_first_token=2, goal_per_token=0.18)
    assert planning.best_split(lambda f: replay(trace, f, **SPEEDS), settings) == FleetSize(0, 2, 1)


@pytest.mark.parametrize("announced", [True, False])
def test_a_block_that_only_the_tier_has_is_a_hit_that_takes_its_load_time(announced):
    trace = [TracedRequest(10 * n, 1024, 1, (n % 2 * 2, n % 2 * 2 + 1)) for n in range(3)]
    tier = {"cache_tokens": 1024, "tier_tokens": 2048, "tier_rate": 4096}
    result = replay(trace, FleetSize(1), announce_tier=announced, **tier, **SPEEDS)
    assert result.samples.first_token == pytest.approx([1.1, 1.1, 0.35], abs=0.002)
    assert result.summary.hit_rate == 1 / 3
