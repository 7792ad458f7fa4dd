"""Deltas: the low-overhead representation of a streamed token.

A delta is a piece of choice 0, passed as four plain values: text, token id, kind and timestamp.
Each hop forwards them without building a protobuf message. Everything else, such as other choices,
logprobs or a finish reason, is sent as an `Output`.
"""

import msgspec

from tokenplane.v1.output_pb2 import Choice, Output

NO_TOKEN = -1
TEXT, REASONING = 0, 1
# The kind for tool call 0's arguments. Call N has the kind TOOL_ARGUMENTS + N.
TOOL_ARGUMENTS = 2


def as_choice(text: str, token_ids: list[int], kind: int, index: int = 0) -> Choice:
    choice = Choice(index=index, token_ids=token_ids)
    if kind == TEXT:
        choice.text = text
    elif kind == REASONING:
        choice.reasoning_content = text
    else:
        piece = {"index": kind - TOOL_ARGUMENTS, "function": {"arguments": text}}
        choice.tool_calls_json = msgspec.json.encode([piece]).decode()
    return choice


def as_output(text: str, token_id: int, kind: int, index: int = 0) -> Output:
    """Convert a delta to an `Output`, for a peer that does not accept it as a delta."""
    token_ids = [] if token_id == NO_TOKEN else [token_id]
    return Output(choices=[as_choice(text, token_ids, kind, index)])


def is_opening(output: Output) -> bool:
    """Whether `output` opens a stream without a token. Some engines send that before prefill."""
    if len(output.choices) != 1:
        return output.opening
    choice = output.choices[0]
    return bool(choice.role) and not (
        choice.finish_reason
        or choice.text
        or choice.token_ids
        or choice.reasoning_content
        or choice.tool_calls_json
    )
