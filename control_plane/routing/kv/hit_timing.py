"""Infers a prompt's cache hit from its prefill time, for an engine that reports no cached tokens.

The backlog's prefill speed cannot be used for this. It assumes that the expected hits happened, so
when they do not, it falls until every miss looks like a hit. The speed here is measured only on
prompts that are mostly new to the engine.
"""

# The TTFT of a shorter prefill is mostly network time and the wait for the next engine step.
_MIN_SAMPLE_TOKENS = 2048
_DECAY = 0.9


class HitTiming:
    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def prefilled_tokens(self, tokens: int, new_tokens: int, seconds: float) -> float | None:
        """How many of a prompt's `tokens` were prefilled in `seconds`, if that can be told.

        The engine has never been sent `new_tokens` of them.
        """
        if new_tokens >= max(_MIN_SAMPLE_TOKENS, tokens / 2):
            self._tokens = self._tokens * _DECAY + new_tokens
            self._seconds = self._seconds * _DECAY + seconds
            return None
        return min(seconds * self._tokens / self._seconds, tokens) if self._seconds else None
