"""Translates the tools of Anthropic's Messages API into chat function tools."""

from data_plane.apis.translation.reading import Fields, Untranslatable
from data_plane.apis.translation.tools import Tool, Toolset, forced_call
from data_plane.codec.jsontext import Object, dump


class MessagesToolset(Toolset):
    def __init__(self) -> None:
        super().__init__()
        #: Whether a tool asks for its arguments to be streamed as they are generated.
        self.is_eager = False

    def read(self, tool: Fields) -> str | None:
        """Declare a tool and return its name, or None for a built-in tool."""
        if (kind := tool.take("type", str)) not in (None, "custom"):
            self.leave_out(tool, kind)
            return None
        tool.choice_or_ignore("allowed_callers", ["direct"])
        self.is_eager |= bool(tool.take("eager_input_streaming", bool))
        name, description = tool.require("name", str), tool.take("description", str)
        if examples := tool.take("input_examples", list):
            description = f"{description or ''}\nExamples of its input: {dump(examples).decode()}"
        schema, strict = tool.require("input_schema", dict), tool.take("strict", bool)
        return self.add(Tool(name), description, schema, strict, tool.take("defer_loading", bool))

    def read_choice(self, body: Fields) -> Object:
        """Read `tool_choice`, and return the chat's tool fields."""
        choice: str | Object | None = None
        parallel = None
        if wanted := body.child("tool_choice"):
            choice = wanted.choice("type", "auto", "any", "tool", "none")
            if choice == "tool":
                choice = forced_call(wanted.require("name", str))
            parallel = False if wanted.take("disable_parallel_tool_use", bool) else None
            wanted.close()
        fields = self.chat_fields("required" if choice == "any" else choice, parallel)
        if not fields and choice != "none" and body.take("mcp_servers"):
            raise Untranslatable("mcp_servers")  # They are the request's only tools.
        return fields
