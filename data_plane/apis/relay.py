"""Relayed APIs: the body is forwarded unchanged, and only the fields for routing are parsed."""

from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from data_plane.apis.api import Api, Headers, WholeReply, Writer
from data_plane.codec.forms import BOOLEAN, STRING, Form, integer
from data_plane.codec.jsontext import JSON, Object, load_object
from data_plane.codec.prompts import BILLING_BLOCK
from data_plane.codec.shape import InvalidValue
from data_plane.contract.failure import Failure
from data_plane.contract.steering import priority_of_tier
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import RelayRequest, Request
from tokenplane.v1.step_pb2 import End

# The request headers forwarded to the engine, and the response headers forwarded to the client.
API_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
REPLY_HEADERS = ("metadata",)
# Clients move `cache_control` every turn, and wrap text in a typed part just to attach it.
_NOT_IN_THE_PROMPT = frozenset(("cache_control", "type"))
_MEDIA_KEYS = frozenset(("data", "file_data", "image_url", "url"))
# About a million tokens. The prompt is sent in addition to the body, so its size is capped.
MAX_PROMPT_BYTES = 4 << 20
_TOKEN_COUNT = integer(0)


class Relay(Api):
    """A relayed API. `prompt_keys` are the fields that form the prompt, in the engines' order."""

    tag = "Relayed"

    def __init__(
        self, path: str, summary: str, prompt_keys: Sequence[str], example: Callable[[str], Object]
    ) -> None:
        self.path, self.summary = path, summary
        self._prompt_keys, self._example = prompt_keys, example

    def example(self, question: str) -> Object:
        return self._example(question)

    def schema(self) -> Object:
        return {"type": "object", "properties": {"model": {"type": "string"}}}

    def read(self, body: bytes, headers: Headers) -> Request:
        return relay_request(self.path, body, headers, self._prompt_keys)

    def writer(self, request: Request) -> "RelayWriter":
        return RelayWriter()


class RelayWriter(Writer):
    def __init__(self) -> None:
        # The error to report instead if no engine supports the route. Set when Tokenplane chose to
        # relay.
        self.if_unsupported: Failure | None = None

    def reworded(self, failure: Failure) -> Failure:
        return (failure.reason == REASON_UNSUPPORTED and self.if_unsupported) or failure

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        headers = [
            (name, output.http_headers[name])
            for output in outputs
            for name in REPLY_HEADERS
            if name in output.http_headers
        ]
        body = b"".join(output.raw for output in outputs)
        return WholeReply(body, origin.content_type.strip() or JSON, headers)

    def output(self, output: Output) -> bytes:
        return output.raw


def relay_request(
    path: str, body: bytes, headers: Headers, prompt_keys: Sequence[str] = ()
) -> Request:
    """Build a relay request. Raises Failure if the fields that routing needs are invalid."""
    value = load_object(body)
    prompt = bytearray()
    for key in prompt_keys:
        _flatten(value.get(key), prompt)
    relay = RelayRequest(
        model=_read(value, "model", STRING),
        path=path,
        body=body,
        headers={
            name: given.decode("latin-1")
            for name in API_HEADERS
            if (given := headers.get(name.encode())) is not None
        },
        prompt=bytes(prompt[:MAX_PROMPT_BYTES]),
        max_tokens=_max_tokens(value),
        state_key=_read(value, "previous_response_id", STRING),
        cache_salt=STRING.read(value.get("cache_salt")),
    )
    stream = _read(value, "stream", BOOLEAN)
    priority = priority_of_tier(value.get("service_tier"))
    return Request(relay=relay, stream=stream, session=_session_of(value), priority=priority)


def _session_of(value: Object) -> str:
    metadata = value.get("metadata")
    user_id = metadata.get("user_id") if type(metadata) is dict else None
    keys = (value.get("prompt_cache_key"), value.get("user"), user_id)
    return next((key for key in keys if key and type(key) is str), "")


def _read(value: Object, key: str, form: Form) -> Any:
    if (item := value.get(key)) is not None and form.read(item) is None:
        raise InvalidValue(key, form.expected).failure()
    return item


def _max_tokens(value: Object) -> int | None:
    sampling = value.get("sampling_params")
    native = sampling.get("max_new_tokens") if type(sampling) is dict else None
    limit: int | None = _TOKEN_COUNT.read(
        value.get("max_tokens") or value.get("max_output_tokens") or native
    )
    return limit


def _flatten(value: Any, prompt: bytearray) -> None:
    """Append the leaf values without brackets, so that a growing conversation keeps its prefix."""
    if type(value) is str:
        prompt += value[:MAX_PROMPT_BYTES].encode()
    elif type(value) is int:  # A token id. Routing assumes four bytes per token.
        prompt += (value & 0xFFFFFFFF).to_bytes(4)
    elif type(value) is list:
        for item in value:
            if len(prompt) >= MAX_PROMPT_BYTES:
                break
            _flatten(item, prompt)
    elif type(value) is dict and not str(value.get("text")).startswith(BILLING_BLOCK):
        for key, item in value.items():
            if key in _MEDIA_KEYS and type(item) is str:  # Media size does not predict tokens.
                prompt += xxhash.xxh3_128_digest(item.encode())
            elif key not in _NOT_IN_THE_PROMPT:
                _flatten(item, prompt)
