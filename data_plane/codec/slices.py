"""Converts a large request's messages, prompts or token ids one slice at a time.

As Python objects they take many times their serialized size, so only one slice is parsed at once.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from typing import Any

import msgspec

from data_plane.codec.jsontext import Object, dump
from data_plane.runtime.large import LARGE_BYTES, raise_if_cancelled

_SLICE_BYTES = 64 << 10
_SLICE_IDS = 16_384
_BEGINS_WITH_A_NUMBER = re.compile(rb"\[\s*\d")
_COMMA = re.compile(rb",")
_split = msgspec.json.Decoder(list[msgspec.Raw]).decode


def is_list_of_ids(text: msgspec.Raw) -> bool:
    return _BEGINS_WITH_A_NUMBER.match(memoryview(text)) is not None


def read_ids(text: msgspec.Raw) -> Iterator[list[Any]]:
    """Yield a JSON list in slices. Raises msgspec.DecodeError unless it holds only integers."""
    whole, at = memoryview(text)[:-1], 1
    while at < len(whole):
        raise_if_cancelled()
        comma = _COMMA.search(whole, at + _SLICE_BYTES)
        end = comma.start() if comma else len(whole)
        yield msgspec.json.decode(b"[%b]" % bytes(whole[at:end]), type=list[int])
        at = end + 1


def split_items(text: msgspec.Raw) -> list[msgspec.Raw]:
    """Split a JSON list into unparsed items. Raises msgspec.DecodeError if it is not a list."""
    return _split(text)


def read_items(items: Sequence[msgspec.Raw]) -> Iterator[list[Any]]:
    values, size = [], 0
    for item in items:
        values.append(msgspec.json.decode(item))
        if (size := size + len(item)) > _SLICE_BYTES:
            raise_if_cancelled()
            yield values
            values, size = [], 0
    if values:
        yield values


def write_list(items: Sequence[Any], json_of: Callable[[Any], object]) -> msgspec.Raw:
    text = BytesIO()
    for number, item in enumerate(items):
        raise_if_cancelled()
        text.write(b"," if number else b"[")
        text.writelines(json_pieces(json_of(item)))
    text.write(b"]")
    return msgspec.Raw(text.getvalue())


def write_ids(ids: Sequence[int]) -> msgspec.Raw:
    text = BytesIO()
    for at in range(0, len(ids), _SLICE_IDS):
        text.writelines((b"," if at else b"[", dump(ids[at : at + _SLICE_IDS])[1:-1]))
    text.write(b"]" if ids else b"[]")
    return msgspec.Raw(text.getvalue())


def write_object(body: Object) -> bytes:
    text = BytesIO()
    text.writelines(json_pieces(body))
    return text.getvalue()


def json_pieces(value: object, depth: int = 6) -> Iterator[bytes | memoryview]:
    """Yield the output of `dump` from many short calls, so that other threads get the GIL.

    The default depth reaches an image's URL: body, messages, message, content, part, image_url.
    """
    if isinstance(value, msgspec.Raw):
        whole = memoryview(value)
        yield from (whole[at : at + LARGE_BYTES] for at in range(0, len(whole), LARGE_BYTES))
    elif type(value) is str and len(value) > LARGE_BYTES:
        yield b'"'
        for start in range(0, len(value), LARGE_BYTES):
            yield dump(value[start : start + LARGE_BYTES])[1:-1]
        yield b'"'
    elif depth and type(value) is dict and value:
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + dump(key) + b":"
            yield from json_pieces(item, depth - 1)
        yield b"}"
    elif depth and type(value) is list and value and type(value[0]) is not int:
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from json_pieces(item, depth - 1)
        yield b"]"
    else:
        yield dump(value)
