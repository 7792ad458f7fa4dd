"""A body of Anthropic's API as the body of a chat."""

from typing import Literal, NamedTuple

from data_plane.apis.messages.blocks import messages_of
from data_plane.apis.translation.api import (
    function_tool,
    limit_of,
    set_thinking,
    shared_fields,
    tool_fields,
)
from data_plane.apis.translation.reading import Fields, given
from data_plane.codec.jsontext import Object, dump

#: How the client gets the reasoning: as text, only in a signature, or not at all.
Display = Literal["summarized", "omitted", "none"]
# Engines know three efforts. A budget up to each of these sizes stands for one.
_EFFORT_OF_BUDGET = ((4096, "low"), (16384, "medium"))


class Asked(NamedTuple):
    chat: Object
    session: str | None
    display: Display
    #: Whether a tool asks for its arguments to be streamed as they come.
    is_eager: bool


def read(value: Object) -> Asked:
    body = Fields(value)
    chat = shared_fields(body) | given(max_tokens=limit_of(body, "max_tokens"))
    messages = chat["messages"] = messages_of(body)
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if stops := body.take("stop_sequences", list):
        if not all(type(stop) is str for stop in stops):
            raise body.wrong("stop_sequences", "a list of strings")
        chat["stop"] = stops
    is_eager = _read_tools(body, chat)
    display = _read_thinking(body.child("thinking"), chat)
    _read_output_config(body, chat)
    management = body.child("context_management")
    for edit in management.each("edits", management.take("edits", list)):
        edit.choice("type", "clear_thinking_20251015")
        edit.choice("keep", "all", {"type": "all"})  # Which clears nothing.
    management.close()
    session = body.child("metadata").take("user_id", str)
    body.skip("cache_control", "service_tier", "speed")
    body.close()
    return Asked(chat, session, display, is_eager)


def _read_tools(body: Fields, chat: Object) -> bool:
    tools, is_eager = [], False
    for tool in body.each("tools", body.take("tools", list)):
        tool.choice("type", None, "custom")
        tool.choice("defer_loading", None, False)
        tool.choice("allowed_callers", None, ["direct"])
        tool.skip("cache_control")
        is_eager |= bool(tool.take("eager_input_streaming", bool))
        name, description = tool.require("name", str), tool.take("description", str)
        if examples := tool.take("input_examples", list):
            description = f"{description or ''}\nExamples of its input: {dump(examples).decode()}"
        schema = tool.require("input_schema", dict)
        tools.append(function_tool(name, description, schema, tool.take("strict", bool)))
    choice: str | Object | None = None
    parallel = None
    if asked := body.child("tool_choice"):
        choice = asked.choice("type", "auto", "any", "tool", "none")
        if choice == "tool":
            choice = {"type": "function", "function": {"name": asked.require("name", str)}}
        parallel = False if asked.take("disable_parallel_tool_use", bool) else None
        asked.close()
    chat |= tool_fields(tools, "required" if choice == "any" else choice, parallel)
    return is_eager


def _read_thinking(thinking: Fields, chat: Object) -> Display:
    if not thinking:
        return "summarized"  # The model does as it does by default, and the client sees it.
    thinks = thinking.choice("type", "enabled", "adaptive", "disabled") != "disabled"
    set_thinking(chat, thinks)
    if (budget := thinking.take("budget_tokens", int)) is not None:
        efforts = (effort for most, effort in _EFFORT_OF_BUDGET if budget <= most)
        chat["reasoning_effort"] = next(efforts, "high")
    display: Display = thinking.choice("display", None, "summarized", "omitted") or "summarized"
    thinking.close()
    return display if thinks else "none"


def _read_output_config(body: Fields, chat: Object) -> None:
    config = body.child("output_config")
    effort = config.choice("effort", None, "low", "medium", "high", "xhigh", "max")
    if effort and chat.get("chat_template_kwargs", {}).get("enable_thinking") is not False:
        chat["reasoning_effort"] = "high" if effort in ("xhigh", "max") else effort
    if wanted := config.child("format") or body.child("output_format"):
        wanted.choice("type", "json_schema")
        described = {"name": "answer", "schema": wanted.require("schema", dict), "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
        wanted.close()
    config.close()
