"""Collects a request's tools as chat function tools, and maps the model's calls back to them.

Chat has one flat list of functions. A tool in a namespace is named `namespace__name` there. Tools
are listed in the order in which they were declared, with deferred tools last, so that loading a
tool changes nothing in the prompt before the end of the list.
"""

import hashlib
import re
from typing import NamedTuple

from data_plane.apis.translation.reading import Fields, ReaderState, Untranslatable, without_none
from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure

# The limits on a function name in OpenAI's chat API, which some tokenizers enforce.
_MAX_NAME_LENGTH = 64
_INVALID_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
# An alias repeats the namespace for each of its tools, for as long as the answer lasts.
_MAX_ALIASED_NAMESPACE = 128
_DEFAULT_NAMESPACES = ("", "functions")


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    #: The tool's type in the Responses API: "function", "custom" or "tool_search".
    kind: str = "function"


class Toolset(ReaderState):
    def __init__(self) -> None:
        self._chat_names: dict[tuple[str, str], str] = {}
        self._tools: dict[str, Tool] = {}
        self._functions: dict[str, Object] = {}
        self._first_in_namespace: dict[str, str] = {}
        self._deferred: set[str] = set()
        #: The path and type of the first built-in tool.
        self._built_in: tuple[str, str] | None = None
        self._built_in_names: set[str] = set()

    def add(
        self, tool: Tool, description: str | None, schema: Object, strict: object, deferred: object
    ) -> str:
        """Declare a tool and return its chat name. A redeclared tool keeps its position."""
        name = self.chat_name(tool.name, tool.namespace)
        if deferred and name not in self._functions:
            self._deferred.add(name)
        self._chat_names[tool.namespace, tool.name], self._tools[name] = name, tool
        self._functions[name] = without_none(
            name=name, description=description, parameters=schema, strict=strict or None
        )
        return name

    def is_first_in_namespace(self, tool: Tool) -> bool:
        return self._first_in_namespace.setdefault(tool.namespace, tool.name) == tool.name

    def leave_out(self, tool: Fields, kind: str) -> None:
        """Drop a built-in tool, which only its vendor's server can run or describe."""
        self._built_in = self._built_in or (tool.path_of("type"), kind)
        self._built_in_names.add(str(tool.take("name")))
        tool.discard(kind)

    def chat_name(self, name: str, namespace: str = "") -> str:
        """Return the function name under which the model sees a tool."""
        if (known := self._chat_names.get((namespace, name))) is not None:
            return known
        if namespace in _DEFAULT_NAMESPACES:
            flat, fits = name, True
        else:
            whole = f"{namespace.rstrip('_')}__{name}"
            flat = _INVALID_IN_NAME.sub("_", whole[-_MAX_NAME_LENGTH:])
            fits = len(whole) <= _MAX_NAME_LENGTH
        if fits and flat not in self._tools:
            return flat
        digest = hashlib.sha256(f"{namespace}\0{name}".encode()).hexdigest()[:8]
        return f"{flat[len(digest) + 1 - _MAX_NAME_LENGTH :]}_{digest}"

    def by_called_name(self) -> dict[str, Tool]:
        """Map the names that the model may call to their tools.

        A client's instructions use a tool's own name, so that is accepted where it is unambiguous.
        """
        aliases: dict[str, Tool | None] = {}
        for tool in self._tools.values():
            if tool.namespace:
                is_short = len(tool.namespace) <= _MAX_ALIASED_NAMESPACE
                qualified = [f"{tool.namespace}.{tool.name}"] if is_short else []
                for alias in (tool.name, *qualified):
                    aliases[alias] = None if alias in aliases else tool
        return {alias: tool for alias, tool in aliases.items() if tool} | self._tools

    def restrict(self, names: set[str]) -> None:
        self._functions = {name: each for name, each in self._functions.items() if name in names}

    def chat_fields(self, choice: str | Object | None, parallel: bool | None) -> Object:
        """Return the chat's tool fields. Engines refuse `tool_choice` without tools."""
        forced = choice["function"]["name"] if isinstance(choice, dict) else None
        if forced is not None and forced not in self._functions:
            if forced in self._built_in_names:
                raise Untranslatable("tool_choice.name", forced)
            raise Failure.invalid("tool_choice names a tool that is not among tools", "tool_choice")
        if self._functions:
            names = sorted(self._functions, key=self._deferred.__contains__)
            tools = [{"type": "function", "function": self._functions[name]} for name in names]
            return without_none(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)
        if self._built_in is not None and choice != "none":
            raise Untranslatable(*self._built_in)
        if choice == "required":
            message = "tool_choice asks for a call, but there are no tools"
            raise Failure.invalid(message, "tool_choice")
        return {}


def forced_call(name: str) -> Object:
    """Return the chat's `tool_choice` that forces a call of this function."""
    return {"type": "function", "function": {"name": name}}


def loaded_note(names: list[str]) -> str:
    """Return the text that tells the model which tools a search or the client has loaded."""
    return f"These tools can now be called: {', '.join(names)}" if names else "No tools were found."
