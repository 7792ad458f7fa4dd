"""Converts multi-megabyte requests to and from JSON in slices, to bound memory use.

The results are identical to those of `requests.py`.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from data_plane.codec import slices
from data_plane.codec.jsontext import Object, check_nesting, dump, load_object, split_object
from data_plane.codec.limits import MAX_JSON_BYTES, MAX_MESSAGES, MAX_PROMPTS, check_count
from data_plane.codec.messages import message_json
from data_plane.codec.requests import Kind, decode_request, request_json, request_of
from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import Prompt, Request

# For each request kind, the JSON key and the protobuf field that hold most of the data.
_BULK = {
    "chat": ("messages",) * 2,
    "completion": ("prompt", "prompts"),
    "embedding": ("input", "inputs"),
}


def decode_any_size(kind: Kind, body: bytes) -> Request:
    """Decode a request body. Raises Failure."""
    request = _decode_in_slices(kind, body) if len(body) > MAX_JSON_BYTES else None
    return decode_request(kind, body) if request is None else request


def _decode_in_slices(kind: Kind, body: bytes) -> Request | None:
    """Return None for an unusual body, which `decode_request` then passes through or rejects."""
    key, field = _BULK[kind]
    try:
        fields = split_object(body)
        is_ids = kind != "chat" and slices.is_list_of_ids(fields[key])
        pieces = slices.read_ids(fields[key]) if is_ids else _items(fields[key], key)
        value = load_object(dump(fields | {key: None}))
        request = None
        for piece in pieces:
            value[key] = piece
            check_nesting(value)
            part = _typed(kind, value)
            if part is None or not (items := getattr(getattr(part, kind), field)):
                return None
            if request is None:
                request, value = part, {}
            elif is_ids:
                getattr(getattr(request, kind), field)[0].token_ids.extend(piece)
            elif not _is_alike(whole := getattr(getattr(request, kind), field), items, piece):
                return None
            else:
                whole.extend(items)
    except (KeyError, msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return request


def _items(text: msgspec.Raw, key: str) -> Iterator[list[Any]]:
    items = slices.split_items(text)
    limit, what = (MAX_MESSAGES, key) if key == "messages" else (MAX_PROMPTS, f"items in {key}")
    check_count(len(items), limit, what, key)
    return slices.read_items(items)


def _typed(kind: Kind, value: Object) -> Request | None:
    try:
        return request_of(kind, value)
    except Failure:  # The error's field path would be relative to the slice.
        return None


def _is_alike(whole: Any, items: Any, piece: list[Any]) -> bool:
    """Whether a slice's prompts have the same form as the earlier ones. Messages always do."""
    if not isinstance(first := whole[0], Prompt):
        return True
    return type(piece[0]) is not int and first.HasField("text") == items[0].HasField("text")


def large_request_json(request: Request) -> Object:
    """Like `request_json`, but the bulk is a `msgspec.Raw`, which is only good for serializing."""
    kind = request.WhichOneof("body") or ""
    (key, field), body = _BULK[kind], getattr(request, kind)
    if not (items := getattr(body, field)):
        return request_json(request, False)
    if kind == "chat":
        bulk = slices.write_list(items, message_json)
    elif len(items) == 1 and key in body.spelling.bare_keys:
        bulk = _prompt_json(items[0])
    else:
        bulk = slices.write_list(items, _prompt_json)
    return request_json(request, written={field: bulk})


def _prompt_json(prompt: Prompt) -> msgspec.Raw:
    if not prompt.HasField("text"):
        return slices.write_ids(prompt.token_ids)
    return msgspec.Raw(b"".join(slices.json_pieces(prompt.text)))
