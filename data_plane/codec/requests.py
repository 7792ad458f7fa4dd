"""Lossless conversion between a client's JSON request and the `Request` message.

The tables below are declarative: a `Shape` is a JSON object, a `Key` is one of its fields, and a
`Form` converts one value. `spelling` records the JSON layout, such as key order and nulls.

Only values that no engine would accept are rejected here. Engines differ on ranges (vLLM accepts a
temperature above 2, llama.cpp a `max_tokens` of -1), so range checks are left to them.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw

from data_plane.codec.checkpoints import Body
from data_plane.codec.forms import (
    BOOLEAN,
    INT32_MAX,
    NUMBER,
    STRING,
    Form,
    any_of,
    integer,
    is_empty_list,
    json_text,
    read_list,
    read_number,
    schema_of,
)
from data_plane.codec.jsontext import Object, load_field, load_object, unparsed_field
from data_plane.codec.limits import MAX_JSON_BYTES, check_lists, check_parts
from data_plane.codec.messages import TYPED_MESSAGES, dump_messages, render_messages
from data_plane.codec.prompts import Rendered, json_prompt, render
from data_plane.codec.shape import Fields, InvalidValue, Key, Shape
from data_plane.contract.failure import Failure
from data_plane.contract.steering import priority_of_tier
from tokenplane.v1.request_pb2 import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    LogitBias,
    Prompt,
    Request,
    Sampling,
    StreamOptions,
)

Kind = Literal["chat", "completion", "embedding"]

_TOKEN_IDS = list[Annotated[int, Meta(ge=0, le=INT32_MAX)]]
_STRINGS = list[str]


def _is_one_prompt(value: Any) -> bool:
    return type(value) is str or (type(value) is list and bool(value) and type(value[0]) is int)


def _read_prompts(value: Any) -> list[Fields] | None:
    if read_list(value, _STRINGS):
        return [{"text": text} for text in value]
    if type(value) is list and value and all(read_list(ids, _TOKEN_IDS) for ids in value):
        return [{"token_ids": ids} for ids in value]
    return None


def _write_prompts(prompts: Iterable[Prompt]) -> list[str | list[int]]:
    return [each.text if each.HasField("text") else each.token_ids[:] for each in prompts]


def _is_engine_specific_prompt(value: Any) -> bool:
    """llama.cpp accepts ids mixed with text. It and SGLang also accept objects with images."""
    if type(value) is not list:
        return type(value) is dict
    kinds = {type(item) for item in value}
    return kinds <= {str, int, list, dict} and (len(kinds) > 1 or dict in kinds)


def _read_biases(value: Any) -> list[Fields] | None:
    if type(value) is not dict:
        return None
    biases = []
    for token, bias in value.items():
        is_id = token.isdecimal() and len(token) < 10 and str(int(token)) == token
        if not is_id or read_number(bias) is None:
            return None
        biases.append({"token_id": int(token), "bias": bias})
    return biases or None


def _write_biases(biases: Iterable[LogitBias]) -> Object:
    return {str(each.token_id): each.bias for each in biases}


def _is_engine_specific_bias(value: Any) -> bool:
    """llama.cpp accepts a list of pairs, text instead of a token id, and false to ban a token."""
    if type(value) is dict:
        return all(type(bias) in (int, float, bool) for bias in value.values())
    return type(value) is list and all(type(pair) is list for pair in value)


_PROMPTS = Form(
    f"a string, a list of token ids from 0 to {INT32_MAX}, or a list of either",
    _read_prompts,
    _write_prompts,
    _is_engine_specific_prompt,
    _is_one_prompt,
    schema_of(str, _STRINGS, list[int], list[list[int]]),
)
_STOP = Form(
    "a string or a list of strings",
    lambda value: read_list(value, _STRINGS),
    list,
    is_empty_list,
    any_of(str),
    schema_of(str, _STRINGS),
)
_STOP_IDS = Form(
    "a list of token ids",
    lambda value: read_list(value, _TOKEN_IDS),
    list,
    is_empty_list,
    schema=schema_of(list[int]),
)
_BIASES = Form(
    "an object of token ids and numbers",
    _read_biases,
    _write_biases,
    _is_engine_specific_bias,
    schema=schema_of(dict[str, float]),
)
# -1 and -2 are meaningful to llama.cpp and Ollama.
_MAX_TOKENS = integer(-2)
_SAMPLING = (
    Key("max_tokens", _MAX_TOKENS),
    Key("max_completion_tokens", _MAX_TOKENS),
    Key("min_tokens", integer(0)),
    Key("n", integer(1)),
    Key("temperature", NUMBER),
    Key("top_p", NUMBER),
    Key("top_k", integer()),
    Key("presence_penalty", NUMBER),
    Key("frequency_penalty", NUMBER),
    Key("repetition_penalty", NUMBER),
    Key("seed", integer(-(1 << 63), (1 << 63) - 1, tolerates=any_of(int))),
    Key("stop", _STOP),
    Key("stop_token_ids", _STOP_IDS),
    Key("ignore_eos", BOOLEAN),
    Key("logit_bias", _BIASES),
    Key("truncate_prompt_tokens", integer()),
)
_SAMPLING_FIELDS = frozenset(key.name for key in _SAMPLING)
_GENERATION = (
    *_SAMPLING,
    Key("stream", BOOLEAN),
    Key(
        "stream_options",
        Shape(Key("include_usage", BOOLEAN), of=[StreamOptions], strict=True).form(),
    ),
    Key("user", STRING),
    Key("cache_salt", STRING),
)
_TOOLS_FIELD = ChatRequest.DESCRIPTOR.fields_by_name["tools_json"]
_TOOLS = json_text("a list", list)
# An already converted value is wrapped in a tuple, a type that JSON parsing never produces.
_PRECONVERTED = Form("", lambda value: value[0] if type(value) is tuple else None)
_SHAPES = {
    "chat": Shape(
        Key("model", STRING),
        Key("messages", _PRECONVERTED, "json_messages"),
        Key("messages", TYPED_MESSAGES),
        *_GENERATION,
        Key("logprobs", BOOLEAN),
        Key("top_logprobs", integer(-1)),
        Key("tools", _PRECONVERTED, "tools_json"),
        Key("tools", _TOOLS, "tools_json"),
        Key("tool_choice", json_text("a string or an object", str, dict), "tool_choice_json"),
        Key("response_format", json_text("an object", dict), "response_format_json"),
        of=[ChatRequest, Sampling],
        strict=True,
    ),
    "completion": Shape(
        Key("model", STRING),
        Key("prompt", _PROMPTS, "prompts"),
        *_GENERATION,
        Key("logprobs", integer(-1, tolerates=any_of(bool))),
        Key("echo", BOOLEAN),
        of=[CompletionRequest, Sampling],
        strict=True,
    ),
    "embedding": Shape(
        Key("model", STRING),
        Key("input", _PROMPTS, "inputs"),
        Key("encoding_format", STRING),
        Key("dimensions", integer(0)),
        Key("truncate_prompt_tokens", integer()),
        Key("user", STRING),
        Key("cache_salt", STRING),
        of=[EmbeddingRequest],
        strict=True,
    ),
}
# The prompt's key, followed by the alternatives that some engines accept.
_PROMPT_KEYS = {
    "chat": ("messages", "prompt_token_ids", "input_ids"),
    "completion": ("prompt", "prompt_token_ids", "prompt_embeds"),
    "embedding": ("input", "messages", "content"),
}


def decode_request(kind: Kind, body: bytes) -> Request:
    """Decode a request body. Raises a Failure naming the field if no engine would accept it."""
    return request_of(kind, load_object(body))


def decode_chat(body: Body) -> Request:
    """Like `decode_request`, but the messages stay JSON if they can."""
    value, checkpoint = body.parse(), body.checkpoint
    if type(messages := value.get("messages")) is not list or not messages:
        return request_of("chat", value)
    parts = checkpoint.state or ()
    if checkpoint.is_due:
        parts = (*parts, render(messages[checkpoint.start : checkpoint.stop]))
        checkpoint.saved = parts if parts[-1] else None
    parts = (*parts, render(messages[checkpoint.stop :]))
    return _with_json_messages(value, body.json_of("messages"), parts)


def chat_request(value: Object) -> Request:
    """Like `decode_chat`, for a chat body that Tokenplane built itself."""
    messages = value["messages"]
    return _with_json_messages(value, dump_messages(messages), render_messages(messages))


def _with_json_messages(value: Object, json: bytes, parts: Iterable[Rendered | None]) -> Request:
    if tools := _TOOLS.read(value.get("tools")):
        value["tools"] = (tools,)
    if len(json) <= MAX_JSON_BYTES and (prompt := json_prompt(tools or "", parts)):
        known = {"is_checked": True, "is_text_only": not prompt.media}
        value["messages"] = ({"json": json, "prompt": prompt.text} | known,)
    elif any(type(message) is not dict for message in value["messages"]):
        value["messages"] = load_field(json, "messages")  # Those before a checkpoint are unparsed.
    return request_of("chat", value)


def request_of(kind: Kind, value: Object) -> Request:
    """Convert a parsed body."""
    keys = _PROMPT_KEYS[kind]
    if value.get(keys[0]) in (None, []) and not any(value.get(key) for key in keys[1:]):
        raise Failure.invalid(f"{keys[0]} is required and must not be empty", keys[0])
    check_lists(value)
    if type(typed := value.get("messages")) is list:
        check_parts(typed)
    try:
        fields = _SHAPES[kind].read(value)
    except InvalidValue as invalid:
        raise invalid.failure() from None
    stream = fields.pop("stream", None)
    if stream is False:  # Only the key order distinguishes an explicit false from a missing key.
        fields.setdefault("spelling", {})["key_order"] = list(value)
    if kind != "embedding" and (names := _SAMPLING_FIELDS.intersection(fields)):
        fields["sampling"] = {name: fields.pop(name) for name in names}
    arguments: Fields = {kind: fields, "stream": stream}
    if type(session := value.get("prompt_cache_key")) is str:
        arguments["session"] = session
    if "service_tier" in value:
        arguments["priority"] = priority_of_tier(value["service_tier"])
    if "json_messages" in fields:
        arguments["json_messages"] = fields.pop("json_messages")
    return Request(**arguments)


def request_json(
    request: Request, parsed: bool = True, written: Mapping[str, Raw] | None = None
) -> Object:
    """Rebuild the client's JSON. Raises Failure if a `_json` field is invalid.

    Unless `parsed` is set, JSON messages and their tools stay `msgspec.Raw`, which is only good for
    serializing. `written` holds the JSON of fields that the caller has already converted.
    """
    kind = request.WhichOneof("body")
    if kind not in _SHAPES:
        raise Failure.invalid("the request must be a chat, a completion or an embedding")
    body = getattr(request, kind)
    present = dict(body.ListFields())
    if kind != "embedding":
        present.update(body.sampling.ListFields())
    for name, text in written.items() if written else ():
        present[body.DESCRIPTOR.fields_by_name[name]] = text
    if request.HasField("json_messages"):
        messages = request.json_messages
        read = load_field if parsed else _as_raw if messages.is_checked else unparsed_field
        present["json_messages"] = read(messages.json, "json_messages")
        if not parsed and _TOOLS_FIELD in present:
            present[_TOOLS_FIELD] = read(present[_TOOLS_FIELD], "tools_json")
    if request.stream or ("stream" in body.spelling.key_order and not _stream_is_null(body)):
        present["stream"] = request.stream
    value = _SHAPES[kind].write(present)
    if kind != "embedding" and value.get("stream"):
        value["stream"] = request.stream  # A gRPC client may have put it into extra_json.
    return value


def _as_raw(text: str | bytes, name: str) -> Raw:
    return Raw(text)


def request_schema(kind: Kind) -> Object:
    return _SHAPES[kind].schema() | {"required": [_PROMPT_KEYS[kind][0]]}


def _stream_is_null(body: ChatRequest | CompletionRequest) -> bool:
    extra = body.extra_json and load_field(body.extra_json, "extra_json")
    return type(extra) is dict and "stream" in extra
