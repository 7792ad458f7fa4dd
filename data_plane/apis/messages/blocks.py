"""The system prompt and the messages of Anthropic's API, as a chat's messages."""

from typing import Any

from data_plane.apis.translation.conversation import Conversation, Piece, image, unsealed
from data_plane.apis.translation.reading import Fields
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.prompts import BILLING_BLOCK
from data_plane.contract.failure import Failure


def messages_of(body: Fields) -> list[Object]:
    conversation = Conversation([])
    for text in _system_texts(body, "system", body.take("system", str, list)):
        conversation.system(text)
    if not (messages := body.require("messages", list)):
        raise Failure.invalid("messages must not be empty", "messages")
    for message in body.each("messages", messages):
        role, content = message.require("role", str), message.require("content", str, list)
        if role == "user":
            _user(conversation, message, content)
        elif role == "assistant":
            _assistant(conversation, message, content)
        elif role == "system":
            conversation.system("\n\n".join(_system_texts(message, "content", content)))
        else:
            raise message.wrong("role", "user, assistant or system")
    return conversation.close()


def _blocks(content: str | list[Any] | None) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _system_texts(holder: Fields, key: str, content: str | list[Any] | None) -> list[str]:
    blocks = holder.each(key, _blocks(content))
    texts = [str(_piece(block, block.choice("type", "text"))) for block in blocks]
    if isinstance(content, list):
        texts = [text for text in texts if not text.startswith(BILLING_BLOCK)]
    return list(filter(None, texts))


def _user(conversation: Conversation, message: Fields, content: str | list[Any]) -> None:
    pieces, has_results = [], False
    for block in message.each("content", _blocks(content)):
        kind = block.choice("type", "text", "image", "document", "tool_result")
        if kind == "tool_result":
            has_results = True
            conversation.result(block.require("tool_use_id", str), _result(block))
        else:
            pieces.append(_piece(block, kind))
    if pieces or not has_results:
        conversation.user(pieces)


def _result(block: Fields) -> list[Piece]:
    """Chat has no mark for a tool's failure, so the model is told in words."""
    block.skip("cache_control")
    status = block.choice("status", None, "completed", "failed")
    failed = block.take("is_error", bool) or status == "failed"
    parts = block.each("content", _blocks(block.take("content", str, list)))
    pieces = [_piece(part, part.choice("type", "text", "image", "document")) for part in parts]
    return ["The tool failed:", *pieces] if failed else pieces


def _piece(block: Fields, kind: str) -> Piece:
    block.skip("cache_control")
    if kind == "text":
        return str(block.require("text", str))
    source = block.child("source")
    piece: Piece
    if kind == "document":
        source.choice("type", "text")
        source.skip("media_type")
        block.choice("citations", None, {"enabled": False})
        texts = block.take("title", str), block.take("context", str), source.require("data", str)
        piece = "\n".join(filter(None, texts))
    elif source.choice("type", "base64", "url") == "url":
        piece = image(source.require("url", str))
    else:
        piece = image(
            f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
        )
    source.close()
    return piece


def _assistant(conversation: Conversation, message: Fields, content: str | list[Any]) -> None:
    conversation.text("")
    for block in message.each("content", _blocks(content)):
        block.skip("cache_control")
        match block.choice("type", "text", "thinking", "redacted_thinking", "tool_use"):
            case "text":
                block.skip("parsed_output")  # The SDK's own copy of the text.
                conversation.text(block.require("text", str))
            case "thinking":
                hidden = unsealed(block.take("signature", str) or "")
                conversation.reasoning(block.take("thinking", str) or hidden or "")
            case "redacted_thinking":
                block.skip("data")  # Only the server that wrote it can read it.
            case "tool_use":
                block.choice("caller", None, {"type": "direct"})
                id, name = block.require("id", str), block.require("name", str)
                conversation.call(id, name, dump(block.require("input", dict)).decode())
