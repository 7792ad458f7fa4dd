"""Applies a team's list of models to `lora_path`, with which SGLang selects an adapter."""

import re

import msgspec

from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNKNOWN_MODEL
from tokenplane.v1.request_pb2 import Request

# The field's name, or a JSON escape that could spell a letter of it. Other bodies are not parsed.
_MAY_SELECT = re.compile(rb"lora_path|\\u00[5-7]")


class _Selection(msgspec.Struct):
    lora_path: str | list[str | None] | None = None


def check_adapters(request: Request, allowed: frozenset[str]) -> None:
    """Raise Failure if the request selects an adapter that is not among the allowed models."""
    kind = request.WhichOneof("body")
    if kind is None or request.relay.content_type:
        return
    fields = request.relay.body if kind == "relay" else getattr(request, kind).extra_json.encode()
    if not _MAY_SELECT.search(fields):
        return
    try:
        selected = msgspec.json.decode(fields, type=_Selection).lora_path
    except (msgspec.DecodeError, RecursionError, UnicodeError) as problem:
        raise Failure.invalid(f"the request cannot be read: {problem}") from None
    for name in selected if isinstance(selected, list) else [selected]:
        if name and name not in allowed:
            message = f"the model {name[:200]!r} does not exist"
            raise Failure(REASON_UNKNOWN_MODEL, message, "lora_path")
