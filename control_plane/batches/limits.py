"""Decides whether a team's limits leave room for another line of a batch.

A batch could use up a limit for hours, and the team's own interactive requests would be refused.
So it leaves them a quarter of each concurrency and per-minute limit. That does not lower its rate
under a per-minute limit, which is set by how fast the bucket refills.
"""

import math

from control_plane.teams.quotas import Quotas
from data_plane.access.callers import Caller

_RESERVED = 0.25


def holding_limit(quotas: Quotas, caller: Caller) -> str:
    """Describe a limit that the next line must wait for, or return "" if there is none."""
    now = quotas.clock.now()
    for quota in quotas.of(caller):
        if excess := quota.excess(now):
            return excess.message
        limits = quota.limits
        running = quota.running + sum(quota.running_elsewhere.values())
        allowed = max(math.floor((1 - _RESERVED) * limits.max_concurrency), 1)
        for name, is_near in (
            ("max_concurrency", limits.max_concurrency and running >= allowed),
            ("requests_per_minute", quota.requests.level(now) < _RESERVED * quota.requests.size),
            ("tokens_per_minute", quota.tokens.level(now) < _RESERVED * quota.tokens.size),
        ):
            if is_near and getattr(limits, name):
                return f"the {limits.kind} {limits.name!r} is near its {name}"
    return ""
