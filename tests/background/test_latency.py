"""The limits on interactive latency, with the benchmark's engine model under a virtual clock."""

from dataclasses import replace

import pytest

from benchmarks.background.simulation import Simulation
from benchmarks.background.workload import FLAT, SLOWING, Workload

WORKLOAD = Workload(rate=1, answer=(50, 150), line_answer=(150, 300))


def compare(speeds, states_capacity, workload=WORKLOAD):
    alone, beside = (Simulation(speeds, states_capacity, engines=1) for _ in range(2))
    beside.fill(workload)
    return alone.measure(workload, 40), beside.measure(workload, 40)


@pytest.mark.parametrize("states_capacity", [True, False])
def test_a_batch_fills_the_idle_slots_and_delays_no_first_token(states_capacity):
    alone, beside = compare(replace(FLAT, slots=12), states_capacity)
    assert beside.idle_share_used > 0.9 and 0 < beside.generated_twice < 0.01
    assert beside.ttft < 1.1 * alone.ttft


def test_a_batch_is_throttled_where_steps_slow_down():
    alone, beside = compare(SLOWING, states_capacity=False)
    assert beside.itl < 1.25 * alone.itl and beside.ttft < 1.1 * alone.ttft
    assert beside.idle_share_used > 0.1


def test_long_lines_are_prefilled_rarely():
    alone, beside = compare(FLAT, True, replace(WORKLOAD, rate=3, line_question=(3000, 4000)))
    assert beside.itl < 1.05 * alone.itl and len(beside.answered) > 2
