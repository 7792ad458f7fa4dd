"""Translates the system prompt and messages of Anthropic's Messages API into a conversation."""

from copy import copy
from typing import Any

from data_plane.access.encryption import Cipher
from data_plane.apis.messages.tools import MessagesToolset
from data_plane.apis.translation.api import effort_of
from data_plane.apis.translation.conversation import Conversation, Piece, image
from data_plane.apis.translation.reading import Fields, ReaderState, Untranslatable
from data_plane.apis.translation.tools import loaded_note
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import dump
from data_plane.codec.prompts import BILLING_BLOCK
from data_plane.contract.failure import Failure

# Input that the model would have to respond to. Any other unknown block is dropped.
_ESSENTIAL_BLOCKS = ("container_upload", "audio", "video")


def read_conversation(body: Fields, cipher: Cipher, checkpoint: Checkpoint) -> "MessagesReader":
    """Read a request's tools, system prompt and messages."""
    if checkpoint.state is None:
        reader = MessagesReader(cipher)
        reader.read_context(body)
    else:
        reader = copy(checkpoint.state)
        body.skip("tools", "system")
    if not (messages := body.require("messages", list)):
        raise Failure.invalid("messages must not be empty", "messages")
    if checkpoint.is_due:
        reader.read_messages(messages[checkpoint.start : checkpoint.stop], checkpoint.start)
        reader.conversation.encode_finished()
        checkpoint.saved = copy(reader)
    reader.read_messages(messages[checkpoint.stop :], checkpoint.stop)
    body.ignore_as(reader.root)
    return reader


class MessagesReader(ReaderState):
    def __init__(self, cipher: Cipher) -> None:
        self.conversation, self.tools = Conversation(), MessagesToolset()
        #: The latest effort that a message has set. It overrides the request's.
        self.effort: str | None = None
        #: Collects the fields that this reader ignores.
        self.root = Fields({})
        self._cipher = cipher

    def read_context(self, body: Fields) -> None:
        for tool in self.root.each("tools", body.take("tools", list)):
            self.tools.read(tool)
        self._system(self.root, "system", body.take("system", str, list))

    def read_messages(self, messages: list[Any], first: int) -> None:
        for message in self.root.each("messages", messages, first):
            role = message.require("role", str)
            if role == "user":
                _user(self.conversation, message)
            elif role == "assistant":
                _assistant(self.conversation, message, self._cipher)
            elif role == "system":
                self._system(message, "content", message.take("content", str, list))
            else:
                raise message.type_error("role", "user, assistant or system")
            if message and (config := message.child("output_config")):
                self.effort = effort_of(config) or self.effort
                config.close()

    def _system(self, holder: Fields, key: str, content: str | list[Any] | None) -> None:
        for block in holder.each(key, _blocks(content)):
            kind = block.require("type", str)
            if kind == "text":
                text = block.require("text", str)
                if isinstance(content, str) or not text.startswith(BILLING_BLOCK):
                    self.conversation.system(text)
            elif kind in ("tool_addition", "tool_removal"):
                self._tool_change(block.child("tool"), kind)
            else:
                block.discard(kind)

    def _tool_change(self, tool: Fields, kind: str) -> None:
        """Tell the model of the change. A removed tool stays listed, which keeps the prefix."""
        name, source = None, tool.require("type", str)
        if source == "tool_reference":
            name = tool.require("name", str)
        elif source == "tool_definition":
            name = self.tools.read(definition := tool.child("definition"))
            definition.close()
        else:
            tool.discard(source)
        tool.close()
        if name is not None:
            removed = f"The tool {name} can no longer be called."
            self.conversation.system(loaded_note([name]) if kind == "tool_addition" else removed)


def _blocks(content: str | list[Any] | None) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _user(conversation: Conversation, message: Fields) -> None:
    pieces: list[Piece] = []
    has_results = False
    for block in message.each("content", _blocks(message.require("content", str, list))):
        if (kind := block.require("type", str)) == "tool_result":
            has_results = True
            conversation.result(block.require("tool_use_id", str), _result(block))
        else:
            pieces += _pieces(block, kind)
    if pieces or not has_results:
        conversation.user(pieces)


def _result(block: Fields) -> list[Piece]:
    """Read a tool result. Chat has no error flag, so a failure is stated in the text."""
    status = block.choice_or_ignore("status", "completed", "failed")
    failed = block.take("is_error", bool) or status == "failed"
    pieces: list[Piece] = ["The tool failed:"] if failed else []
    loaded = []
    for part in block.each("content", _blocks(block.take("content", str, list))):
        if (kind := part.require("type", str)) == "tool_reference":
            loaded.append(part.require("tool_name", str))
        else:
            pieces += _pieces(part, kind)
    return [*pieces, loaded_note(loaded)] if loaded else pieces


def _pieces(block: Fields, kind: str) -> list[Piece]:
    match kind:
        case "text":
            return [block.require("text", str)]
        case "image":
            return [_image(block.child("source"))]
        case "document":
            return _document(block)
        case "search_result":
            parts = block.each("content", block.require("content", list))
            texts = [part.require("text", str) for part in parts if part.choice("type", "text")]
            return [block.require("title", str), block.require("source", str), *texts]
        case _ if kind in _ESSENTIAL_BLOCKS:
            raise Untranslatable(block.path_of("type"), kind)
    block.discard(kind)
    return []


def _image(source: Fields) -> Piece:
    if source.choice("type", "base64", "url") == "url":
        url = source.require("url", str)
    else:
        url = f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
    source.close()
    return image(url)


def _document(block: Fields) -> list[Piece]:
    """Read a document of text or blocks. `apis/documents` has turned any file into text."""
    source = block.child("source")
    source.skip("media_type")
    block.choice_or_ignore("citations", {"enabled": False})
    texts = [block.take("title", str), block.take("context", str)]
    pieces: list[Piece] = []
    if source.choice("type", "text", "content", "base64") == "content":
        for part in source.each("content", _blocks(source.require("content", str, list))):
            pieces += _pieces(part, part.choice("type", "text", "image"))
    else:
        texts.append(source.require("data", str))
    source.close()
    return ["\n".join(filter(None, texts)), *pieces] if any(texts) else pieces


def _assistant(conversation: Conversation, message: Fields, cipher: Cipher) -> None:
    # Adjacent text blocks are one text, which the API splits wherever a citation begins.
    texts: list[str] = []
    for block in message.each("content", _blocks(message.require("content", str, list))):
        if (kind := block.require("type", str)) == "text":
            block.skip("parsed_output")  # The SDK's parsed copy of the text.
            texts.append(block.require("text", str))
            continue
        conversation.text("".join(texts))
        texts.clear()
        if kind == "thinking":
            hidden = cipher.decrypt(block.take("signature", str) or "")
            conversation.reasoning(block.take("thinking", str) or hidden or "")
        elif kind == "tool_use":
            block.choice_or_ignore("caller", {"type": "direct"})
            id, name = block.require("id", str), block.require("name", str)
            conversation.call(id, name, dump(block.require("input", dict)).decode())
        elif kind == "compaction":  # Another server's summary of the messages that it replaced.
            conversation.text(block.take("content", str) or "")
        else:
            block.discard(kind)
    conversation.text("".join(texts))
