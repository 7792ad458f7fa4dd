import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.queue.timers import Timers
from control_plane.simulator.clock import VirtualClock


def pending(clock):
    return sum(timer.callback is not None for _, _, timer in clock._timers)


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans(), st.integers(0, 3)), max_size=40))
def test_callbacks_run_as_they_would_on_the_clock_itself(steps):
    def run(wrap):
        clock, calls = VirtualClock(), []
        timers = wrap(clock)
        for number, (delay, cancelled, pause) in enumerate(steps):
            timer = timers.call_later(delay, lambda n=number: calls.append((n, clock.now())))
            if cancelled:
                timer.cancel()
            clock.advance(pause)
        clock.advance(10)
        return calls

    assert run(Timers) == run(lambda clock: clock)


def test_many_deadlines_use_one_timer_and_cancelled_ones_do_not_pile_up():
    timers = Timers(clock := VirtualClock())
    for number in range(10_000):
        timers.call_later(10_000 - number, print).cancel()
    assert pending(clock) == 1
    assert len(timers._heap) <= 64


def test_a_deadline_set_by_a_callback_lets_other_work_run_first():
    timers, calls = Timers(clock := VirtualClock()), []
    timers.call_later(1, lambda: timers.call_later(0, lambda: calls.append("again")))
    clock.call_later(1, lambda: calls.append("other"))
    clock.advance(1)
    assert calls == ["other", "again"]


def test_a_callback_that_raises_does_not_stop_the_others():
    timers, calls = Timers(clock := VirtualClock()), []
    timers.call_later(1, lambda: 1 / 0)
    timers.call_later(1, lambda: calls.append("next"))
    with pytest.raises(ZeroDivisionError):
        clock.advance(1)
    clock.advance(0)
    assert calls == ["next"]
