"""Parses a chat request's tools, response format and chat template arguments."""

import re
from dataclasses import dataclass, field
from typing import Any

from data_plane.codec.jsontext import Object, load_field
from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import ChatRequest

# Fields of `extra_json` that this module handles.
FIELDS = frozenset(
    (
        *("add_generation_prompt", "chat_template_kwargs", "continue_final_message"),
        *("parallel_tool_calls", "reasoning_effort"),
    )
)
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True, slots=True)
class AgentOptions:
    # The tools listed in the prompt, and the functions among them that the model may call.
    tools: list[Object] = field(default_factory=list)
    callable: list[Object] = field(default_factory=list)
    must_call: bool = False
    may_call_several: bool = True
    # The JSON schema that the answer's text must match, if any.
    schema: Object | None = None
    template_arguments: Object = field(default_factory=dict)
    # Whether to continue the last assistant message (`continue_final_message`).
    continues: bool = False

    @property
    def has_grammar(self) -> bool:
        return bool(self.callable) or self.schema is not None


def read_agent_options(chat: ChatRequest) -> AgentOptions:
    """Parse and validate the options. Raises a Failure that names the invalid field."""
    extras = _field(chat.extra_json, "extra_json", dict) or {}
    tools = _field(chat.tools_json, "tools", list) or []
    functions = [_function(tool, f"tools[{place}]") for place, tool in enumerate(tools)]
    choice = _field(chat.tool_choice_json, "tool_choice", object) or "auto"
    match choice:
        case "auto" | "required":
            pass
        case "none":
            tools, functions = [], []
        case {"type": "function", "function": {"name": name}}:
            functions = [each for each in functions if each["name"] == name]
        case _:
            raise _invalid_field("tool_choice", "auto, none, required or a function")
    if (must_call := choice not in ("auto", "none")) and not functions:
        raise _invalid_field("tool_choice", "a choice among the tools")
    schema = _schema(_field(chat.response_format_json, "response_format", dict))
    continues = extras.get("continue_final_message") is True
    if extras.get("add_generation_prompt") not in (None, not continues):
        raise _invalid_field("add_generation_prompt", "the opposite of continue_final_message")
    if continues and (must_call or schema is not None):
        raise _invalid_field(
            "continue_final_message", "off with a response_format or a forced call"
        )
    several = isinstance(choice, str) and extras.get("parallel_tool_calls") is not False
    return AgentOptions(tools, functions, must_call, several, schema, _arguments(extras), continues)


def _function(tool: Any, path: str) -> Object:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not _TOOL_NAME.fullmatch(name):
                raise _invalid_field(
                    f"{path}.function.name", "up to 128 letters, digits and _ - . : /"
                )
            if not isinstance(function.get("parameters") or {}, dict):
                raise _invalid_field(f"{path}.function.parameters", "a JSON schema")
            return dict(function)
    raise _invalid_field(path, "a function with a name")


def _schema(wanted: Object | None) -> Object | None:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise _invalid_field("response_format", "text, json_object, or json_schema with a schema")


def _arguments(extras: Object) -> Object:
    arguments, effort = extras.get("chat_template_kwargs") or {}, extras.get("reasoning_effort")
    if not isinstance(arguments, dict):
        raise _invalid_field("chat_template_kwargs", "an object")
    if effort is None:
        return arguments
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | arguments


def _field(text: str, name: str, kind: type) -> Any:
    value = load_field(text, name) if text else None
    if value is not None and not isinstance(value, kind):
        raise _invalid_field(name, "a list" if kind is list else "an object")
    return value


def _invalid_field(name: str, expected: str) -> Failure:
    return Failure.invalid(f"{name} must be {expected}", name)
