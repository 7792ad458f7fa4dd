"""A key that is equal for all turns of a conversation, so that a route's split keeps its model."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import msgspec

from tokenplane.v1.request_pb2 import Request

_MAX_MESSAGE_CHARACTERS = 64 << 10


class _Turn(msgspec.Struct):
    role: Any = None
    content: Any = None


class _Body(msgspec.Struct):
    messages: list[msgspec.Raw] = []
    input: list[msgspec.Raw] | str = ""


def conversation_of(request: Request) -> str:
    """The session, or else the user's messages before the first answer. "" if there is neither.

    The system prompt is left out, since it may contain the current time.
    """
    if request.session:
        return request.session
    try:
        opening = takewhile(
            lambda turn: turn[0] in ("system", "developer", "user"), _turns(request)
        )
        return "\0".join(text[:_MAX_MESSAGE_CHARACTERS] for role, text in opening if role == "user")
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return ""


def _turns(request: Request) -> Iterator[tuple[object, str]]:
    """Each message's role and text. Messages are parsed lazily."""
    if request.HasField("json_messages"):
        return _parsed(msgspec.json.decode(request.json_messages.json, type=list[msgspec.Raw]))
    if request.relay.prompt:
        body = msgspec.json.decode(request.relay.body, type=_Body)
        if isinstance(body.input, str) and body.input:
            return iter([("user", body.input)])
        return _parsed(body.messages if isinstance(body.input, str) else body.input)
    return (
        (message.role, message.content + "".join(part.text for part in message.parts))
        for message in request.chat.messages
    )


def _parsed(messages: Iterable[msgspec.Raw]) -> Iterator[tuple[object, str]]:
    for raw in messages:
        turn = msgspec.json.decode(raw, type=_Turn)
        parts = turn.content if type(turn.content) is list else [turn.content]
        texts = (part.get("text") if type(part) is dict else part for part in parts)
        yield turn.role, "".join(text for text in texts if type(text) is str)
