"""Formats a caller's remaining rate limits as OpenAI's x-ratelimit-* headers."""

from collections.abc import Iterator

from tokenplane.v1.limits_pb2 import RateLimits

LIMIT_HEADERS = tuple(
    f"x-ratelimit-{part}-{kind}"
    for kind in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
)


def limit_headers(limits: RateLimits) -> Iterator[tuple[str, str]]:
    for kind, left in (("requests", limits.requests), ("tokens", limits.tokens)):
        if left.limit:
            yield f"x-ratelimit-limit-{kind}", str(left.limit)
            yield f"x-ratelimit-remaining-{kind}", str(left.remaining)
            yield f"x-ratelimit-reset-{kind}", _duration(left.reset.ToMilliseconds())


def _duration(milliseconds: int) -> str:
    """Format a duration as Go does: 20ms, 1.5s, 6m0s, 2h0m5s."""
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{rest / 1000:g}s"
