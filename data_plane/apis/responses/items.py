"""Translates the input items of the Responses API into a conversation."""

import itertools
from copy import copy
from typing import Any

import msgspec

from data_plane.access.encryption import PREFIX, Cipher
from data_plane.apis.responses.tools import TOOL_SEARCH, add_tools, called_name, custom_arguments
from data_plane.apis.translation.conversation import Conversation, Piece, image
from data_plane.apis.translation.reading import Fields, ReaderState, Untranslatable
from data_plane.apis.translation.tools import Toolset, loaded_note
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import Object, dump, load_field
from data_plane.codec.messages import Messages
from data_plane.contract.failure import Failure
from tokenplane.v1.response_pb2 import StoredResponse

_SUMMARY_PREFACE = "The conversation so far was replaced by this summary of it:\n\n"
# Input that the model would have to respond to. Any other unknown item or part is dropped.
_ESSENTIAL_ITEMS = (
    *("item_reference", "mcp_approval_response", "computer_call_output"),
    *("shell_call_output", "local_shell_call_output", "apply_patch_call_output"),
)
_ESSENTIAL_PARTS = ("input_audio", "input_video")
# The role of the stored pseudo-message that holds the tools declared by input items.
DECLARED_TOOLS = "tools"


class Compacted(msgspec.Struct):
    """The content of a compaction item."""

    system: str
    summary: str


def read_conversation(
    body: Fields, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
) -> "InputReader":
    """Read a request's tools, its previous response's chain, and its `input`."""
    if checkpoint.state is None:
        reader = InputReader(cipher)
        reader.read_context(body, previous)
    else:
        reader = copy(checkpoint.state)
        body.skip("tools")
    if isinstance(items := body.take("input", str, list), str):
        reader.conversation.user([items])
    elif items:
        if checkpoint.is_due:
            reader.read_items(items[checkpoint.start : checkpoint.stop], checkpoint.start)
            reader.conversation.encode_finished()
            checkpoint.saved = copy(reader)
        reader.read_items(items[checkpoint.stop :], checkpoint.stop)
    body.ignore_as(reader.root)
    return reader


class InputReader(ReaderState):
    def __init__(self, cipher: Cipher) -> None:
        self.conversation, self.tools = Conversation(), Toolset()
        #: Collects the fields that this reader ignores.
        self.root = Fields({})
        self._cipher = cipher
        self._declared: list[Any] = []
        #: The previous response's DECLARED_TOOLS messages, by their position in its chain.
        self._stored_declarations: dict[int, Object] = {}
        #: The latest `reasoning` and `text` of `configuration_update` items, with their paths.
        self._settings: dict[str, tuple[Object, str]] = {}

    def read_context(self, body: Fields, previous: StoredResponse | None) -> None:
        add_tools(self.tools, self.root, "tools", body.take("tools", list))
        if previous:
            self._read_chain(previous)

    def read_items(self, items: list[Any], first: int) -> None:
        self._read_items(self.root, items, first)

    def setting(self, body: Fields, key: str) -> Fields | None:
        """Return the latest value that an item has given to a field of the body."""
        return Fields(*self._settings[key], body) if key in self._settings else None

    def chain(self, messages: Messages) -> Messages:
        """Return what to store as `StoredResponse.messages_json`.

        It only appends to the previous response's, so that the store can share their common prefix.
        """
        rest, chain = iter(messages), list[Any]()
        for position, declaration in self._stored_declarations.items():
            chain += [*itertools.islice(rest, max(position - len(chain), 0)), declaration]
        declared = [{"role": DECLARED_TOOLS, "tools": self._declared}] if self._declared else []
        return [*chain, *rest, *declared]

    def _read_chain(self, previous: StoredResponse) -> None:
        # A separate root, so that nothing in stored data is reported as ignored.
        stored, messages = Fields({}), load_field(previous.messages_json, "messages")
        for position, message in enumerate(messages):
            if message["role"] == DECLARED_TOOLS:
                self._stored_declarations[position] = message
                add_tools(self.tools, stored, "tools", message["tools"])
        self.conversation.extend([each for each in messages if each["role"] != DECLARED_TOOLS])
        self._read_items(stored, load_field(previous.response_json, "response")["output"])

    def _read_items(self, body: Fields, items: list[Any], first: int = 0) -> None:
        for item in body.each("input", items, first):
            id = item.take("id")
            item.skip("status", "phase", "created_by")
            kind = item.take("type", str) or ("item_reference" if id and not item else "message")
            self._read_item(item, kind)

    def _read_item(self, item: Fields, kind: str) -> None:
        conversation = self.conversation
        match kind:
            case "message":
                _add_message(conversation, item)
            case "agent_message":  # Codex's message from one agent to another.
                item.skip("author", "recipient")  # The text already names both.
                conversation.user(_pieces(item, "content"))
            case "reasoning":
                conversation.reasoning(_reasoning(item, self._cipher))
            case "function_call" | "custom_tool_call":
                item.choice_or_ignore("caller", {"type": "direct"})
                item.skip("parsed_arguments")  # The SDK's parsed copy of the arguments.
                id, name = item.require("call_id", str), called_name(self.tools, item)
                if kind == "function_call":
                    conversation.call(id, name, item.require("arguments", str))
                else:
                    conversation.call(id, name, custom_arguments(item.require("input", str)))
            case "function_call_output" | "custom_tool_call_output":
                item.choice_or_ignore("caller", {"type": "direct"})
                item.skip("name", "namespace")
                conversation.result(item.require("call_id", str), _pieces(item, "output"))
            case "tool_search_call" | "tool_search_output":
                self._read_tool_search(item, kind)
            case "additional_tools":
                item.skip("role")
                self._declare(item, "tools", item.require("tools", list))
            case "configuration_update":
                self._read_update(item)
            case "compaction":
                _add_compacted(conversation, item, self._cipher)
            case "compaction_trigger":
                pass  # As the last item it requests compaction. Elsewhere it is history.
            case _ if kind in _ESSENTIAL_ITEMS:
                raise Untranslatable(item.path_of("type"), kind)
            case _:
                item.discard(kind)

    def _read_tool_search(self, item: Fields, kind: str) -> None:
        """Read a tool search. One run by another server has no call id, so only its tools count."""
        item.skip("execution")
        id, arguments = item.take("call_id", str), item.take("arguments")
        if kind == "tool_search_output":
            names = self._declare(item, "tools", item.require("tools", list))
            if id:
                self.conversation.result(id, [loaded_note(names)])
        elif id:
            text = arguments if isinstance(arguments, str) else dump(arguments or {}).decode()
            self.conversation.call(id, self.tools.chat_name(TOOL_SEARCH), text)

    def _read_update(self, item: Fields) -> None:
        for key in ("reasoning", "text"):
            if setting := item.take(key, dict):
                self._settings[key] = setting, item.path_of(key)
        change = item.child("tools")
        self._declare(change, "add", change.take("add", list) or [])
        change.choice("remove", None, [])
        change.choice("replace", None)
        change.close()

    def _declare(self, holder: Fields, key: str, tools: list[Any]) -> list[str]:
        self._declared += tools
        return add_tools(self.tools, holder, key, tools)


def _add_message(conversation: Conversation, item: Fields) -> None:
    role, pieces = item.require("role", str), _pieces(item, "content")
    if role == "user":
        conversation.user(pieces)
    elif role not in ("assistant", "system", "developer"):
        raise item.type_error("role", "user, assistant, system or developer")
    elif not all(isinstance(piece, str) for piece in pieces):
        conversation.user(pieces)  # Chat allows images only in user messages.
    elif role == "assistant":
        conversation.text("".join(map(str, pieces)))
    else:
        conversation.system("\n\n".join(map(str, pieces)))


def _pieces(item: Fields, key: str) -> list[Piece]:
    if isinstance(content := item.require(key, str, list), str):
        return [content]
    return [piece for part in item.each(key, content) if (piece := _part(part)) is not None]


def _part(part: Fields) -> Piece | None:
    kind = part.require("type", str)
    part.skip("annotations", "logprobs", "parsed")
    if kind in ("input_text", "output_text", "text", "refusal"):
        return str(part.require("refusal" if kind == "refusal" else "text", str))
    if kind == "input_image":
        part.choice("file_id", None)
        return image(part.require("image_url", str), part.take("detail", str))
    if kind == "encrypted_content":
        # Codex puts a tool argument here that OpenAI would have encrypted. From us it is plain.
        return str(part.require("encrypted_content", str))
    if kind in _ESSENTIAL_PARTS:
        raise Untranslatable(part.path_of("type"), kind)
    part.discard(kind)
    return None


def _reasoning(item: Fields, cipher: Cipher) -> str:
    """Return an item's reasoning. If another server encrypted it, only its summary is readable."""
    texts: dict[str, list[str]] = {"content": [], "summary": []}
    for key, found in texts.items():
        for part in item.each(key, item.take(key, list)):
            part.skip("type")
            found.append(part.require("text", str))
    token = item.take("encrypted_content", str) or ""
    return "".join(texts["content"]) or cipher.decrypt(token) or "\n\n".join(texts["summary"])


def _add_compacted(conversation: Conversation, item: Fields, cipher: Cipher) -> None:
    token, path = item.require("encrypted_content", str), item.path_of("encrypted_content")
    if (packed := cipher.decrypt(token)) is None and token.startswith(PREFIX):
        causes = "it was altered, belongs to another team, or was encrypted under another secret"
        raise Failure.invalid(f"{path} cannot be decrypted: {causes}", path)
    try:
        compacted = msgspec.json.decode(packed or "", type=Compacted)
    except (msgspec.DecodeError, RecursionError):
        raise Untranslatable(path) from None
    if conversation.is_empty:
        conversation.system(compacted.system)
    conversation.user([_SUMMARY_PREFACE + compacted.summary])
