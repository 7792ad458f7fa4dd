"""A target's prefill backlog, and its prefill speed as measured from first tokens.

The model assumes that an engine prefills prompts in arrival order. The speed is throughput: tokens
divided by the time during which any prompt was outstanding. That also gives the right figure for
an engine that prefills several prompts in one step.
"""

import math
from collections.abc import Hashable

#: Tokens per second, until an engine has been measured.
DEFAULT_SPEED = 10_000.0
# The TTFT of a shorter prompt is mostly network time and the wait for the next engine step.
_MIN_SAMPLE_TOKENS = 128
_MIN_SAMPLES = 3
_DECAY_SECONDS = 60.0
# The next prompt is sent before the backlog is empty, so that the engine never idles. The lead is
# the time for this many tokens, or a little over one round trip if that is longer.
_LEAD_TOKENS = 1024
_LEAD_ROUND_TRIPS = 1.25
_LEAD_SECONDS = 0.005
# The round trip is the lowest TTFT seen. It grows with each sample, in case the network has slowed.
_ROUND_TRIP_GROWTH = 1.005
# No request is held while the backlog is below a window. A burst of first tokens shows how much
# the engine prefills in one step, and the window then covers three such steps. Without it, an
# engine that gets too little work would look slow, and would keep getting too little.
_MIN_WINDOW = 2048
_WINDOW_BURSTS = 3
_WINDOW_DECAY = 0.7
# A first token is part of a burst if it follows the previous one within this gap, or this many
# times sooner than the measured speed allows.
_BURST_GAP, _BURST_SPEEDUP = 0.005, 4


class Backlog:
    def __init__(self) -> None:
        self.tokens = 0
        self.speed = DEFAULT_SPEED
        #: When the measured speed expires, so that an engine that was slow once is tried again.
        self.known_until = -math.inf
        #: When all outstanding prompts are expected to be prefilled.
        self.clear_at = 0.0
        #: The fraction of the lead that this replica skips, so that replicas do not send together.
        self.jitter = 0.0
        #: The tokens and the send time of each outstanding prompt.
        self._prompts: dict[Hashable, tuple[int, float]] = {}
        self._round_trip = math.inf
        self._window: float = _MIN_WINDOW
        self._burst_tokens = 0
        #: When the oldest outstanding prompt reached the head of the backlog.
        self._head_since = -math.inf
        self._samples = 0
        self._sampled_tokens = self._sampled_seconds = 0.0

    @property
    def measured(self) -> bool:
        return self._samples >= _MIN_SAMPLES

    @property
    def active_at(self) -> float:
        """When the latest prefill began or ended."""
        return self._head_since

    @property
    def longest(self) -> int:
        """The tokens of the longest outstanding prompt."""
        return max((tokens for tokens, _ in self._prompts.values()), default=0)

    @property
    def ready_at(self) -> float:
        """When the engine needs its next prompt."""
        if self.tokens < self._window:
            return -math.inf
        round_trip = _LEAD_ROUND_TRIPS * self._round_trip if self._samples else 0
        min_lead = _LEAD_TOKENS / self.speed
        lead = max(min_lead, round_trip) + _LEAD_SECONDS
        return self.clear_at - lead + self.jitter * min_lead

    def add(self, key: Hashable, tokens: int, now: float) -> None:
        if not self._prompts:
            self._head_since = now
        self._prompts[key] = tokens, now
        self.tokens += tokens
        self.clear_at = max(self.clear_at, now) + tokens / self.speed

    def finish(self, key: Hashable, now: float) -> float | None:
        """Record a prompt's first token. Returns its prefill time, if that is known."""
        if key not in self._prompts:
            return None
        (tokens, sent_at), seconds = self._prompts[key], None
        self._round_trip = min(self._round_trip * _ROUND_TRIP_GROWTH, max(now - sent_at, 0.001))
        self._update_window(tokens, now - self._head_since)
        if next(iter(self._prompts)) is key:
            seconds = max(now - self._head_since, 0)
            self._update_speed(tokens, seconds, now)
        else:
            # The earlier prompts report no first token (unary requests), or shared its step.
            for earlier in list(self._prompts):
                if earlier is key:
                    break
                self.tokens -= self._prompts.pop(earlier)[0]
        self.tokens -= self._prompts.pop(key)[0]
        self._head_since = now
        self.clear_at = now + self.tokens / self.speed
        return seconds

    def drop(self, key: Hashable, now: float) -> None:
        """Remove a prompt whose attempt ended without a first token. It is not a speed sample."""
        if key in self._prompts:
            if next(iter(self._prompts)) is key:
                self._head_since = now
            self.tokens -= self._prompts.pop(key)[0]
            self.clear_at = min(self.clear_at, now + self.tokens / self.speed)

    def _update_window(self, tokens: int, seconds: float) -> None:
        if seconds < _BURST_GAP or seconds * self.speed * _BURST_SPEEDUP < tokens:
            self._burst_tokens += tokens
            self._window = max(self._window, _WINDOW_BURSTS * self._burst_tokens)
        else:
            self._burst_tokens = 0
            self._window = max(self._window * _WINDOW_DECAY, _MIN_WINDOW)

    def _update_speed(self, tokens: int, seconds: float, now: float) -> None:
        if tokens < _MIN_SAMPLE_TOKENS:
            return
        decay = math.exp(min((self.known_until - now) / _DECAY_SECONDS - 1, 0))
        self._sampled_tokens = self._sampled_tokens * decay + tokens
        self._sampled_seconds = self._sampled_seconds * decay + seconds
        self._samples += 1
        self.speed = self._sampled_tokens / max(self._sampled_seconds, 1e-6)
        self.known_until = now + _DECAY_SECONDS
