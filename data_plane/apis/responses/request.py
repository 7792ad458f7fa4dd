"""A body of the Responses API as the body of a chat."""

from typing import NamedTuple

from data_plane.apis.responses.items import conversation_of
from data_plane.apis.translation.api import (
    function_tool,
    limit_of,
    set_thinking,
    shared_fields,
    tool_fields,
)
from data_plane.apis.translation.conversation import Conversation, with_instructions
from data_plane.apis.translation.reading import Fields, Untranslatable, given
from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from tokenplane.v1.response_pb2 import StoredResponse

# A response repeats these of its request, or else has these defaults.
_REPEATED: Object = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "user", "prompt_cache_key", "safety_identifier")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
# They are about billing, OpenAI's own cache, or built-in tools, which the request then lacks.
_WITHOUT_EFFECT = (
    *("service_tier", "safety_identifier", "prompt_cache_retention", "prompt_cache_options"),
    *("stream_options", "client_metadata", "max_tool_calls", "previous_response_id"),
)


class Asked(NamedTuple):
    chat: Object
    session: str | None
    conversation: Conversation
    #: The fields that a response repeats.
    repeated: Object
    #: Whether a reasoning item also has its text as `encrypted_content`, and as its `summary`.
    seals_reasoning: bool
    summarizes_reasoning: bool


def read(value: Object, previous: StoredResponse | None) -> Asked:
    body = Fields(value)
    chat = shared_fields(body) | given(max_tokens=limit_of(body, "max_output_tokens"))
    body.choice("background", None, False)
    body.choice("truncation", None, "disabled")
    body.choice("top_logprobs", None, 0)
    included = body.take("include", list) or []
    if "message.output_text.logprobs" in included:
        raise Untranslatable("include", "message.output_text.logprobs")
    conversation = conversation_of(body, previous)
    instructions = body.take("instructions", str) or ""
    chat["messages"] = with_instructions(conversation.close(), instructions)
    _read_tools(body, chat)
    _read_text(body.child("text"), chat)
    summarizes = _read_reasoning(body.child("reasoning"), chat)
    session = body.take("prompt_cache_key", str)
    body.take("metadata", dict)
    body.take("store", bool)
    body.skip(*_WITHOUT_EFFECT)
    body.close()
    if not conversation.messages:
        raise Failure.invalid("input is required and must not be empty", "input")
    repeated = _REPEATED | given(**{key: value.get(key) for key in _REPEATED})
    seals = "reasoning.encrypted_content" in included
    return Asked(chat, session, conversation, repeated, seals, summarizes)


def _read_tools(body: Fields, chat: Object) -> None:
    tools = []
    for tool in body.each("tools", body.take("tools", list)):
        tool.choice("type", "function")
        tool.choice("defer_loading", None, False)
        tool.choice("allowed_callers", None, ["direct"])
        tool.skip("output_schema")  # It describes what the client sends back.
        name, description = tool.require("name", str), tool.take("description", str)
        schema = tool.take("parameters", dict) or {"type": "object", "properties": {}}
        tools.append(function_tool(name, description, schema, tool.take("strict", bool)))
    choice = body.take("tool_choice", str, dict)
    if isinstance(choice, dict):
        asked = Fields(choice, "tool_choice")
        if asked.choice("type", "function", "allowed_tools") == "function":
            choice = {"type": "function", "function": {"name": asked.require("name", str)}}
        else:
            allowed = asked.each("tools", asked.require("tools", list))
            names = [
                (each.choice("type", "function"), each.require("name", str)) for each in allowed
            ]
            tools = [tool for tool in tools if ("function", tool["function"]["name"]) in names]
            choice = asked.choice("mode", "auto", "required")
        asked.close()
    elif choice not in (None, "auto", "none", "required"):
        raise body.wrong("tool_choice", "auto, none, required or an object")
    chat |= tool_fields(tools, choice, body.take("parallel_tool_calls", bool))


def _read_text(text: Fields, chat: Object) -> None:
    if (verbosity := text.take("verbosity", str)) not in (None, "medium"):
        chat["verbosity"] = verbosity
    wanted = text.child("format")
    kind = wanted.choice("type", None, "text", "json_object", "json_schema")
    if kind == "json_object":
        chat["response_format"] = {"type": kind}
    elif kind == "json_schema":
        described = given(
            name=wanted.require("name", str),
            description=wanted.take("description", str),
            schema=wanted.require("schema", dict),
            strict=wanted.take("strict", bool),
        )
        chat["response_format"] = {"type": kind, kind: described}
    wanted.close()
    text.close()


def _read_reasoning(reasoning: Fields, chat: Object) -> bool:
    """Say whether a summary is wanted."""
    if effort := reasoning.take("effort", str):
        chat["reasoning_effort"] = effort
        set_thinking(chat, effort != "none")
    reasoning.choice("context", None, "auto")
    reasoning.choice("mode", None, "standard")
    summaries = reasoning.take("summary", str), reasoning.take("generate_summary", str)
    reasoning.close()
    return any(summaries)
