"""Requests that go to an engine as they are. Only what routing needs is read from them."""

from collections.abc import Mapping
from typing import Any

import xxhash

from data_plane.codec.forms import BOOLEAN, STRING, Form, integer
from data_plane.codec.jsontext import Object, load_object
from data_plane.codec.shape import Misfit
from tokenplane.v1.request_pb2 import RelayRequest, Request

# The keys that make up each API's prompt, in the order in which engines lay them out. Counting
# tokens computes no prompt, and must work on one that fits no context.
_PROMPT_KEYS = {
    "/v1/responses": ("tools", "instructions", "input"),
    "/v1/messages": ("tools", "system", "messages"),
    "/v1/messages/count_tokens": (),
    "/v1/rerank": ("query", "documents"),
    "/tokenize": (),
    "/generate": ("text", "input_ids"),
}
RELAY_PATHS = tuple(_PROMPT_KEYS)
#: Embeddings are relayed too, if they are to come as bytes. These reply headers describe them.
BINARY_PATH, BINARY_HEADERS = "/v1/embeddings", ("metadata",)
API_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
# Clients move cache marks from turn to turn, and wrap a text in a typed part to carry one.
_NOT_IN_THE_PROMPT = frozenset(("cache_control", "type"))
_MEDIA_KEYS = frozenset(("data", "file_data", "image_url", "url"))
# About a million tokens. The prompt travels beside the body, so it is not left to grow with it.
MAX_PROMPT_BYTES = 4 << 20
_TOKEN_COUNT = integer(0)


def decode_relay(path: str, body: bytes, headers: Mapping[str, str]) -> Request:
    """`headers` has lower-case names. Raises Failure for a body that cannot be routed."""
    value = load_object(body)
    prompt = bytearray()
    for key in _PROMPT_KEYS.get(path, ()):
        _flatten(value.get(key), prompt)
    relay = RelayRequest(
        model=_read(value, "model", STRING),
        path=path,
        body=body,
        headers={name: headers[name] for name in API_HEADERS if name in headers},
        prompt=bytes(prompt[:MAX_PROMPT_BYTES]),
        max_tokens=_max_tokens(value),
        state_key=_read(value, "previous_response_id", STRING),
        cache_salt=STRING.read(value.get("cache_salt")),
    )
    stream = _read(value, "stream", BOOLEAN)
    return Request(relay=relay, stream=stream, session=STRING.read(value.get("user")))


def is_binary(encoding_format: str) -> bool:
    """Whether an embeddings request asks for one of vLLM's formats that are not JSON."""
    return encoding_format in ("bytes", "bytes_only")


def _read(value: Object, key: str, form: Form) -> Any:
    if (item := value.get(key)) is not None and form.read(item) is None:
        raise Misfit(key, form.expected).failure()
    return item


def _max_tokens(value: Object) -> int | None:
    sampling = value.get("sampling_params")
    native = sampling.get("max_new_tokens") if type(sampling) is dict else None
    limit: int | None = _TOKEN_COUNT.read(
        value.get("max_tokens") or value.get("max_output_tokens") or native
    )
    return limit


def _flatten(value: Any, prompt: bytearray) -> None:
    """Append the leaves and no brackets, so that a conversation that grows keeps its prefix."""
    if type(value) is str:
        prompt += value[:MAX_PROMPT_BYTES].encode()
    elif type(value) is int:  # A token id. Routing takes four bytes for a token.
        prompt += (value & 0xFFFFFFFF).to_bytes(4)
    elif type(value) is list:
        for item in value:
            if len(prompt) >= MAX_PROMPT_BYTES:
                break
            _flatten(item, prompt)
    elif type(value) is dict:
        for key, item in value.items():
            if key in _MEDIA_KEYS and type(item) is str:  # Its length says nothing of its tokens.
                prompt += xxhash.xxh3_128_digest(item.encode())
            elif key not in _NOT_IN_THE_PROMPT:
                _flatten(item, prompt)
