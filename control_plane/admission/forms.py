"""The few operations that depend on a request's form and are needed after admission."""

import msgspec

from data_plane.codec.messages import type_messages
from data_plane.contract.requests import forces_a_call
from tokenplane.v1.profile_pb2 import Abilities
from tokenplane.v1.request_pb2 import Request

_GENAI_OPERATIONS = {
    **dict.fromkeys(("chat", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("completion", "/generate"), "text_completion"),
    **dict.fromkeys(("embedding", "/v1/embeddings"), "embeddings"),
}


class _ToolOptions(msgspec.Struct):
    parallel_tool_calls: object = None


def drop_routing_prompt(request: Request) -> None:
    """Free the copy of the prompt that an opaque body carries only for hashing."""
    if request.HasField("json_messages"):
        request.json_messages.ClearField("prompt")
    elif request.HasField("relay"):
        request.relay.ClearField("prompt")


def convert_for(request: Request, abilities: Abilities) -> None:
    """Convert the request in place to a form that an engine reads. Raises Failure if it cannot."""
    if request.HasField("json_messages") and not abilities.reads_json_messages:
        type_messages(request)


def genai_operation_of(request: Request) -> str:
    """OpenTelemetry's `gen_ai.operation.name`. Routes without a conventional name are "relay"."""
    return _GENAI_OPERATIONS.get(request.relay.path or request.WhichOneof("body") or "", "relay")


def limits_tool_calls(request: Request) -> bool:
    """Whether the request requires a tool call, or allows at most one."""
    extras = request.chat.extra_json
    if "parallel_tool_calls" not in extras:
        return forces_a_call(request)
    try:
        options = msgspec.json.decode(extras, type=_ToolOptions)
    except (msgspec.DecodeError, RecursionError):
        return True
    return options.parallel_tool_calls is False or forces_a_call(request)
