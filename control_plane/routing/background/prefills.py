"""Paces a target's background prefills.

A prefill stalls the engine's step, and a step cannot be interrupted. So it delays the next token of
every running answer, and the first token of a request that arrives meanwhile. The stall per prompt
token is measured from the silences between background deltas. Prefills then get a *duty*: the
fraction of the time for which they may stall the engine.
"""

import math
from collections import deque
from statistics import median

from control_plane.routing.background.lease import BackgroundLease
from control_plane.routing.backlog import DEFAULT_SPEED

# The stall per token is the median of so many prefills. A shorter prompt counts as this long.
_STALL_SAMPLES, _MIN_TOKENS = 5, 16
_MAX_DELAY_SECONDS = 60.0
# Unused duty is saved for this long, since attempts do not end at regular intervals.
_CREDIT_SECONDS = 1.0
_TTFT_SAMPLES = 200
_TAIL = 0.05
# Bounds on the fraction of requests that may be pushed into the tail, which few samples describe.
_MIN_PUSHED, _MAX_PUSHED = 0.005, 0.02
# A delayed request also delays those behind it, which the estimate leaves out.
_MARGIN = 0.6


class Prefills:
    def __init__(self) -> None:
        #: The attempts without a first token, with the duty and the delay that each was given.
        self.pending: dict[BackgroundLease, tuple[float, float]] = {}
        self.pending_tokens = 0
        #: The earliest time for the next prefill.
        self.next_at = -math.inf
        self._ended_at = -math.inf
        self._heard_at = 0.0
        #: The prefill that has had the engine to itself, if any, and its stall so far.
        self._alone: BackgroundLease | None = None
        self._stalled = 0.0
        self._per_token = 1 / DEFAULT_SPEED
        self._samples = deque([self._per_token] * 2, maxlen=_STALL_SAMPLES)

    @property
    def busy_until(self) -> float:
        """When the latest prefill ended. Infinite while one is pending."""
        return math.inf if self.pending else self._ended_at

    def seconds_for(self, tokens: int) -> float:
        return tokens and max(tokens, _MIN_TOKENS) * self._per_token

    def begin(self, lease: BackgroundLease, now: float, duty: float, is_decoding: bool) -> None:
        """`is_decoding` says whether other background attempts are sending deltas."""
        if not (self.pending or is_decoding):
            self._heard_at = now
        self._alone, self._stalled = None if self.pending else lease, 0.0
        self.pending_tokens += lease.prefill_tokens
        delay = min(self.seconds_for(lease.prefill_tokens) / duty, _MAX_DELAY_SECONDS) * (duty < 1)
        self.pending[lease] = duty, delay
        self.next_at = max(self.next_at, now - _CREDIT_SECONDS) + delay

    def heard(self, now: float, step_seconds: float) -> None:
        """Record output of any background attempt."""
        if self.pending and (stall := now - self._heard_at - step_seconds) > 0:
            self._stalled += stall
        self._heard_at = now

    def end(self, lease: BackgroundLease, now: float, is_timed: bool, is_sample: bool) -> None:
        """`is_timed`: the prefill has ended just now. `is_sample`: its stall is typical."""
        if lease not in self.pending:
            return
        duty, delay = self.pending.pop(lease)
        self.pending_tokens -= lease.prefill_tokens
        self._ended_at = now
        if is_timed and lease is self._alone:  # Take back what the estimate was too high by.
            self.next_at -= max(delay - self._stalled / duty, 0)
        if is_timed and is_sample and lease is self._alone:
            self._samples.append(self._stalled / max(lease.prefill_tokens, _MIN_TOKENS))
            self._per_token = median(self._samples)
        self._alone = None


class FirstTokens:
    """The recent interactive TTFTs on a target, as they would be without background work."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_TTFT_SAMPLES)
        #: 0 before the first sample.
        self.p95 = 0.0

    def add(self, seconds: float) -> None:
        self._samples.append(seconds)
        self.p95 = sorted(self._samples)[int((1 - _TAIL) * (len(self._samples) - 1))]

    def duty(self, stall: float, allowed_delay: float) -> float:
        """The duty of stalls of this length that raises the p95 by at most `allowed_delay`.

        A request that arrives during a stall waits for the rest of it, which is uniformly
        distributed. Such requests may fill the part of the tail that the others leave.
        """
        limit, count = self.p95 + allowed_delay, len(self._samples)
        late = sum(each > limit for each in self._samples) / count
        pushed = sum(1 - (limit - x) / stall for x in self._samples if limit - stall < x <= limit)
        allowed = min(max(_TAIL - late, _MIN_PUSHED), _MAX_PUSHED)
        return _MARGIN * allowed * count / pushed if pushed > 0 else 1
