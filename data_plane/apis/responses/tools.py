"""Translates the tools of the Responses API into chat function tools."""

import json
from typing import Any

from data_plane.apis.translation.reading import Fields, Untranslatable
from data_plane.apis.translation.tools import Tool, Toolset, forced_call
from data_plane.codec.jsontext import Object, dump

TOOL_SEARCH = "tool_search"
# The name is processed again for each tool in the namespace.
_MAX_NAMESPACE_LENGTH = 1000
_NO_PARAMETERS = {"type": "object", "properties": {}}
# A custom tool takes free text. The model sees a function with that text as its one parameter.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's raw input text."}},
    "required": ["input"],
}
_FREE_TEXT_NOTE = "Pass the raw input text as the string parameter `input`."


def add_tools(
    tools: Toolset, holder: Fields, key: str, values: list[Any] | None, namespace: str = ""
) -> list[str]:
    """Declare the tools of a list that was taken from `holder`, and return their chat names."""
    names = []
    # A namespace's description may be long, so its first tool takes it out of this list.
    preface = [holder.take("description", str)] if namespace else []
    for tool in holder.each(key, values):
        kind = tool.require("type", str)
        if kind == "namespace" and not namespace:
            if len(name := tool.require("name", str)) > _MAX_NAMESPACE_LENGTH:
                raise tool.type_error("name", f"at most {_MAX_NAMESPACE_LENGTH} characters long")
            names += add_tools(tools, tool, "tools", tool.require("tools", list), name)
        elif kind in ("function", "custom") or (
            kind == TOOL_SEARCH and tool.take("execution") == "client"
        ):
            names.append(_add_tool(tools, tool, kind, namespace, preface))
        else:
            tools.leave_out(tool, kind)
    return names


def _add_tool(tools: Toolset, tool: Fields, kind: str, namespace: str, preface: list[str]) -> str:
    name = TOOL_SEARCH if kind == TOOL_SEARCH else tool.require("name", str)
    declared = Tool(name, namespace, kind)
    paragraphs = [preface.pop() if tools.is_first_in_namespace(declared) and preface else None]
    paragraphs.append(tool.take("description", str))
    schema = tool.take("parameters", dict) or _NO_PARAMETERS
    if kind == "custom":
        schema = _FREE_TEXT
        paragraphs += [_FREE_TEXT_NOTE, _grammar_note(tool.child("format"))]
    tool.choice_or_ignore("allowed_callers", ["direct"])
    description = "\n\n".join(filter(None, paragraphs)) or None
    strict, deferred = tool.take("strict", bool), tool.take("defer_loading", bool)
    return tools.add(declared, description, schema, strict, deferred)


def _grammar_note(format: Fields) -> str:
    note = ""
    if format.choice_or_ignore("type", "text", "grammar") == "grammar":
        syntax, definition = format.require("syntax", str), format.require("definition", str)
        note = f"That text must match this {syntax} grammar:\n{definition}"
    format.close()
    return note


def tool_fields(tools: Toolset, body: Fields) -> Object:
    """Read `tool_choice` and `parallel_tool_calls`, and return the chat's tool fields."""
    choice = body.take("tool_choice", str, dict)
    if isinstance(choice, dict):
        wanted = Fields(choice, "tool_choice", body)
        kind = wanted.require("type", str)
        if kind == "allowed_tools":
            choice = wanted.choice("mode", "auto", "required")
            tools.restrict(_allowed_names(tools, wanted))
        elif kind in ("function", "custom"):
            choice = forced_call(called_name(tools, wanted))
        else:
            raise Untranslatable("tool_choice.type", kind)
        wanted.close()
    elif choice not in (None, "auto", "none", "required"):
        raise body.type_error("tool_choice", "auto, none, required or an object")
    return tools.chat_fields(choice, body.take("parallel_tool_calls", bool))


def _allowed_names(tools: Toolset, choice: Fields) -> set[str]:
    names, namespaces = set(), set()
    for tool in choice.each("tools", choice.require("tools", list)):
        kind = tool.require("type", str)
        if kind in ("function", "custom"):
            names.add(called_name(tools, tool))
        elif kind == "namespace":
            namespaces.add(tool.require("name", str))
        elif kind == TOOL_SEARCH:
            names.add(tools.chat_name(TOOL_SEARCH))
        else:
            tools.leave_out(tool, kind)
    return names | {name for name, x in tools.by_called_name().items() if x.namespace in namespaces}


def called_name(tools: Toolset, call: Fields) -> str:
    """Take `name` and `namespace`, and return that tool's chat name."""
    return tools.chat_name(call.require("name", str), call.take("namespace", str) or "")


def custom_arguments(text: str) -> str:
    """Return the function arguments that stand for a custom tool's input."""
    return dump({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """Return a custom tool's input. The model may have renamed the parameter, or left it out."""
    try:
        # Not strict, because models write multi-line input with unescaped newlines.
        value = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments
    if type(value) is dict and ("input" in value or len(value) <= 1):
        value = value.get("input", next(iter(value.values()), ""))
    return value.encode(errors="replace").decode() if type(value) is str else arguments
