"""The limit on the requests that one replica holds at once (--max-concurrency)."""

from control_plane.settings import ControlSettings
from control_plane.teams.quota import moving_average
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT


class ConcurrencyLimit:
    def __init__(self) -> None:
        self._count = 0
        self._mean_seconds = 0.0

    def is_full(self, settings: ControlSettings) -> bool:
        return self._count >= settings.max_concurrency

    def enter(self, settings: ControlSettings) -> None:
        """Count a request, or raise Failure with the expected time until the next one ends."""
        if self.is_full(settings):
            why = f"too many requests: the router has {self._count} at once (--max-concurrency)"
            raise Failure(REASON_OVER_LIMIT, why, retry_after=self._mean_seconds / self._count)
        self._count += 1

    def leave(self, seconds: float | None) -> None:
        """`seconds` is the request's duration, or None if it failed."""
        self._count -= 1
        if seconds is not None:
            self._mean_seconds = moving_average(self._mean_seconds, seconds)
