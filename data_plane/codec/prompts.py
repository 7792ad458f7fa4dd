"""A chat's prompt as routing reads it: the bytes that a chat template would read, in its order.

Typed messages and JSON messages give the same bytes, so a conversation keeps its engine whichever
way it comes. The work is bounded: a prompt is read only as far as the limits below.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from data_plane.codec.jsontext import Object, dump
from tokenplane.v1.request_pb2 import ChatRequest, ContentPart

#: Claude Code's first system block begins so. It differs in every request, and is not for the
#: model.
BILLING_BLOCK = "x-anthropic-billing-header:"
MOST_BYTES = 4 << 20
MOST_PIECES = 20_000
# An image or a sound takes about 512 tokens of a context, however many bytes it has.
_MEDIA_BYTES = 2048
_DIGEST_CHARACTERS = 32
# JSON messages stay within the limits above if they have no more media than this.
_MOST_MEDIA = 500


def typed_prompt(chat: ChatRequest) -> tuple[bytes, int]:
    """The prompt's beginning, and its size. A string and a text part are the same to a template."""
    pieces, characters = [], 0
    if tools := chat.tools_json:
        pieces.append(_without_cache_control(tools)[:MOST_BYTES])
    # A slice copies a repeated field in one call, which is much cheaper than iterating over it.
    for message in chat.messages[:MOST_PIECES]:
        pieces.append(f"\0{message.role}\0{message.name}\0")
        content = message.content
        texts: Iterable[str] = (
            [content] if content else map(_part_text, message.parts[:MOST_PIECES])
        )
        if calls := message.tool_calls_json:
            texts = chain(texts, [_without_cache_control(calls)])
        for text in texts:
            pieces.append(text[: MOST_BYTES - characters])
            characters += len(text)
            if characters >= MOST_BYTES or len(pieces) >= MOST_PIECES:
                return "".join(pieces).encode(), characters
    whole = "".join(pieces).encode()
    return whole, len(whole)


def json_prompt(tools_json: str, messages: list[Any]) -> bytes | None:
    """None unless the messages have their usual types, and are few enough to be read whole."""
    if len(messages) > MOST_PIECES:
        return None
    pieces, media = [_without_cache_control(tools_json)], 0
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
        elif type(content) is list and len(content) < MOST_PIECES:
            for part in content:
                if type(part) is not dict or not _is_text(part.get("type")):
                    return None
                if type(text := part.get("text")) is not str:
                    if text is not None or (media := media + 1) > _MOST_MEDIA:
                        return None
                    text = _media_text(_further_fields(part))
                add(text)
        elif content is not None:
            return None
        if type(calls) is list:
            add(_without_cache_control(dump(calls).decode()) if calls else "")
        elif calls is not None:
            return None
    # Joined as text, all would be widened to the widest character of any piece.
    return b"".join(map(str.encode, pieces)) if len(pieces) < MOST_PIECES else None


def _is_text(value: object) -> bool:
    return value is None or type(value) is str


def _further_fields(part: Object) -> str:
    """What `ContentPart.extra_json` would be."""
    fields = {key: value for key, value in part.items() if key != "type" or value is None}
    return dump(fields).decode() if fields else ""


def _part_text(part: ContentPart) -> str:
    return part.text if part.HasField("text") else _media_text(part.extra_json)


def _media_text(json: str) -> str:
    digest = xxh3_128_hexdigest(_without_cache_control(json)[:MOST_BYTES].encode())
    return digest * (_MEDIA_BYTES // _DIGEST_CHARACTERS)


def _without_cache_control(json: str) -> str:
    """Clients move this mark from turn to turn, and engines ignore it."""
    if len(json) > MOST_BYTES or '"cache_control"' not in json:
        return json
    try:
        value = msgspec.json.decode(json)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item.pop("cache_control", None)
        return msgspec.json.encode(value).decode()
    except (msgspec.DecodeError, RecursionError):
        return json  # The engine refuses it, in its own words.
