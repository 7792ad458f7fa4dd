"""Translates a Responses request body into a chat request body."""

from typing import NamedTuple

from data_plane.access.encryption import Cipher
from data_plane.apis.responses.items import read_conversation
from data_plane.apis.responses.tools import tool_fields
from data_plane.apis.translation.api import effort_of, limit_of, set_thinking, shared_fields
from data_plane.apis.translation.conversation import with_instructions
from data_plane.apis.translation.reading import Fields, Untranslatable, without_none
from data_plane.apis.translation.tools import Tool
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import Object
from data_plane.codec.messages import Messages
from data_plane.contract.failure import Failure
from tokenplane.v1.response_pb2 import StoredResponse

# The request fields that a response echoes, with their defaults.
_ECHOED: Object = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "user", "prompt_cache_key", "safety_identifier")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_NOT_TRUNCATED = {"truncation": "disabled"}
_ENCRYPTED_REASONING, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"


class ParsedRequest(NamedTuple):
    chat: Object
    session: str | None
    ignored: list[str]
    #: The conversation to store. It lacks `instructions`, which a later response does not inherit.
    chain: Messages
    #: The text of the leading system and developer items.
    system_prompt: str
    call_ids: set[str]
    #: The tools, by the names that the model may call.
    tools: dict[str, Tool]
    #: The fields that the response echoes.
    echoed: Object
    #: Whether a reasoning item also has its text as `encrypted_content`, and as its `summary`.
    encrypts_reasoning: bool
    summarizes_reasoning: bool
    cipher: Cipher


def read(
    value: Object,
    previous: StoredResponse | None,
    cipher: Cipher,
    checkpoint: Checkpoint,
    task: str = "",
) -> ParsedRequest:
    """Translate a body. `task` is appended to the conversation as a user message."""
    body = Fields(value)
    chat = shared_fields(body) | without_none(max_tokens=limit_of(body, "max_output_tokens"))
    _check_translatable(body)
    encrypts = _read_include(body)
    reader = read_conversation(body, previous, cipher, checkpoint)
    conversation, tools = reader.conversation, reader.tools
    if conversation.is_empty:
        raise Failure.invalid("input is required and must not be empty", "input")
    if task:
        conversation.user([task])
    messages = conversation.close()
    chat["messages"] = with_instructions(messages, body.take("instructions", str) or "")
    chat |= tool_fields(tools, body)
    for text in filter(None, (body.child("text"), reader.setting(body, "text"))):
        _read_text(text, chat)
    summarizes = _read_reasoning([body.child("reasoning"), reader.setting(body, "reasoning")], chat)
    session = body.take("prompt_cache_key", str)
    body.take("metadata", dict)
    body.take("store", bool)
    body.choice_or_ignore("truncation", "disabled")
    tier = without_none(service_tier=body.choice_or_ignore("service_tier", "flex"))
    body.skip("previous_response_id")
    body.close()
    return ParsedRequest(
        chat=chat | tier,
        session=session,
        ignored=body.ignored,
        chain=reader.chain(messages),
        system_prompt=conversation.system_prompt,
        call_ids=conversation.call_ids,
        tools=tools.by_called_name(),
        echoed=_ECHOED
        | without_none(**{key: value.get(key) for key in _ECHOED})
        | _NOT_TRUNCATED
        | tier,
        encrypts_reasoning=encrypts,
        summarizes_reasoning=summarizes,
        cipher=cipher,
    )


def _check_translatable(body: Fields) -> None:
    """Raise Untranslatable for server-side state, or output that a chat answer does not have."""
    for key in ("conversation", "prompt", "previous_input_messages"):
        if body.take(key):
            raise Untranslatable(key)
    body.choice("background", None, False)
    body.choice("enable_response_messages", None, False)
    body.choice("top_logprobs", None, 0)


def _read_include(body: Fields) -> bool:
    """Return whether encrypted reasoning is requested."""
    included = body.take("include", list) or []
    for name in included:
        if name == _LOGPROBS:
            raise Untranslatable("include", name)
        if name != _ENCRYPTED_REASONING:
            body.ignore("include", name)
    return _ENCRYPTED_REASONING in included


def _read_text(text: Fields, chat: Object) -> None:
    if (verbosity := text.take("verbosity", str)) not in (None, "medium"):
        chat["verbosity"] = verbosity
    wanted = text.child("format")
    kind = wanted.choice("type", None, "text", "json_object", "json_schema")
    if kind == "text":
        chat.pop("response_format", None)
    elif kind == "json_object":
        chat["response_format"] = {"type": kind}
    elif kind == "json_schema":
        described = without_none(
            name=wanted.require("name", str),
            description=wanted.take("description", str),
            schema=wanted.require("schema", dict),
            strict=wanted.take("strict", bool),
        )
        chat["response_format"] = {"type": kind, kind: described}
    wanted.close()
    text.close()


def _read_reasoning(settings: list[Fields | None], chat: Object) -> bool:
    """Apply the settings in order, and return whether a summary is requested."""
    effort, summarizes = None, False
    for reasoning in filter(None, settings):
        effort = effort_of(reasoning) or effort
        reasoning.choice_or_ignore("context", "auto")
        reasoning.choice_or_ignore("mode", "standard")
        for key in ("summary", "generate_summary"):
            summarizes |= reasoning.take(key, str) not in (None, "", "none")
        reasoning.close()
    if effort:
        chat["reasoning_effort"] = effort
        set_thinking(chat, effort != "none")
    return summarizes
