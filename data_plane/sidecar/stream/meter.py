"""Reads the token counts of a relayed reply, and detects its first token."""

import re

import msgspec

from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.output_pb2 import Usage

# Events that the Responses and Messages APIs send before the prompt has been computed.
_OPENING = re.compile(
    rb"\s*(:.*|event: ?(response\.(created|queued|in_progress|\w+\.added)|message_start|ping"
    rb'|content_block_start)\n.*|data: ?\{"type": ?"response\.(created|queued|in_progress)".*)',
    re.DOTALL,
)


class _Details(msgspec.Struct):
    cached_tokens: object = None


class _Counts(msgspec.Struct):
    """The usage fields of the Responses API, the Messages API and SGLang's /generate."""

    input_tokens: object = None
    output_tokens: object = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: object = None
    cache_creation_input_tokens: object = None
    prompt_tokens: object = None
    completion_tokens: object = None
    cached_tokens: object = None


class _Holder(msgspec.Struct):
    usage: _Counts | None = None


class _Reply(_Holder):
    response: _Holder | None = None
    message: _Holder | str | None = None
    meta_info: _Counts | None = None


_read = msgspec.json.Decoder(_Reply | list[_Reply]).decode


def is_opening(event: bytes) -> bool:
    return _OPENING.fullmatch(event) is not None


def note_usage(data: bytes, usage: Usage) -> None:
    """Update `usage` from a reply or event. Counts never decrease, since events may omit some."""
    try:
        found = _read(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return
    prompt = output = cached = 0
    for reply in found if isinstance(found, list) else [found]:
        inner = reply.response or reply.message
        counts = reply.usage or reply.meta_info or (isinstance(inner, _Holder) and inner.usage)
        if not counts:
            continue
        read, details = uint32_or_zero(counts.cache_read_input_tokens), counts.input_tokens_details
        prompt += uint32_or_zero(counts.input_tokens or counts.prompt_tokens)
        prompt += read + uint32_or_zero(counts.cache_creation_input_tokens)
        output += uint32_or_zero(counts.output_tokens or counts.completion_tokens)
        cached += read + uint32_or_zero(details.cached_tokens if details else counts.cached_tokens)
    if prompt or output:
        usage.prompt_tokens = max(usage.prompt_tokens, uint32_or_zero(prompt))
        usage.completion_tokens = max(usage.completion_tokens, uint32_or_zero(output))
        usage.cached_tokens = max(usage.cached_tokens, uint32_or_zero(cached))
        usage.total_tokens = uint32_or_zero(usage.prompt_tokens + usage.completion_tokens)
