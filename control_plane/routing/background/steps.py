"""The duration of a target's decode step, as a function of its batch size.

It is measured from the gaps between the tokens of one background answer, so interactive tokens
cost nothing. The median of a few gaps is one sample, which leaves out the steps that a prefill has
stalled. Samples are averaged by batch size, and the function is linear between those points.
"""

import math
from bisect import bisect_left
from statistics import fmean, median
from typing import NamedTuple

_GAPS_PER_SAMPLE = 9
# Deltas that arrive closer together than this were delivered in one frame.
_BURST_SECONDS = 0.0002
_POINTS_PER_DOUBLING = 3
_SAMPLE_WEIGHT = 0.3
# A point above the current batch size expires, so that one slow moment is no lasting limit.
_EXPIRY_SECONDS = 60.0


class _Point(NamedTuple):
    batch: float
    seconds: float
    measured_at: float


class StepTimes:
    def __init__(self) -> None:
        #: The latest sample, or 0.
        self.seconds = 0.0
        #: How many steps have been seen, and how many samples they gave.
        self.steps = self.samples = 0
        self._points: list[_Point] = []
        self._gaps: list[tuple[float, int]] = []
        self._burst_at: float | None = None
        self._burst_gap, self._burst_deltas = 0.0, 0

    def restart(self) -> None:
        """The next delta belongs to another answer."""
        self._burst_at, self._burst_gap = None, 0.0

    def delta(self, now: float, batch: int, stalled_until: float) -> None:
        """Record a delta. The gap before it is left out if it began before `stalled_until`."""
        self.steps += 1
        if (before := self._burst_at) is not None and now - before < _BURST_SECONDS:
            self._burst_deltas += 1
            return
        if self._burst_gap:
            self._gaps.append((self._burst_gap / self._burst_deltas, batch))
        self._burst_gap = 0.0 if before is None or before < stalled_until else now - before
        self._burst_at, self._burst_deltas = now, 1
        if len(self._gaps) >= _GAPS_PER_SAMPLE:
            gaps, batches = zip(*self._gaps, strict=True)
            self._gaps.clear()
            self._add(fmean(batches), median(gaps), now)

    def at(self, batch: float) -> float:
        """The expected duration of a step, or 0 before the first sample."""
        points = self._points
        if len(points) < 2:
            return self.seconds
        after = bisect_left(points, batch, key=lambda point: point.batch)
        if 0 < after < len(points):
            low = points[after - 1]
            return low.seconds + _slope(low, points[after]) * (batch - low.batch)
        nearest = points[-1 if after else 0]
        seconds = nearest.seconds + self._slope() * (batch - nearest.batch)
        return max(seconds, nearest.seconds / 2)

    def largest_batch(self, seconds: float) -> float:
        """The largest batch whose step takes at most so long."""
        points = self._points
        if len(points) < 2:
            return math.inf
        last = max((n for n, each in enumerate(points) if each.seconds <= seconds), default=-1)
        low = points[max(last, 0)]
        slope = _slope(low, points[last + 1]) if 0 <= last < len(points) - 1 else self._slope()
        return low.batch + (seconds - low.seconds) / slope if slope > 0 else math.inf

    def _slope(self) -> float:
        return max(_slope(self._points[0], self._points[-1]), 0)

    def _add(self, batch: float, seconds: float, now: float) -> None:
        self.seconds = seconds
        self.samples += 1
        point, kept = _Point(batch, seconds, now), []
        for old in self._points:
            if abs(math.log2(old.batch / batch)) * _POINTS_PER_DOUBLING < 1:
                point = _Point(
                    old.batch + _SAMPLE_WEIGHT * (point.batch - old.batch),
                    old.seconds + _SAMPLE_WEIGHT * (point.seconds - old.seconds),
                    now,
                )
            elif old.batch < batch or now - old.measured_at < _EXPIRY_SECONDS:
                kept.append(old)
        self._points = sorted([*kept, point])


def _slope(low: _Point, high: _Point) -> float:
    return (high.seconds - low.seconds) / (high.batch - low.batch)
