"""Tool calls as encoded in `Choice.tool_calls_json` and `Progress.tool_calls_json`."""

import secrets
from collections.abc import Sequence

import msgspec


class Function(msgspec.Struct, omit_defaults=True):
    name: str | None = None
    arguments: str | None = None


class ToolCall(msgspec.Struct, omit_defaults=True):
    """A complete tool call or a streamed fragment. Calls in a unary answer have no index."""

    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: Function | None = None

    @property
    def name(self) -> str:
        return (self.function and self.function.name) or ""

    @property
    def arguments(self) -> str:
        return (self.function and self.function.arguments) or ""

    @property
    def number(self) -> int:
        return max(self.index or 0, 0)

    @property
    def is_whole(self) -> bool:
        """Whether the arguments are a complete JSON object."""
        try:
            _read_object(self.arguments)
        except (msgspec.DecodeError, RecursionError):
            return False
        return True


_read_calls = msgspec.json.Decoder(list[ToolCall] | None).decode
_read_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_calls(text: str) -> list[ToolCall]:
    """Parse a JSON list of tool calls. Raises ValueError if it is malformed."""
    try:
        return (_read_calls(text) or []) if text else []
    except (msgspec.DecodeError, RecursionError) as problem:
        raise ValueError(f"tool calls cannot be read: {problem}") from None


def write_calls(calls: Sequence[ToolCall]) -> str:
    return msgspec.json.encode(calls).decode() if calls else ""


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
