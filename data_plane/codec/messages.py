"""Converts a chat's messages between JSON and typed protobuf messages.

A sidecar forwards the messages as JSON, and routing needs only their text. So the facade keeps them
as JSON in `Request.json_messages`, and they are converted only for a peer that cannot read that
field.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Self

from msgspec import Raw, Struct

from data_plane.codec.forms import STRING, any_of, json_text
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.codec.limits import MAX_JSON_BYTES
from data_plane.codec.prompts import Rendered, render
from data_plane.codec.shape import Fields, InvalidValue, Key, Shape
from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import ChatRequest, ContentPart, Message, Request


def _read_message(value: Object) -> Fields:
    if type(value.get("role")) is not str:
        raise InvalidValue(".role", "a string")
    # Fast path: a plain {role, content} message is already valid constructor input.
    if len(value) == 2 and type(value.get("content")) is str and next(iter(value)) == "role":
        return value
    return _MESSAGE.read(value)


_PART = Shape(Key("type", STRING), Key("text", STRING), of=[ContentPart], strict=True)
_PARTS = _PART.list_form(
    "a string or a list of parts",
    tolerates=lambda value: type(value) is list and all(map(any_of(str, dict), value)),
)
_MESSAGE = Shape(
    Key("role", STRING),
    Key("content", STRING),
    Key("content", _PARTS, "parts"),
    Key("name", STRING),
    Key("tool_calls", json_text("a list", list), "tool_calls_json"),
    Key("tool_call_id", STRING),
    of=[Message],
    strict=True,
)
TYPED_MESSAGES = _MESSAGE.list_form(read=_read_message)
message_json = _MESSAGE.json


class EncodedMessages(Struct, frozen=True):
    """Consecutive messages that were encoded once. It stands for them in a list of messages."""

    #: The messages and the commas between them.
    json: Raw
    prompt: Rendered | None

    @classmethod
    def of(cls, messages: list[Object]) -> Self:
        return cls(Raw(dump(messages)[1:-1]), render(messages))


#: Messages that Tokenplane built itself.
Messages = list[Object | EncodedMessages]


def dump_messages(messages: Messages) -> bytes:
    return dump([each.json if type(each) is EncodedMessages else each for each in messages])


def render_messages(messages: Messages) -> Iterator[Rendered | None]:
    for kind, group in groupby(messages, type):
        alike: list[Any] = list(group)
        yield from [each.prompt for each in alike] if kind is EncodedMessages else [render(alike)]


def check_json_messages(request: Request) -> None:
    """Validate `json_messages`, which any gRPC client can set. Raises Failure."""
    if not request.HasField("chat") or request.chat.messages:
        raise Failure.invalid("json_messages is for a chat without messages", "json_messages")
    messages = request.json_messages
    if not messages.is_checked and len(messages.json) > MAX_JSON_BYTES:
        raise Failure.invalid(f"json_messages is over {MAX_JSON_BYTES} bytes", "json_messages")


def type_messages(request: Request) -> None:
    """Replace `json_messages` with typed messages. Raises Failure if they are invalid."""
    try:
        messages = TYPED_MESSAGES.read(load_field(request.json_messages.json, "json_messages"))
        if messages is None:
            raise InvalidValue("", TYPED_MESSAGES.expected)
    except InvalidValue as invalid:
        raise InvalidValue(f"messages{invalid.path}", invalid.expected).failure() from None
    request.ClearField("json_messages")
    request.chat.MergeFrom(ChatRequest(messages=messages))
