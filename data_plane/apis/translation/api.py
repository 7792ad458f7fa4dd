"""Base classes and shared fields of the APIs that are translated into chat completions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from data_plane.access.encryption import Cipher
from data_plane.apis.api import WholeReply, Writer
from data_plane.apis.relay import Relay
from data_plane.apis.translation.reading import Fields, without_none
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.requests import chat_request
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, HttpReply
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

# These mean the same in a chat request. Most are the engines' own extensions of the APIs.
_PASSED_THROUGH = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "min_tokens", "user"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
    *("cache_salt", "priority", "stream", "stop_token_ids", "bad_words", "lora_path", "extra_key"),
    *("skip_special_tokens", "include_stop_str_in_output", "mm_processor_kwargs", "vllm_xargs"),
    *("structured_outputs", "regex", "ebnf", "grammar", "thinking_token_budget"),
)
_EFFORTS = {
    "none": "none",
    **dict.fromkeys(("minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
_LIMITS = range(1, 1 << 31)


class Translation(NamedTuple):
    request: Request
    writer: Writer
    #: Whether the request asks for a compaction's summary, and so may be shortened to fit.
    is_summary: bool = False


class TranslatedApi(Relay):
    """An API with a translation into chat. The inherited `read` and `writer` relay instead."""

    tag = "Agents"
    is_translated = True

    @abstractmethod
    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        """Raises Failure for an invalid body, and Untranslatable if chat cannot express it."""

    def previous_id(self, body: Object) -> str:
        """Return the id of the stored response that the request continues, or ""."""
        return ""

    def referenced_ids(self, body: Object) -> list[str]:
        """Return the ids of the stored responses whose output items the request refers to."""
        return []

    def resolve(self, body: Object, responses: Sequence[bytes]) -> Object:
        """Replace those references by the items, given the JSON of the responses that exist."""
        return body

    def stores(self, body: Object) -> bool:
        """Return whether the response is to be stored."""
        return False


class TranslatedWriter(Writer):
    __slots__ = ()

    def reworded(self, failure: Failure) -> Failure:
        """Drop the engine's own error body, which has the chat API's format."""
        http = failure.http and HttpReply(status=failure.http.status)
        return Failure(failure.reason, failure.message, failure.param, http)


class CountWriter(TranslatedWriter):
    def __init__(self, envelope: Object) -> None:
        self._envelope = envelope

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        if not (tokens := usage_in(outputs, end).prompt_tokens):
            raise Failure(REASON_ENGINE_FAILED, "the engine reported no prompt token count")
        return WholeReply(dump(self._envelope | {"input_tokens": tokens}))


def usage_in(outputs: Sequence[Output], end: End) -> Usage:
    return end.usage if end.HasField("usage") or not outputs else outputs[-1].usage


def shared_fields(fields: Fields) -> Object:
    chat = without_none(**{key: fields.take(key) for key in _PASSED_THROUGH})
    return chat | without_none(chat_template_kwargs=fields.take("chat_template_kwargs", dict))


def limit_of(fields: Fields, key: str) -> int | None:
    if (limit := fields.take(key, int)) is not None and limit not in _LIMITS:
        raise fields.type_error(key, f"from {_LIMITS[0]} to {_LIMITS[-1]}")
    return None if limit is None else int(limit)


def set_thinking(chat: Object, thinks: bool) -> None:
    """Turn reasoning on or off, under both of the names that chat templates use for the switch."""
    switches = {"enable_thinking": thinks, "thinking": thinks}
    chat["chat_template_kwargs"] = switches | chat.get("chat_template_kwargs", {})


def effort_of(fields: Fields) -> str | None:
    """Take `effort`, as the nearest level that every engine accepts."""
    return _EFFORTS.get(fields.choice_or_ignore("effort", *_EFFORTS))


def request_of(chat: Object, session: str | None, ignored: list[str]) -> Request:
    if chat.get("stream") is True:
        chat["stream_options"] = {"include_usage": True}
    request = chat_request(chat)
    request.session = session or ""
    request.clamp_max_tokens = request.omit_unsupported_images = True
    request.ignored_fields.extend(ignored)
    return request


def counting_request(chat: Object, ignored: list[str]) -> Request:
    """Build a token count request. An engine that cannot only count generates one token."""
    chat = {key: value for key, value in chat.items() if key not in ("stream", "response_format")}
    request = chat_request(chat | {"max_tokens": 1})
    request.count_tokens = request.omit_unsupported_images = True
    request.ignored_fields.extend(ignored)
    return request
