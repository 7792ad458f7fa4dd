"""How a model writes reasoning and tool calls, as its engine's chat template shows it.

An engine's parsers take the markers out of an answer, and to continue it they must be put back. So
a short conversation is rendered, whose answer has a mark for its reasoning and one for its text.
What stands around the marks is the markup. To find where the last tool call ends, it is rendered
again with one call more, and the two are compared.
"""

import secrets
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.contract.calls import Function, ToolCall
from data_plane.sidecar.dialects.openai import Dialect

_REASONING, _TEXT = f"R{secrets.token_hex(4)}", f"T{secrets.token_hex(4)}"
_QUESTION = {"role": "user", "content": "Well?"}
# Many templates drop all reasoning. Their models write it between these, if they have the tokens.
_USUAL_OPENING, _USUAL_CLOSING = "<think>", "</think>"


class Markup(NamedTuple):
    #: What stands before the reasoning and after it. `closing` is empty if that is not known.
    opening: str = ""
    closing: str = ""
    #: The calls that were asked about, as they follow a text. Empty if that is not known, or if a
    #: further call would not begin as the first does, so that a parser could not start there.
    calls: str = ""


async def markup_of(dialect: Dialect, body: Object, calls: Sequence[ToolCall]) -> Markup:
    """`body` gives the model, the tools and the template's arguments."""
    model, left_open = body.get("model", ""), ("continue_final_message", "add_generation_prompt")
    body = {key: value for key, value in body.items() if key not in left_open}

    async def text_of(ids: list[int]) -> str:
        return (await dialect.detokenize(model, ids) or "") if ids else ""

    prompt = await text_of(await dialect.chat_ids(body | {"messages": [_QUESTION]}))
    ids = await dialect.chat_ids(body | {"messages": _conversation(calls)})
    further = ""
    if calls:
        longer = await dialect.chat_ids(body | {"messages": _conversation([*calls, calls[0]])})
        shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(ids, longer)))  # noqa: B905
        ids, further = ids[:shared], await text_of(longer[shared:])
    before, found, after = (await text_of(ids)).partition(_TEXT)
    if not (prompt and found):
        return Markup()

    opening, found, closing = before.removeprefix(prompt).partition(_REASONING)
    if not (found and before.startswith(prompt)):
        opening = "" if prompt.rstrip().endswith(_USUAL_OPENING) else f"{_USUAL_OPENING}\n"
        is_usual = len(await dialect.tokenize(model, _USUAL_CLOSING)) == 1
        closing = f"\n{_USUAL_CLOSING}\n\n" if is_usual else ""
    start, found, _ = after.lstrip().partition(calls[0].name) if calls else ("", "", "")
    stands_alone = found and start and further.lstrip().startswith(start)
    return Markup(opening, closing, after if stands_alone else "")


async def calls_stand_alone(dialect: Dialect, model: str) -> bool:
    """Whether the model writes each tool call so that an answer can go on after any of them."""
    function = {"name": "probe", "description": "", "parameters": {"type": "object"}}
    body = {"model": model, "tools": [{"type": "function", "function": function}]}
    call = ToolCall(function=Function("probe", '{"key": 1}'))
    return bool((await markup_of(dialect, body, [call])).calls)


def _conversation(calls: Sequence[ToolCall]) -> list[Object]:
    answer: Object = {"role": "assistant", "content": _TEXT, "reasoning_content": _REASONING}
    ids = [f"call{number:05}" for number in range(len(calls))]  # Mistral wants nine characters.
    if calls:
        answer["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for id, x in zip(ids, calls, strict=True)
        ]
    return [
        _QUESTION,
        answer,
        *({"role": "tool", "tool_call_id": id, "content": "0"} for id in ids),
    ]
