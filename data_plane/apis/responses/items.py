"""The items of the Responses API, as a chat's messages."""

from typing import Any

import msgspec

from data_plane.apis.translation.conversation import Conversation, Piece, image, unsealed
from data_plane.apis.translation.reading import Fields, Untranslatable
from data_plane.codec.jsontext import load_field
from tokenplane.v1.response_pb2 import StoredResponse

_ITEMS = (None, "message", "reasoning", "function_call", "function_call_output", "compaction")
_SUMMARY = "The conversation so far was replaced by this summary of it:\n\n"


class Compacted(msgspec.Struct):
    """What a compaction item holds."""

    system: str
    summary: str


def conversation_of(body: Fields, previous: StoredResponse | None) -> Conversation:
    conversation = Conversation(load_field(previous.messages_json, "messages") if previous else [])
    if previous:
        _add_items(conversation, body, load_field(previous.response_json, "response")["output"])
    items = body.take("input", str, list)
    if isinstance(items, str):
        conversation.user([items])
    else:
        _add_items(conversation, body, items or [])
    return conversation


def _add_items(conversation: Conversation, body: Fields, items: list[Any]) -> None:
    for item in body.each("input", items):
        kind = item.choice("type", *_ITEMS)
        item.skip("id", "status", "phase", "created_by")
        if kind == "reasoning":
            conversation.reasoning(_reasoning(item))
        elif kind == "function_call":
            item.choice("caller", None, {"type": "direct"})
            item.skip("parsed_arguments")  # The SDK's own copy of them.
            id, name = item.require("call_id", str), item.require("name", str)
            conversation.call(id, name, item.require("arguments", str) or "{}")
        elif kind == "function_call_output":
            item.choice("caller", None, {"type": "direct"})
            item.skip("name")
            conversation.result(item.require("call_id", str), _pieces(item, "output"))
        elif kind == "compaction":
            _add_compacted(conversation, item)
        else:
            _add_message(conversation, item)


def _add_message(conversation: Conversation, item: Fields) -> None:
    role, pieces = item.require("role", str), _pieces(item, "content")
    if role == "user":
        conversation.user(pieces)
    elif role not in ("assistant", "system", "developer"):
        raise item.wrong("role", "user, assistant, system or developer")
    elif not all(isinstance(piece, str) for piece in pieces):
        raise Untranslatable(item.path_of("content"))
    elif role == "assistant":
        conversation.text("".join(map(str, pieces)))
    else:
        conversation.system("\n\n".join(map(str, pieces)))


def _pieces(item: Fields, key: str) -> list[Piece]:
    if isinstance(content := item.require(key, str, list), str):
        return [content]
    pieces: list[Piece] = []
    for part in item.each(key, content):
        kind = part.choice("type", "input_text", "output_text", "text", "refusal", "input_image")
        part.skip("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
        if kind == "input_image":
            part.choice("file_id", None)
            pieces.append(image(part.require("image_url", str), part.take("detail", str)))
        else:
            pieces.append(part.require("refusal" if kind == "refusal" else "text", str))
    return pieces


def _reasoning(item: Fields) -> str:
    """Another server's encrypted reasoning cannot be read, so then its summary must do."""
    texts = {}
    for key in ("content", "summary"):
        texts[key] = ""
        for part in item.each(key, item.take(key, list)):
            part.skip("type")
            texts[key] += part.require("text", str)
    hidden = unsealed(item.take("encrypted_content", str) or "")
    return texts["content"] or hidden or texts["summary"]


def _add_compacted(conversation: Conversation, item: Fields) -> None:
    try:
        packed = unsealed(item.require("encrypted_content", str)) or ""
        compacted = msgspec.json.decode(packed, type=Compacted)
    except (msgspec.DecodeError, RecursionError):
        raise Untranslatable(item.path_of("encrypted_content")) from None
    if compacted.system and not conversation.messages:
        conversation.system(compacted.system)
    conversation.user([_SUMMARY + compacted.summary])
