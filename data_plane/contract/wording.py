"""Words that the control plane's diagnosis and the command line's output share."""

import math

from tokenplane.v1 import history_pb2 as history

#: The values of `EngineStatus.state` that mean a fault, as opposed to an operator's action.
#: "tripped" is an open circuit breaker.
FAULTY_STATES = ("unhealthy", "stalled", "tripped")

_WAITS = {
    history.WAIT_REASON_NO_ENGINE: "an engine to come up",
    history.WAIT_REASON_BUSY: "a free engine",
    history.WAIT_REASON_KV_MEMORY: "KV memory",
    history.WAIT_REASON_PAUSED: "a pause to end",
    history.WAIT_REASON_RETRY: "a retry",
    history.WAIT_REASON_SPARE_CAPACITY: "spare capacity",
    history.WAIT_REASON_RATE_LIMIT: "a rate limit",
}


def waits_for(reason: history.WaitReason.ValueType) -> str:
    """Return the phrase that completes "the request is waiting for ..."."""
    return _WAITS.get(reason, "a turn")


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 engine" or "1,200 engines"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def duration_text(seconds: float) -> str:
    """Format a time to wait, rounded up: "31 s", "5 min", "20 h 50 min" or "3 days 4 h"."""
    if seconds <= 120:
        return f"{max(math.ceil(seconds), 1)} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days = 0
    if hours >= 24:
        (days, hours), minutes = divmod(math.ceil(seconds / 3600), 24), 0
    parts = {counted(days, "day"): days, f"{hours} h": hours, f"{minutes} min": minutes}
    return " ".join(text for text, amount in parts.items() if amount)
