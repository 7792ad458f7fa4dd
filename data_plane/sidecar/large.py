"""Telling a request's size, and writing a large one without holding up running streams."""

import asyncio
from collections.abc import Iterator

from data_plane.codec.jsontext import Object, dump
from data_plane.runtime.large import LARGE_BYTES
from data_plane.sdk.attempt import Attempt

_BYTES_PER_TOKEN = 4
# An image's URL lies this deep: body, messages, message, content, part, image_url.
_MEDIA_DEPTH = 6


def prompt_bytes(attempt: Attempt) -> int:
    """From the router's estimate, since measuring a request costs as much as writing it."""
    return (attempt.start.active_tokens - (attempt.max_tokens or 0)) * _BYTES_PER_TOKEN


def media_bytes(body: Object) -> int:
    """The size of a chat's images and sounds, which that estimate leaves out."""
    messages = body.get("messages")
    return sum(
        len(text)
        for message in (messages if type(messages) is list else ())
        if type(message) is dict and type(message.get("content")) is list
        for part in message["content"]
        if type(part) is dict
        for media in part.values()
        if type(media) is dict
        for text in media.values()
        if type(text) is str
    )


async def dump_any_size(body: Object, size: int) -> bytes:
    if size > LARGE_BYTES:
        return await asyncio.to_thread(b"".join, _json_pieces(body, _MEDIA_DEPTH))
    return dump(body)


def _json_pieces(value: object, depth: int) -> Iterator[bytes]:
    """The same JSON as `dump` gives, from many short calls of it."""
    if type(value) is str and len(value) > LARGE_BYTES:
        yield b'"'
        for start in range(0, len(value), LARGE_BYTES):
            yield dump(value[start : start + LARGE_BYTES])[1:-1]
        yield b'"'
    elif depth and type(value) is dict and value:
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + dump(key) + b":"
            yield from _json_pieces(item, depth - 1)
        yield b"}"
    elif depth and type(value) is list and value and type(value[0]) is not int:
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _json_pieces(item, depth - 1)
        yield b"]"
    else:
        yield dump(value)
