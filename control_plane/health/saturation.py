"""Backpressure: when an engine has more work than it can start.

- An engine without a stated capacity reports the concurrency at which requests begin to queue
  inside it. From there on it is saturated, and routing holds requests back from it.
- An engine that answers "busy" gets no new work for a short cooldown, or for its Retry-After.
- An engine that attaches while it is working gets nothing until it has reported that work.
"""

from control_plane.fleet.engine import Engine
from control_plane.health.verdicts import Verdicts
from data_plane.runtime.clock import Clock

_MIN_COOLDOWN, _MAX_COOLDOWN = 0.05, 300.0
_MAX_REPORT_SECONDS = 1.0


class Saturation:
    def __init__(self, verdicts: Verdicts, clock: Clock) -> None:
        self._verdicts, self._clock = verdicts, clock

    def load_changed(self, engine: Engine) -> None:
        if engine.load.saturated_at != engine.health.saturated_at:
            self._verdicts.update(engine, saturated_at=engine.load.saturated_at)

    def answered_busy(self, engine: Engine, retry_after: float) -> None:
        until = self._clock.now() + max(min(retry_after, _MAX_COOLDOWN), _MIN_COOLDOWN)
        self._verdicts.update(engine, busy_until=max(engine.health.busy_until, until))

    def joined_with_work(self, engine: Engine) -> None:
        self._verdicts.update(engine, busy_until=self._clock.now() + _MAX_REPORT_SECONDS)

    def work_reported(self, engine: Engine) -> None:
        self._verdicts.update(engine, busy_until=0)
