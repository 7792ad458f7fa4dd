"""Exponential backoff with jitter, for retries and reconnections."""

from random import Random

from tenacity import RetryCallState, Retrying, wait_exponential
from tenacity.wait import wait_base


class JitteredBackoff(wait_base):
    """Between half and all of the exponential wait. tenacity's own jitter cannot be seeded."""

    def __init__(self, first: float, longest: float, rng: Random) -> None:
        self._ceiling = wait_exponential(multiplier=first, max=longest)
        self._rng = rng

    def __call__(self, retry_state: RetryCallState) -> float:
        return self._ceiling(retry_state) * self._rng.uniform(0.5, 1)

    def after(self, failures: int) -> float:
        """The wait after this many failures in a row, for callers that run on timers."""
        state = RetryCallState(Retrying(wait=self), None, (), {})
        state.attempt_number = failures
        return self(state)
