"""Hides the cached token count from clients when all teams share one prefix cache."""

from copy import deepcopy

from tokenplane.v1.step_pb2 import End


def without_hidden_hits(end: End) -> End:
    """Return the end of an attempt as its client may see it."""
    if not (end.cache_hits_hidden and end.usage.cached_tokens):
        return end
    public = deepcopy(end)
    public.usage.cached_tokens = 0
    return public
