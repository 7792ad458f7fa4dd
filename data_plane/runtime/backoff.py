"""Exponential backoff with jitter, for retries and reconnections."""

from collections.abc import Callable
from random import Random

from tenacity import RetryCallState, Retrying, wait_exponential
from tenacity.wait import wait_base


class JitteredWait(wait_base):
    """Waits 50% to 100% of the exponential backoff. tenacity's own jitter cannot be seeded."""

    def __init__(self, first: float, longest: float, rng: Random) -> None:
        self._ceiling = wait_exponential(multiplier=first, max=longest)
        self._rng = rng

    def __call__(self, retry_state: RetryCallState) -> float:
        return self._ceiling(retry_state) * self._rng.uniform(0.5, 1)


class Backoff:
    """Drives tenacity's retry loop from callback-based code, which cannot run inside the loop.

    Each call of `failed` advances the loop by one attempt. tenacity computes the wait and calls
    `sleep`, which must set a timer for the next attempt instead of blocking.
    """

    def __init__(self, wait: wait_base, sleep: Callable[[float], None]) -> None:
        self._tries = iter(Retrying(wait=wait, sleep=sleep))
        self._current = next(self._tries)

    def failed(self, error: Exception) -> None:
        self._current.retry_state.set_exception((type(error), error, None))
        self._current = next(self._tries)
