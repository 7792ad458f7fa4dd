"""The prompts that an engine has yet to compute, and its speed as learned from first tokens."""

import math
from collections.abc import Hashable

#: Tokens a second, until an engine has been measured.
DEFAULT_SPEED = 10_000.0
# The time of a shorter prompt is mostly the network and the wait for a step.
_LEAST_SAMPLE_TOKENS = 128
_LEAST_SAMPLES = 3
_MEMORY_SECONDS = 60.0
# The next prompt is sent this early, or over a round trip if that is longer, so that the engine
# never runs dry.
_LEAD_ROUND_TRIPS = 1.25
_LEAD_TOKENS = 1024
_LEAD_SECONDS = 0.005
# The quickest first token is forgotten at this rate, in case round trips have become longer.
_ROUND_TRIP_GROWTH = 1.005
# Nothing is held while fewer tokens than a window are outstanding. First tokens that come in a
# burst show how much the engine takes in one step, and the window then covers three such steps.
# Otherwise an engine that is given too little would look slow, and so be given too little.
_LEAST_WINDOW = 2048
_WINDOW_BURSTS = 3
_WINDOW_DECAY = 0.7
# A first token belongs to a burst if it follows the last this soon, or this much too quickly.
_BURST_GAP, _BURST_SPEEDUP = 0.005, 4


class Backlog:
    """Takes an engine to compute prompts in order of arrival.

    The speed is throughput: tokens over the time in which any prompt was outstanding. So it comes
    out right for engines that compute several prompts at once.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.speed = DEFAULT_SPEED
        #: When the measured speed expires, so that an engine that was slow once is tried again.
        self.known_until = -math.inf
        #: When all its prompts should be computed. So the backlog shrinks as time passes.
        self.clear_at = 0.0
        #: The share of the lead that this replica lets pass, so that replicas do not send at once.
        self.lateness = 0.0
        #: The tokens of each, and when it was sent.
        self._prompts: dict[Hashable, tuple[int, float]] = {}
        self._round_trip = math.inf
        self._window: float = _LEAST_WINDOW
        self._burst_tokens = 0
        self._first_began_at = 0.0
        self._samples = 0
        self._sampled_tokens = self._sampled_seconds = 0.0

    @property
    def measured(self) -> bool:
        return self._samples >= _LEAST_SAMPLES

    @property
    def longest(self) -> int:
        """The tokens of its longest prompt."""
        return max((tokens for tokens, _ in self._prompts.values()), default=0)

    @property
    def opens_at(self) -> float:
        """When the engine needs its next prompt."""
        if self.tokens < self._window:
            return -math.inf
        round_trip = _LEAD_ROUND_TRIPS * self._round_trip if self._samples else 0
        least_lead = _LEAD_TOKENS / self.speed
        lead = max(least_lead, round_trip) + _LEAD_SECONDS
        return self.clear_at - lead + self.lateness * least_lead

    def add(self, key: Hashable, tokens: int, now: float) -> None:
        if not self._prompts:
            self._first_began_at = now
        self._prompts[key] = tokens, now
        self.tokens += tokens
        self.clear_at = max(self.clear_at, now) + tokens / self.speed

    def finish(self, key: Hashable, now: float) -> float | None:
        """A prompt is computed. Gives the seconds that it took, if that can be told."""
        if key not in self._prompts:
            return None
        (tokens, sent_at), seconds = self._prompts[key], None
        self._round_trip = min(self._round_trip * _ROUND_TRIP_GROWTH, max(now - sent_at, 0.001))
        self._fit_window(tokens, now - self._first_began_at)
        if next(iter(self._prompts)) is key:
            seconds = max(now - self._first_began_at, 0)
            self._learn(tokens, seconds, now)
        else:
            # Those before it give no first token (unary requests), or were computed beside it.
            for earlier in list(self._prompts):
                if earlier is key:
                    break
                self.tokens -= self._prompts.pop(earlier)[0]
        self.tokens -= self._prompts.pop(key)[0]
        self._first_began_at = now
        self.clear_at = now + self.tokens / self.speed
        return seconds

    def drop(self, key: Hashable, now: float) -> None:
        """An attempt has ended without a first token, which teaches nothing."""
        if key in self._prompts:
            if next(iter(self._prompts)) is key:
                self._first_began_at = now
            self.tokens -= self._prompts.pop(key)[0]
            self.clear_at = min(self.clear_at, now + self.tokens / self.speed)

    def _fit_window(self, tokens: int, seconds: float) -> None:
        if seconds < _BURST_GAP or seconds * self.speed * _BURST_SPEEDUP < tokens:
            self._burst_tokens += tokens
            self._window = max(self._window, _WINDOW_BURSTS * self._burst_tokens)
        else:
            self._burst_tokens = 0
            self._window = max(self._window * _WINDOW_DECAY, _LEAST_WINDOW)

    def _learn(self, tokens: int, seconds: float, now: float) -> None:
        if tokens < _LEAST_SAMPLE_TOKENS:
            return
        kept = math.exp(min((self.known_until - now) / _MEMORY_SECONDS - 1, 0))
        self._sampled_tokens = self._sampled_tokens * kept + tokens
        self._sampled_seconds = self._sampled_seconds * kept + seconds
        self._samples += 1
        self.speed = self._sampled_tokens / max(self._sampled_seconds, 1e-6)
        self.known_until = now + _MEMORY_SECONDS
