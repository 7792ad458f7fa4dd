"""Renders a chat request into prompt text with the model's chat template."""

import secrets

from data_plane.codec.jsontext import Object, load_field
from data_plane.codec.outputs import REASONING_KEYS
from data_plane.contract.calls import read_calls
from data_plane.contract.failure import Failure
from data_plane.embedded.agent import AgentOptions
from data_plane.embedded.model import Model
from data_plane.embedded.parameters import refuse_extras, unsupported
from data_plane.embedded.tools import inline_tools
from tokenplane.v1.request_pb2 import ChatRequest, Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_END_SENTINEL = secrets.token_hex(8)


def render_chat(chat: ChatRequest, options: AgentOptions, model: Model) -> str:
    """Render a non-empty chat. Raises Failure for messages that the engine does not support."""
    messages, tools = [_message(*numbered) for numbered in enumerate(chat.messages)], options.tools
    if options.continues:
        if messages[-1]["role"] != "assistant":
            raise unsupported("continue_final_message")
        messages[-1]["content"] += _END_SENTINEL
    if not model.template_supports_tools:
        messages, tools = inline_tools(messages, tools), []
    text = model.template.render(messages, tools, options.template_arguments)
    return text.partition(_END_SENTINEL)[0]


def _message(number: int, message: Message) -> Object:
    where = f"messages[{number}]."
    extras = refuse_extras(message.extra_json, where, REASONING_KEYS)
    if message.role not in _ROLES:
        raise Failure.invalid(f"{where}role must be one of {', '.join(_ROLES)}", f"{where}role")
    for at, part in enumerate(message.parts):
        if part.type != "text":
            raise unsupported(f"{where}content[{at}].type")
        refuse_extras(part.extra_json, f"{where}content[{at}].")
    optional = {
        "name": message.name,
        "reasoning_content": next(filter(None, map(extras.get, REASONING_KEYS)), ""),
        "tool_calls": _calls(message, f"{where}tool_calls"),
        "tool_call_id": message.tool_call_id,
    }
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.content + "\n".join(part.text for part in message.parts),
    }
    return turn | {key: value for key, value in optional.items() if value}


def _calls(message: Message, path: str) -> list[Object]:
    """Convert a message's tool calls for the chat template.

    Templates expect the arguments as an object. The arguments of a truncated call stay a string.
    """
    try:
        calls = read_calls(message.tool_calls_json)
        if not all(call.name for call in calls):
            raise ValueError
    except ValueError:
        raise Failure.invalid(f"{path} must be calls with a name and arguments", path) from None
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": load_field(call.arguments, path) if call.is_whole else call.arguments,
            },
        }
        for call in calls
    ]
