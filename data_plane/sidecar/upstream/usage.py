"""Arithmetic on usage objects, so that a split or continued answer is counted like a single one."""

from copy import deepcopy

from data_plane.codec.jsontext import Object
from data_plane.sidecar.upstream.request import UpstreamRequest
from data_plane.sidecar.upstream.splice import Splice

_DETAILS = "prompt_tokens_details"


def uint32_or_zero(value: object) -> int:
    """`value` if it is a valid uint32 count, or else 0."""
    return value if type(value) is int and 0 <= value < 1 << 32 else 0


def share_of(request: UpstreamRequest, usage: Object) -> Object:
    """The part of its attempt's usage that one upstream request contributes."""
    prompt = uint32_or_zero(usage.get("prompt_tokens"))
    completion = uint32_or_zero(usage.get("completion_tokens"))
    if request.splice:  # The engine counted the previously generated tokens as prompt tokens.
        prompt, completion = (
            max(prompt - request.splice.tokens, 0),
            completion + request.splice.tokens,
        )
    share = usage | counts(prompt, completion)
    if request.splice:
        _add_earlier_reasoning(share, request.splice)
    if not request.counts_prompt:
        return without_prompt(share)
    if cached_tokens(share) > prompt:
        set_cached_tokens(share, prompt)
    return share


def _add_earlier_reasoning(usage: Object, splice: Splice) -> None:
    """Add the reasoning tokens generated before the interruption.

    If the reasoning had already ended, the new engine's own count is ignored: it did not see the
    end, and may have counted all of its tokens.
    """
    for place in splice.reasoning_count_places:
        holder = usage
        if place:
            holder = usage[place] = dict(usage.get(place) or {})
        own = uint32_or_zero(holder.get("reasoning_tokens")) if splice.is_in_reasoning else 0
        holder["reasoning_tokens"] = splice.reasoning_tokens + own


def without_prompt(usage: Object) -> Object:
    """The usage without its prompt tokens, for all but the first sample of a prompt."""
    rest = {key: deepcopy(value) for key, value in usage.items() if key != _DETAILS}
    return rest | counts(0, uint32_or_zero(usage.get("completion_tokens")))


def counts(prompt: int, completion: int) -> Object:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def add(total: Object, share: Object) -> None:
    """Add the counts of `share` to `total`, at any depth."""
    for key, value in share.items():
        if type(value) is int and type(total.get(key)) is int:
            total[key] += value
        elif type(value) is dict and type(total.get(key)) is dict:
            add(total[key], value)
        elif total.get(key) is None:
            total[key] = value


def cached_tokens(usage: Object) -> int:
    details = usage.get(_DETAILS)
    return uint32_or_zero(details.get("cached_tokens")) if type(details) is dict else 0


def set_cached_tokens(usage: Object, tokens: int) -> None:
    """Set the cached token count, but do not add a details object only to report zero."""
    if tokens or usage.get(_DETAILS):
        usage[_DETAILS] = (usage.get(_DETAILS) or {}) | {"cached_tokens": tokens}
