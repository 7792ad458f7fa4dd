"""An API that is translated into chat where it can be, and relayed where it cannot."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from data_plane.apis.api import WholeReply, Writer
from data_plane.apis.relay import Relay
from data_plane.apis.translation.reading import Fields, given
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.requests import chat_request
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, HttpReply
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

# These mean the same in a chat. Most are the engines' own additions to the APIs.
_AS_THEY_ARE = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "user"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
    *("cache_salt", "priority", "stream"),
)
_LIMITS = range(1, 1 << 31)


class Translation(NamedTuple):
    request: Request
    writer: Writer


class TranslatedApi(Relay):
    """`read` and `writer` are for a request that is relayed."""

    tag = "Agents"
    is_translated = True

    @abstractmethod
    def translate(self, body: Object, previous: StoredResponse | None) -> Translation:
        """Raises Failure for a wrong body, and Untranslatable for one that chat cannot carry."""

    def previous_id(self, body: Object) -> str:
        """The stored response that the request builds on, or ""."""
        return ""

    def stores(self, body: Object) -> bool:
        """Whether the answer is to be stored."""
        return False


class TranslatedWriter(Writer):
    __slots__ = ()

    def reworded(self, failure: Failure) -> Failure:
        """An engine's own reply has the shape of chat's errors."""
        http = failure.http and HttpReply(status=failure.http.status)
        return Failure(failure.reason, failure.message, failure.param, http)


class CountWriter(TranslatedWriter):
    def __init__(self, heading: Object) -> None:
        self._heading = heading

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        if not (tokens := usage_in(outputs, end).prompt_tokens):
            raise Failure(REASON_ENGINE_FAILED, "it has no count of the prompt's tokens")
        return WholeReply(dump(self._heading | {"input_tokens": tokens}))


def usage_in(outputs: Sequence[Output], end: End) -> Usage:
    return end.usage if end.HasField("usage") or not outputs else outputs[-1].usage


def shared_fields(fields: Fields) -> Object:
    chat = given(**{key: fields.take(key) for key in _AS_THEY_ARE})
    return chat | given(chat_template_kwargs=fields.take("chat_template_kwargs", dict))


def limit_of(fields: Fields, key: str) -> int | None:
    if (limit := fields.take(key, int)) is not None and limit not in _LIMITS:
        raise fields.wrong(key, f"from {_LIMITS[0]} to {_LIMITS[-1]}")
    return None if limit is None else int(limit)


def function_tool(name: str, description: str | None, schema: Object, strict: object) -> Object:
    described = given(name=name, description=description, parameters=schema, strict=strict or None)
    return {"type": "function", "function": described}


def tool_fields(tools: list[Object], choice: str | Object | None, parallel: bool | None) -> Object:
    """Engines refuse a choice among no tools."""
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, dict) and choice["function"]["name"] not in names:
        raise Failure.invalid("tool_choice names a tool that is not among tools", "tool_choice")
    if not tools and choice == "required":
        raise Failure.invalid("tool_choice asks for a call, but there are no tools", "tool_choice")
    return given(tools=tools, tool_choice=choice, parallel_tool_calls=parallel) if tools else {}


def set_thinking(chat: Object, thinks: bool) -> None:
    """Chat templates have either of two names for the switch."""
    switches = {"enable_thinking": thinks, "thinking": thinks}
    chat["chat_template_kwargs"] = switches | chat.get("chat_template_kwargs", {})


def request_of(chat: Object, session: str | None) -> Request:
    if chat.get("stream") is True:
        chat["stream_options"] = {"include_usage": True}
    request = chat_request(chat)
    request.session = session or ""
    return request


def counting_request(chat: Object) -> Request:
    """An engine that cannot count without generating makes one token, under no grammar."""
    chat = {key: value for key, value in chat.items() if key not in ("stream", "response_format")}
    request = chat_request(chat | {"max_tokens": 1})
    request.count_tokens = True
    return request
