"""Lossless conversion between an engine's JSON responses and `Output` messages."""

from typing import Any

from data_plane.codec.forms import STRING, Form, integer, json_text, read_list
from data_plane.codec.jsontext import Object
from data_plane.codec.logprobs import CHAT_LOGPROBS, COMPLETION_LOGPROBS
from data_plane.codec.requests import Kind
from data_plane.codec.shape import Fields, Key, Present, Shape
from tokenplane.v1.output_pb2 import Choice, Embedding, Output, Usage

# Engines return a message's reasoning under either or both of these keys.
REASONING_KEYS = ("reasoning", "reasoning_content")
_COUNT = integer(0, (1 << 32) - 1)
_NUMBERS = list[float]
_DETAILS = "prompt_tokens_details"


def _cached_tokens(details: Any) -> int | None:
    return _COUNT.read(details.get("cached_tokens")) if type(details) is dict else None


def _read_usage(value: Any) -> Fields | None:
    if type(value) is not dict:
        return None
    # Routing needs this count, so it is extracted even when the other details stay JSON.
    return _USAGE.read(value) | {"cached_tokens": _cached_tokens(value.get(_DETAILS))}


_ONLY_CACHED_TOKENS = Form(
    "an object",
    lambda details: (
        _cached_tokens(details) if type(details) is dict and len(details) == 1 else None
    ),
    lambda count: {"cached_tokens": count},
)
_USAGE = Shape(
    Key("prompt_tokens", _COUNT),
    Key("completion_tokens", _COUNT),
    Key("total_tokens", _COUNT),
    Key(_DETAILS, _ONLY_CACHED_TOKENS, "cached_tokens"),
    of=[Usage],
)
_MESSAGE = Shape(
    Key("role", STRING),
    Key("content", STRING, "text"),
    Key("reasoning_content", STRING),
    Key("tool_calls", json_text("a list", list), "tool_calls_json"),
    of=[Choice],
    prefix="message_",
)
_COMPLETION_CHOICE = Shape(
    Key("index", _COUNT),
    Key("text", STRING),
    Key("logprobs", COMPLETION_LOGPROBS),
    Key("finish_reason", STRING),
    of=[Choice],
)
_EMBEDDING = Shape(
    Key("index", _COUNT),
    Key("embedding", STRING, "base64"),
    Key("embedding", Form("a list", lambda value: read_list(value, _NUMBERS), list), "values"),
    of=[Embedding],
)


def _chat_choices(key: str) -> Form:
    """Return the form of chat choices. The message or delta under `key` is flattened into them."""
    shape = Shape(
        Key("index", _COUNT),
        Key(key, Form("an object", _MESSAGE.form().read), "message"),
        Key("logprobs", CHAT_LOGPROBS),
        Key("finish_reason", STRING),
        of=[Choice],
    )

    def read(value: Object) -> Fields:
        fields = shape.read(value)
        if (message := fields.pop("message", None)) is not None:
            fields |= message or {"message_spelling": {}}  # Distinguishes {} from a missing key.
        return fields

    def write(choice: Choice) -> Object:
        present: Present = dict(choice.ListFields())
        if (message := _MESSAGE.write(present)) or choice.HasField("message_spelling"):
            present["message"] = message
        return shape.write(present)

    return shape.list_form(read=read, write=write)


def _output_shape(content: Key) -> Shape:
    return Shape(
        Key("id", STRING),
        Key("created", integer(-(1 << 63), (1 << 63) - 1)),
        content,
        Key("usage", Form("an object", _read_usage, _USAGE.json)),
        of=[Output],
    )


_COMPLETION = _output_shape(Key("choices", _COMPLETION_CHOICE.list_form()))
_EMBEDDINGS = _output_shape(Key("data", _EMBEDDING.list_form(), "embeddings"))
# Keyed by request kind and by whether the output is a stream chunk.
_SHAPES = {
    ("chat", False): _output_shape(Key("choices", _chat_choices("message"))),
    ("chat", True): _output_shape(Key("choices", _chat_choices("delta"))),
    ("completion", False): _COMPLETION,
    ("completion", True): _COMPLETION,
    ("embedding", False): _EMBEDDINGS,
    ("embedding", True): _EMBEDDINGS,
}


def decode_output(kind: Kind, value: Object, streamed: bool) -> Output:
    """Decode an engine's response or chunk. Never fails: whatever fits no field is kept as JSON."""
    return Output(verbatim=True, **_SHAPES[kind, streamed].read(value))


def output_json(kind: Kind, output: Output, streamed: bool) -> Object:
    """The inverse of `decode_output`. Raises Failure if a `_json` field is invalid."""
    return _SHAPES[kind, streamed].json(output)


def decode_usage(value: Object) -> Usage:
    return Usage(**_read_usage(value) or {})


def usage_json(usage: Usage) -> Object:
    return _USAGE.json(usage)


def stop_string_in(choice: Object) -> str:
    """Return the stop string that ended a choice. vLLM and SGLang use different keys for it."""
    named = choice.get("stop_reason") or choice.get("matched_stop")
    return named if type(named) is str else ""
