"""Measures work without a clock, so that a test of complexity gives the same result anywhere."""

import sys
import tracemalloc
from typing import NamedTuple


class Work(NamedTuple):
    #: Lines of Python that were run.
    steps: int
    #: The memory that all steps together allocated. It shows copying inside C calls.
    allocated: int


def work_of(function):
    steps = allocated = before = 0

    def trace(frame, event, argument):
        nonlocal steps, allocated, before
        current, peak = tracemalloc.get_traced_memory()
        steps, allocated, before = steps + 1, allocated + max(peak - before, 0), current
        tracemalloc.reset_peak()
        return trace

    earlier = sys.gettrace()
    tracemalloc.start()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
        tracemalloc.stop()
    return Work(steps, allocated)


def assert_linear(prepare, size):
    """`prepare(size)` returns a function. Four times the size may cost it five times the work."""
    prepare(size)()  # Fill the caches.
    small, large = work_of(prepare(size)), work_of(prepare(4 * size))
    assert large.steps < 5 * small.steps and large.allocated < 5 * small.allocated, (small, large)
