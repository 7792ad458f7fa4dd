"""Requests to an engine whose prefix cache cannot be partitioned by `cache_salt`.

All teams share such a cache, so a count of cached tokens would tell one team what another has
sent. The counts are removed from what the client gets. The control plane still receives the true
count in `End.usage`, for routing and for the operator's metrics.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from data_plane.codec.jsontext import Object, dump
from data_plane.contract.failure import Failure
from data_plane.contract.requests import cache_salted_body
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.usage import uint32_or_zero

_Send = Callable[[], Awaitable[None]]

# The objects with token counts, in a reply or in an event's `response` or `message`.
_COUNTS = ("usage", "timings", "meta_info", "metrics")
# llama.cpp's reports on the part of the prompt that it had to compute.
_REPORTS = ("prompt_progress", "__verbose")
_PROMPT_TIMINGS = ("prompt_ms", "prompt_per_token_ms", "prompt_per_second")
_MAY_HAVE_COUNTS = re.compile("|".join(f'"{key}"' for key in _COUNTS + _REPORTS).encode())


class SharedCache:
    """Runs the attempts of one engine, and remembers whether it refuses `cache_salt`."""

    def __init__(self) -> None:
        self._refuses_salt = False

    async def run(self, requests: RequestFormat, attempt: Attempt, send: _Send) -> None:
        """Call `send`, and again without `cache_salt` if the engine rejects that field.

        The salt is sent even to a server that is not known to apply it, since it might.
        """
        requests.discovery.stale_cache.avoid(attempt)
        request = attempt.request
        is_shared = not requests.applies_cache_salt(request)
        attempt.ending.cache_hits_hidden = is_shared and request.hide_shared_cache_hits
        body = cache_salted_body(request) if is_shared else None
        if body is None or not body.cache_salt:
            await send()
            return
        if not self._refuses_salt:
            try:
                await send()
                return
            except Failure as failure:
                if not _is_about_salt(failure) or attempt.answered or attempt.leg:
                    raise
        body.ClearField("cache_salt")
        await send()
        self._refuses_salt = True


def _is_about_salt(failure: Failure) -> bool:
    if (reply := failure.http) is None or reply.status not in (400, 422):
        return False
    return "cache_salt" in failure.message or b"cache_salt" in reply.body


def without_cache_hits(reply: Object) -> Object:
    """Return a copy of a reply or chunk that reads as if nothing had been cached."""
    hidden = {key: value for key, value in reply.items() if key not in _REPORTS}
    for key, value in hidden.items():
        if type(value) is dict and key in _COUNTS:
            hidden[key] = _uncached(value)
        elif type(value) is dict and key in ("response", "message"):
            hidden[key] = without_cache_hits(value)
    return hidden


def json_without_cache_hits(data: bytes) -> bytes:
    """Apply `without_cache_hits` to a relayed body, which may hold a list of replies."""
    if not _MAY_HAVE_COUNTS.search(data):
        return data
    try:
        value: Any = msgspec.json.decode(data)
    except msgspec.DecodeError:
        return data
    if type(value) is list:
        return dump([without_cache_hits(x) if type(x) is dict else x for x in value])
    return dump(without_cache_hits(value)) if type(value) is dict else data


def _uncached(counts: Object) -> Object:
    hidden = {key: value for key, value in counts.items() if key not in _PROMPT_TIMINGS}
    # Anthropic's usage and llama.cpp's timings leave cached tokens out of the prompt's size.
    for total, parts in (
        ("input_tokens", ("cache_read_input_tokens", "cache_creation_input_tokens")),
        ("prompt_n", ("cache_n",)),
    ):
        if type(counts.get(total)) is int:
            hidden[total] += sum(uint32_or_zero(counts.get(part)) for part in parts)
    for key, value in hidden.items():
        if type(value) is dict:
            hidden[key] = _zeroed(value) if "cache" in key else _uncached(value)
        elif "cache" in key and type(value) in (int, float):
            hidden[key] = 0
    return hidden


def _zeroed(counts: Object) -> Object:
    return {key: 0 if type(value) is int else None for key, value in counts.items()}
