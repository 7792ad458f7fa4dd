"""Limits on the number of items in a request, and estimates of its memory use.

Once parsed, a small item takes dozens of times its serialized size. The items of a large body are
therefore counted before parsing: in JSON by counting punctuation outside strings, and in protobuf
by walking the wire format. A body of up to `LARGE_BYTES` is too small to exceed those counts.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from data_plane.contract.failure import Failure
from data_plane.runtime.large import LARGE_BYTES, raise_if_cancelled
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE
from tokenplane.v1.request_pb2 import Request

MAX_MESSAGES = MAX_PARTS = MAX_PROMPTS = 20_000
MAX_CONTAINERS = LARGE_BYTES // 2
MAX_STRINGS = 300_000
MAX_VALUES = 2_000_000
# Larger messages are converted up front, in a thread, so that they cannot block a control plane.
MAX_JSON_BYTES = 2 << 20

# A request's memory as a multiple of its size: during parsing, and afterwards.
PARSING_COPIES, KEPT_COPIES = 3, 2
# The overhead per item: as a Python container, string or value, and as a protobuf message.
_CONTAINER_BYTES, _STRING_BYTES, _VALUE_BYTES, _MESSAGE_BYTES = 300, 80, 48, 200
# One non-Latin-1 character can make Python store the whole string at four bytes per character.
_WIDE_COPIES = 4
_CHUNK_BYTES = 256 << 10
# Up to this size, a body with little punctuation (strings included) skips the exact count.
_MAX_ESTIMATED_BYTES = 2 << 20
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def check_count(count: int, limit: int, what: str, param: str = "") -> None:
    if count > limit:
        raise Failure(REASON_TOO_LARGE, f"the request has over {limit:,} {what}", param)


def check_lists(body: dict[str, Any]) -> None:
    """Limit the lists of a parsed body whose items will become protobuf messages."""
    if type(messages := body.get("messages")) is list:
        check_count(len(messages), MAX_MESSAGES, "messages", "messages")
    for key in ("prompt", "input", "prompts", "inputs"):
        if type(items := body.get(key)) is list and items and type(items[0]) is not int:
            check_count(len(items), MAX_PROMPTS, f"items in {key}", key)


def check_parts(messages: list[Any]) -> None:
    contents = (each.get("content") for each in messages if type(each) is dict)
    parts = sum(len(each) for each in contents if type(each) is list)
    check_count(parts, MAX_PARTS, "content parts", "messages")


def item_bytes(request: Request) -> int:
    """Return the memory overhead of a request's items. Raises Failure if there are too many."""
    kind = request.WhichOneof("body")
    if kind == "chat":
        body, messages = request.chat, request.chat.messages
        check_count(items := len(messages), MAX_MESSAGES, "messages", "messages")
        if items:
            parts = sum(len(each.parts) for each in messages[:])
            check_count(parts, MAX_PARTS, "content parts", "messages")
            items += parts
        return _MESSAGE_BYTES * (items + len(body.sampling.logit_bias) + len(body.sampling.stop))
    prompts, key = (request.completion.prompts, "prompt")
    if kind == "embedding":
        prompts, key = request.embedding.inputs, "input"
    check_count(len(prompts), MAX_PROMPTS, f"items in {key}", key)
    ids = sum(len(each.token_ids) for each in prompts[:])
    check_count(ids, MAX_VALUES, "token ids", key)
    sampling = request.completion.sampling
    return _MESSAGE_BYTES * (len(prompts) + len(sampling.logit_bias) + len(sampling.stop)) + 4 * ids


class Tally:
    """Counts items in JSON texts and serialized protobufs. Raises Failure past a limit."""

    def __init__(self) -> None:
        self._containers = self._strings = self._values = self._wide_bytes = 0

    @property
    def extra_bytes(self) -> int:
        """The memory for parsing the items, in addition to `PARSING_COPIES` of their size."""
        return (
            _CONTAINER_BYTES * self._containers
            + _STRING_BYTES * self._strings
            + _VALUE_BYTES * self._values
            + _WIDE_COPIES * self._wide_bytes
        )

    def add_json(self, text: bytes | memoryview) -> None:
        in_string, at = False, 0
        # The ASCII bytes so far in the current string, or None once it has a wide character.
        ascii_run: int | None = 0
        while at < len(text):
            chunk = bytes(text[at : at + _CHUNK_BYTES])
            backslashes = len(chunk) - len(chunk.rstrip(b"\\"))
            at += len(chunk) + backslashes % 2  # Skip an escaped byte, which cannot end a string.
            if backslashes % 2 and text[at - 1 : at] == b"u":
                chunk += b"u"
            parts = chunk.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
            if ascii_run is not None and _is_wide(parts[0]):
                self._wide_bytes, ascii_run = self._wide_bytes + ascii_run, None
            self._wide_bytes += len(chunk) if ascii_run is None or _is_wide(chunk) else 0
            if len(parts) > 1:
                ascii_run = None if _is_wide(parts[-1]) else 0
            if ascii_run is not None:
                ascii_run += len(parts[-1])
            outside = b"".join(parts[in_string::2])
            self._strings += (len(parts) - in_string) // 2
            self._containers += outside.count(b"{") + outside.count(b"[")
            self._values += outside.count(b",")
            in_string ^= len(parts) % 2 == 0
            self._check()

    def add_protobuf(self, data: memoryview, descriptor: Descriptor) -> None:
        """Count a message's items, including its JSON fields. Raises DecodeError if malformed."""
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
            # Each varint has exactly one byte below 128.
            elif field.type == FieldDescriptor.TYPE_INT32:
                self._values += len(bytes(value).translate(None, bytes(range(128, 256))))
                self._check()
            elif field.type == FieldDescriptor.TYPE_STRING and not bytes(value).isascii():
                self._wide_bytes += len(value)

    def _check(self) -> None:
        raise_if_cancelled()
        check_count(self._containers, MAX_CONTAINERS, "objects and lists")
        check_count(self._strings, MAX_STRINGS, "strings")
        check_count(self._values, MAX_VALUES, "values")


def parsing_bytes(body: bytes) -> int:
    """Estimate the peak memory for parsing a large JSON body. Raises Failure past a limit."""
    is_short = len(body) <= _MAX_ESTIMATED_BYTES
    if is_short and body.count(b"{") + body.count(b"[") + body.count(b",") < len(body) // 32:
        return 2 * PARSING_COPIES * len(body)
    (tally := Tally()).add_json(body)
    return PARSING_COPIES * len(body) + tally.extra_bytes


def fields_in(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield the number and value of each field of a serialized message. Raises DecodeError."""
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
    raise DecodeError("a varint is truncated")
