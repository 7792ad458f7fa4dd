"""Deltas: the cheap form in which a token travels.

A delta is a piece of choice 0, given as four plain values: its text, its token id, its kind and a
timestamp. Every hop passes those on without building a message. Whatever does not fit them, such
as another choice, logprobs or a finish reason, travels as an `Output`.
"""

import msgspec

from tokenplane.v1.output_pb2 import Choice, Output

NO_TOKEN = -1
TEXT, REASONING = 0, 1
#: The kind of the first tool call's arguments. Add a later call's index to it.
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
    """A delta for a peer that does not take it as one."""
    token_ids = [] if token_id == NO_TOKEN else [token_id]
    return Output(choices=[as_choice(text, token_ids, kind, index)])


def is_opening(output: Output) -> bool:
    """Whether it has no token. Some engines open a stream before they have computed the prompt."""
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
