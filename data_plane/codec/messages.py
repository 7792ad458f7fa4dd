"""Converts a chat's messages between JSON and typed protobuf messages.

A sidecar forwards the messages as JSON, and routing needs only their text. So the facade keeps them
as JSON in `Request.json_messages`, and they are converted only for a peer that cannot read that
field.
"""

from typing import Any

from data_plane.codec.forms import STRING, any_of, json_text
from data_plane.codec.jsontext import Object, load_field, split_object
from data_plane.codec.prompts import json_prompt
from data_plane.codec.shape import Fields, InvalidValue, Key, Shape
from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import ChatRequest, ContentPart, Message, Request

# Larger messages are converted up front, in a thread, so that they cannot block a control plane.
MAX_JSON_BYTES = 2 << 20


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


def as_json_messages(body: bytes, messages: Any, tools_json: str) -> Fields | None:
    """Return the fields of a `JsonMessages`, or None if the messages need the typed path."""
    if len(body) > MAX_JSON_BYTES or type(messages) is not list or not messages:
        return None
    if (prompt := json_prompt(tools_json, messages)) is None:
        return None
    return {"json": bytes(split_object(body)["messages"]), "prompt": prompt}


def check_json_messages(request: Request) -> None:
    """Validate `json_messages`, which any gRPC client can set. Raises Failure."""
    if not request.HasField("chat") or request.chat.messages:
        raise Failure.invalid("json_messages is for a chat without messages", "json_messages")
    if len(request.json_messages.json) > MAX_JSON_BYTES:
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
