"""The duration of a target's decode step, as a function of its batch size.

It is measured from the gaps between the tokens of one background answer, so interactive tokens
cost nothing. The mean of a run of gaps cancels the jitter of their delivery, and the median of a
few runs leaves out those that a prefill has stalled. That is one sample. Samples are averaged by
batch size, and the function is linear between those points.
"""

import math
from bisect import bisect_left
from statistics import fmean, median
from typing import NamedTuple

_GAPS_PER_RUN, _RUNS_PER_SAMPLE = 4, 5
_POINTS_PER_DOUBLING = 3
_MIN_WEIGHT = 0.1
# A point above the current batch size expires, so that one slow moment is no lasting limit. It
# lasts this long for each of its samples.
_EXPIRY_SECONDS, _MAX_EXPIRY_SECONDS = 3.0, 60.0
_MAX_NOISE = 0.1


class _Point(NamedTuple):
    batch: float
    seconds: float
    samples: int
    expires_at: float


class StepTimes:
    def __init__(self) -> None:
        #: The duration at the batch size of the latest sample, or 0.
        self.seconds = 0.0
        #: The mean relative difference between a sample and its point.
        self.noise = 0.0
        #: How many steps have been seen, and how many samples they gave.
        self.steps = self.samples = 0
        self._points: list[_Point] = []
        self._runs: list[tuple[float, int]] = []
        self._delta_at: float | None = None
        self._run_seconds, self._run_gaps = 0.0, 0

    def restart(self) -> None:
        """The next delta belongs to another answer."""
        self._delta_at = None

    def delta(self, now: float, batch: int, stalled_until: float) -> None:
        """Record a delta. The gap before it is left out if it began before `stalled_until`."""
        self.steps += 1
        before, self._delta_at = self._delta_at, now
        if before is None or before < stalled_until:
            return
        self._run_seconds += now - before
        self._run_gaps += 1
        if self._run_gaps == _GAPS_PER_RUN:
            self._runs.append((self._run_seconds / _GAPS_PER_RUN, batch))
            self._run_seconds, self._run_gaps = 0.0, 0
        if len(self._runs) == _RUNS_PER_SAMPLE:
            runs, batches = zip(*self._runs, strict=True)
            self._runs.clear()
            if seconds := median(runs):
                self._add(fmean(batches), seconds, now)

    def at(self, batch: float) -> float:
        """The expected duration of a step, or 0 before the first sample."""
        points = self._points
        if len(points) < 2:
            return points[0].seconds if points else 0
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
        self.samples += 1
        points = [x for x in self._points if x.batch < batch or now < x.expires_at]
        old = min(points, key=lambda x: abs(math.log(x.batch / batch)), default=None)
        samples = 1
        if old is not None and abs(math.log2(old.batch / batch)) * _POINTS_PER_DOUBLING < 1:
            points.remove(old)
            samples, change = old.samples + 1, seconds / old.seconds - 1
            self.noise += _MIN_WEIGHT * (min(abs(change), _MAX_NOISE) - self.noise)
            weight = max(1 / samples, _MIN_WEIGHT)
            batch = old.batch + weight * (batch - old.batch)
            seconds = old.seconds * (1 + weight * min(change, 1))
        expires_at = now + min(samples * _EXPIRY_SECONDS, _MAX_EXPIRY_SECONDS)
        self._points = sorted([*points, _Point(batch, seconds, samples, expires_at)])
        self.seconds = seconds


def _slope(low: _Point, high: _Point) -> float:
    return (high.seconds - low.seconds) / (high.batch - low.batch or 1)
