"""Parsing an engine's JSON replies, and classifying its errors.

The `Reason` of an error decides whether the router retries the request on another engine or returns
the error to the client.
"""

import json
import re
from typing import Any

import msgspec

from data_plane.codec.jsontext import JSON, Object
from data_plane.contract.failure import Failure
from data_plane.contract.images import refuses_images
from data_plane.contract.overflow import OUTPUT_LIMIT_FIELDS, sizes_in
from data_plane.runtime.large import LARGE_BYTES, off_loop
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.error_pb2 import HttpReply, Reason

_REASON_OF = {
    304: error.REASON_BUSY,  # FastDeploy, while its weights are unloaded.
    401: error.REASON_ENGINE_FAILED,  # The sidecar's key was rejected, so another engine may work.
    404: error.REASON_UNSUPPORTED,
    405: error.REASON_UNSUPPORTED,
    408: error.REASON_ENGINE_FAILED,
    429: error.REASON_BUSY,
    501: error.REASON_UNSUPPORTED,
    503: error.REASON_BUSY,
}
# FastDeploy and old llama.cpp builds return 500 for every error, so its type gives the status.
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "exceed_context_size_error": 400,
    "BadRequestError": 400,
    "timeout_error": 503,
}
_CONTEXT_EXCEEDED = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|input.{0,40} too long", re.I
)
# How vLLM, SGLang and FastDeploy say that the output limit alone exceeds the context.
_OUTPUT_LIMIT_EXCEEDED = re.compile(
    r"max_(completion_|output_)?tokens(=\d+ cannot be greater than|'? is too large"
    r"| can be defined \[1, \d+\)(?!, but now it's (0|-)))"
)
# How SGLang, OpenAI and older vLLM releases say that prompt plus output limit is too large.
_MENTIONS_OUTPUT = re.compile(r"\d (tokens )?(for|in) the completion|requested \d+ output tokens")
_QUOTED_BYTES = 200
_MESSAGE_CHARS = 2000


def parse(data: bytes) -> Object:
    """Parse a reply or an event. Raises Failure unless it is a JSON object."""
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        value = _parse_leniently(data)
    if type(value) is not dict:
        raise malformed_reply(data)
    return value


async def parse_any_size(data: bytes) -> Object:
    if len(data) > LARGE_BYTES:
        return await off_loop(_parse_in_pieces, data)
    return parse(data)


def _parse_in_pieces(data: bytes) -> Object:
    """Parse one embedding or choice at a time, since each call of the parser holds the GIL."""
    decode = msgspec.json.decode
    try:
        return {
            key: [decode(item) for item in decode(raw, type=list[msgspec.Raw])]
            if key in ("data", "choices")
            else decode(raw)
            for key, raw in decode(data, type=dict[str, msgspec.Raw]).items()
        }
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return parse(data)


def _parse_leniently(data: bytes) -> Any:
    """Accept what some engines emit: -Infinity becomes null, and bad UTF-8 is replaced."""
    try:
        value = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def malformed_reply(data: bytes) -> Failure:
    message = f"the engine's reply is not valid JSON for its API: {_quote(data)}"
    return Failure(error.REASON_ENGINE_FAILED, message)


def raise_if_error(value: Object, data: bytes) -> None:
    """Raise an error that arrived with status 200, as errors within a stream do."""
    if value.get("error") or value.get("object") == "error":
        code = _details(value).get("code")
        raise refusal(code if type(code) is int and 400 <= code <= 599 else 500, data)


def refusal(status: int, body: bytes) -> Failure:
    """Convert a reply with an error status to a Failure."""
    try:
        details = _details(parse(body))
    except Failure:
        # Drop the body: HTML from a proxy or a crashed server must not be served from our origin.
        details, message = {}, f"the engine answered {status}: {_quote(body)}"
        body = b""
    else:
        message = str(details.get("message") or f"the engine answered {status}: {_quote(body)}")
    if status == 500 and refuses_images(message):  # llama.cpp and Ollama
        status = 400
    elif status == 500:
        status = _STATUS_OF_TYPE.get(str(details.get("type")), status)
    http = HttpReply(status=status, body=body, content_type=JSON) if status >= 400 else None
    param = str(details.get("param") or "")[:_QUOTED_BYTES]
    message = message[:_MESSAGE_CHARS]
    reason = _reason(status, message)
    if reason == error.REASON_CONTEXT_EXCEEDED:
        param = _overflowing_field(message, param)
    return Failure(reason, message, param, http)


def _reason(status: int, message: str) -> Reason.ValueType:
    if status in _REASON_OF:
        return _REASON_OF[status]
    if not 400 <= status < 500:
        return error.REASON_ENGINE_FAILED
    if _CONTEXT_EXCEEDED.search(message) or _OUTPUT_LIMIT_EXCEEDED.search(message):
        return error.REASON_CONTEXT_EXCEEDED
    return error.REASON_INVALID_REQUEST


def _overflowing_field(message: str, param: str) -> str:
    """The output limit's field name if lowering it may help, or else the engine's `param`."""
    names_limit, sizes = param in OUTPUT_LIMIT_FIELDS, sizes_in(message)
    if 0 < sizes.context <= sizes.prompt:
        return "" if names_limit else param
    if not names_limit and (
        _OUTPUT_LIMIT_EXCEEDED.search(message) or (all(sizes) and _MENTIONS_OUTPUT.search(message))
    ):
        return "max_tokens"
    return param


def _details(value: Object) -> Object:
    """An error's fields, in OpenAI's format or that of SGLang, Ollama or FastAPI."""
    inner = value.get("error") or value.get("detail") or value.get("error_message")
    if type(inner) is dict:
        return inner
    return {"message": inner} if inner else value


def _quote(data: bytes) -> str:
    return repr(data[:_QUOTED_BYTES].decode(errors="replace"))


def entries_of(reply: Object, key: str) -> list[Object]:
    """The JSON objects in the list `reply[key]`. Values of any other type are skipped."""
    entries = reply.get(key)
    return [entry for entry in entries if type(entry) is dict] if type(entries) is list else []
