"""Limits on the items of a request, and the memory that a request takes.

A small item takes dozens of times its size once it is built. So a large body's items are counted
first, without building any: in JSON by the punctuation outside of strings, and in protobuf by a
walk over the fields. A body of up to `LARGE_BYTES` cannot hold too many of those.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from data_plane.contract.failure import Failure
from data_plane.runtime.large import LARGE_BYTES
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE
from tokenplane.v1.request_pb2 import Request

MOST_MESSAGES = MOST_PARTS = MOST_PROMPTS = 20_000
MOST_CONTAINERS = LARGE_BYTES // 2
MOST_STRINGS = 300_000
MOST_VALUES = 2_000_000

#: How many times its size a request takes while it is parsed, and while it is kept.
PARSING_COPIES, KEPT_COPIES = 3, 2
# What each item adds: while it is a Python object, and as a protobuf message.
_CONTAINER_BYTES, _STRING_BYTES, _VALUE_BYTES, _MESSAGE_BYTES = 300, 80, 48, 200
# One character beyond Latin-1 can make Python take four bytes for each of its string's.
_WIDE_COPIES = 4
_PIECE_BYTES = 256 << 10
# Up to this size, punctuation inside strings is counted too, unless that passes a limit.
_ROUGH_BYTES = 2 << 20
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def check_count(count: int, most: int, what: str, param: str = "") -> None:
    if count > most:
        raise Failure(REASON_TOO_LARGE, f"the request has over {most:,} {what}", param)


def check_lists(body: dict[str, Any]) -> None:
    """Count in a parsed body what is about to become protobuf messages."""
    if type(messages := body.get("messages")) is list:
        check_count(len(messages), MOST_MESSAGES, "messages", "messages")
    for key in ("prompt", "input", "prompts", "inputs"):
        if type(items := body.get(key)) is list and items and type(items[0]) is not int:
            check_count(len(items), MOST_PROMPTS, f"items in {key}", key)


def check_parts(messages: list[Any]) -> None:
    contents = (each.get("content") for each in messages if type(each) is dict)
    parts = sum(len(each) for each in contents if type(each) is list)
    check_count(parts, MOST_PARTS, "content parts", "messages")


def item_bytes(request: Request) -> int:
    """What a request's items take beyond its size. Raises Failure if they are too many."""
    kind = request.WhichOneof("body")
    if kind == "chat":
        body, messages = request.chat, request.chat.messages
        check_count(items := len(messages), MOST_MESSAGES, "messages", "messages")
        if items:
            parts = sum(len(each.parts) for each in messages[:])
            check_count(parts, MOST_PARTS, "content parts", "messages")
            items += parts
        return _MESSAGE_BYTES * (items + len(body.sampling.logit_bias) + len(body.sampling.stop))
    prompts, key = (request.completion.prompts, "prompt")
    if kind == "embedding":
        prompts, key = request.embedding.inputs, "input"
    check_count(len(prompts), MOST_PROMPTS, f"items in {key}", key)
    ids = sum(len(each.token_ids) for each in prompts[:])
    check_count(ids, MOST_VALUES, "token ids", key)
    sampling = request.completion.sampling
    return _MESSAGE_BYTES * (len(prompts) + len(sampling.logit_bias) + len(sampling.stop)) + 4 * ids


class Tally:
    """The items in any number of JSON texts and protobuf messages. Adding raises Failure."""

    def __init__(self) -> None:
        self._containers = self._strings = self._values = self._wide_bytes = 0

    @property
    def extra_bytes(self) -> int:
        """What building them takes, beyond `PARSING_COPIES` of their size."""
        return (
            _CONTAINER_BYTES * self._containers
            + _STRING_BYTES * self._strings
            + _VALUE_BYTES * self._values
            + _WIDE_COPIES * self._wide_bytes
        )

    def add_json(self, text: bytes | memoryview) -> None:
        is_inside, at = False, 0
        # The plain bytes so far of the open string, or None if it has had a wide character.
        plain: int | None = 0
        while at < len(text):
            piece = bytes(text[at : at + _PIECE_BYTES])
            backslashes = len(piece) - len(piece.rstrip(b"\\"))
            at += len(piece) + backslashes % 2  # The next byte is escaped, and so is no quote.
            if backslashes % 2 and text[at - 1 : at] == b"u":
                piece += b"u"
            parts = piece.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
            if plain is not None and _is_wide(parts[0]):
                self._wide_bytes, plain = self._wide_bytes + plain, None
            self._wide_bytes += len(piece) if plain is None or _is_wide(piece) else 0
            if len(parts) > 1:
                plain = None if _is_wide(parts[-1]) else 0
            if plain is not None:
                plain += len(parts[-1])
            outside = b"".join(parts[is_inside::2])
            self._strings += (len(parts) - is_inside) // 2
            self._containers += outside.count(b"{") + outside.count(b"[")
            self._values += outside.count(b",")
            is_inside ^= len(parts) % 2 == 0
            self._check()

    def add_protobuf(self, data: memoryview, descriptor: Descriptor) -> None:
        """Also counts the JSON in its fields. Raises DecodeError for what is no protobuf."""
        for number, value in fields_in(data):
            field = descriptor.fields_by_number.get(number)
            if field is not None and not isinstance(value, int) and field.message_type is not None:
                self._containers += 1
                self._check()
                self.add_protobuf(value, field.message_type)
                continue
            self._strings += 1
            self._check()
            if field is None or isinstance(value, int):
                continue
            if field.name.endswith("json"):
                self.add_json(value)
            elif field.type == FieldDescriptor.TYPE_INT32:  # Each number has one byte below 128.
                self._values += len(bytes(value).translate(None, bytes(range(128, 256))))
                self._check()
            elif field.type == FieldDescriptor.TYPE_STRING and not bytes(value).isascii():
                self._wide_bytes += len(value)

    def _check(self) -> None:
        check_count(self._containers, MOST_CONTAINERS, "objects and lists")
        check_count(self._strings, MOST_STRINGS, "strings")
        check_count(self._values, MOST_VALUES, "values")


def parsing_bytes(body: bytes) -> int:
    """The memory that a large JSON body takes while it is read. Raises Failure."""
    is_short = len(body) <= _ROUGH_BYTES
    if is_short and body.count(b"{") + body.count(b"[") + body.count(b",") < len(body) // 32:
        return 2 * PARSING_COPIES * len(body)
    (tally := Tally()).add_json(body)
    return PARSING_COPIES * len(body) + tally.extra_bytes


def fields_in(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """The number and the value of each field of a serialized message. Raises DecodeError."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if (kind := tag & 7) in (_FIXED64, _FIXED32):
            at += 8 if kind == _FIXED64 else 4
            yield tag >> 3, 0
            continue
        if kind not in (_VARINT, _DELIMITED):
            raise DecodeError(f"the wire type {kind} is not used")
        value, at = _varint(data, at)
        yield tag >> 3, value if kind == _VARINT else data[at : (at := at + value)]


def _is_wide(text: bytes) -> bool:
    return not text.isascii() or b"\\u" in text


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise DecodeError("a number is cut off")
