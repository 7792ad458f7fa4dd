"""Approximates a chat's prompt for prefix-aware routing, without a chat template or tokenizer.

The tools and messages are concatenated in the order in which a template would render them. Typed
and JSON messages give the same bytes, so a conversation stays on its engine whichever form it
arrives in. The limits below bound how much of a prompt is read.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from data_plane.codec.jsontext import Object, dump
from tokenplane.v1.request_pb2 import ChatRequest, ContentPart

# The prefix of Claude Code's first system block, which differs in every request and is not meant
# for the model.
BILLING_BLOCK = "x-anthropic-billing-header:"
MAX_BYTES = 4 << 20
MAX_PIECES = 20_000
# An image or audio clip takes about 512 tokens of context, regardless of its size in bytes.
_MEDIA_BYTES = 2048
_DIGEST_CHARACTERS = 32
# With at most this many media parts, JSON messages stay within the limits above.
_MAX_MEDIA_PARTS = 500


def typed_prompt(chat: ChatRequest) -> tuple[bytes, int]:
    """Return the prompt, truncated to the limits, and its size.

    String content and a text part give the same bytes, as they do in a chat template.
    """
    pieces, characters = [], 0
    if tools := chat.tools_json:
        pieces.append(_without_cache_control(tools)[:MAX_BYTES])
    # A slice copies a repeated field in one call, which is much cheaper than iterating over it.
    for message in chat.messages[:MAX_PIECES]:
        pieces.append(f"\0{message.role}\0{message.name}\0")
        content = message.content
        texts: Iterable[str] = [content] if content else map(_part_text, message.parts[:MAX_PIECES])
        if calls := message.tool_calls_json:
            texts = chain(texts, [_without_cache_control(calls)])
        for text in texts:
            pieces.append(text[: MAX_BYTES - characters])
            characters += len(text)
            if characters >= MAX_BYTES or len(pieces) >= MAX_PIECES:
                return "".join(pieces).encode(), characters
    whole = "".join(pieces).encode()
    return whole, len(whole)


class Rendered(NamedTuple):
    """A prompt, or the part of it that some consecutive JSON messages make."""

    text: bytes
    pieces: int
    media: int


def json_prompt(tools_json: str, parts: Iterable[Rendered | None]) -> Rendered | None:
    """Return the prompt, or None if a part is missing or they exceed the limits together."""
    texts, pieces, media = [_without_cache_control(tools_json).encode()], 1, 0
    for part in parts:
        if part is None:
            return None
        texts.append(part.text)
        pieces, media = pieces + part.pieces, media + part.media
    is_within_limits = pieces < MAX_PIECES and media <= _MAX_MEDIA_PARTS
    return Rendered(b"".join(texts), pieces, media) if is_within_limits else None


def render(messages: list[Any]) -> Rendered | None:
    """Return None if the messages have unusual types or exceed the limits."""
    if len(messages) > MAX_PIECES:
        return None
    pieces, media = list[str](), 0
    add = pieces.append
    for message in messages:
        if type(message) is not dict or type(role := message.get("role")) is not str:
            return None
        content = message.get("content")
        if len(message) == 2 and type(content) is str:
            pieces += f"\0{role}\0\0", content
            continue
        name, calls = message.get("name"), message.get("tool_calls")
        if not (_is_text(name) and _is_text(message.get("tool_call_id"))):
            return None
        add(f"\0{role}\0{name or ''}\0")
        if type(content) is str:
            add(content)
        elif type(content) is list and len(content) < MAX_PIECES:
            for part in content:
                if type(part) is not dict or not _is_text(part.get("type")):
                    return None
                if type(text := part.get("text")) is not str:
                    if text is not None or (media := media + 1) > _MAX_MEDIA_PARTS:
                        return None
                    text = _media_text(_extra_json(part))
                add(text)
        elif content is not None:
            return None
        if type(calls) is list:
            add(_without_cache_control(dump(calls).decode()) if calls else "")
        elif calls is not None:
            return None
    if len(pieces) >= MAX_PIECES:
        return None
    # Encode before joining, since a joined str would be as wide as its widest character.
    return Rendered(b"".join(map(str.encode, pieces)), len(pieces), media)


def _is_text(value: object) -> bool:
    return value is None or type(value) is str


def _extra_json(part: Object) -> str:
    """Return what `ContentPart.extra_json` would hold for this part."""
    fields = {key: value for key, value in part.items() if key != "type" or value is None}
    return dump(fields).decode() if fields else ""


def _part_text(part: ContentPart) -> str:
    return part.text if part.HasField("text") else _media_text(part.extra_json)


def _media_text(json: str) -> str:
    digest = xxh3_128_hexdigest(_without_cache_control(json)[:MAX_BYTES].encode())
    return digest * (_MEDIA_BYTES // _DIGEST_CHARACTERS)


def _without_cache_control(json: str) -> str:
    """Remove `cache_control` markers, which clients move every turn and engines ignore."""
    if len(json) > MAX_BYTES or '"cache_control"' not in json:
        return json
    try:
        value = msgspec.json.decode(json)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item.pop("cache_control", None)
        return msgspec.json.encode(value).decode()
    except (msgspec.DecodeError, RecursionError):
        return json  # The engine will reject it with its own error.
