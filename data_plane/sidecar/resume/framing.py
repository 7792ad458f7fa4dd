"""The exact text that a model writes around its reasoning and tool calls.

An engine's parsers remove the markers from an answer, and to continue it they must be put back with
their whitespace. So the engine's chat template renders a short conversation, whose answer has a
placeholder for its reasoning and one for its text. What surrounds the placeholders is the framing.
To find where the last tool call ends, the conversation is rendered again with one more call, and
the two renderings are compared.
"""

import secrets
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.contract.calls import ToolCall
from data_plane.sidecar.parts.markups import Markup
from data_plane.sidecar.parts.tokenizer import Tokenizer

REASONING, TEXT = f"R{secrets.token_hex(4)}", f"T{secrets.token_hex(4)}"
QUESTION = {"role": "user", "content": "Well?"}


class Framing(NamedTuple):
    #: What the model writes before and after its reasoning. `closing` is empty if it is unknown.
    opening: str = ""
    closing: str = ""
    #: The given tool calls, as rendered after a text. Empty if that is unknown, or if a second call
    #: would not begin like the first, since a parser could not start there.
    calls: str = ""


async def framing_of(
    tokenizer: Tokenizer, markup: Markup, body: Object, calls: Sequence[ToolCall]
) -> Framing:
    """`body` supplies the model, the tools and the template's arguments."""
    model, left_open = body.get("model", ""), ("continue_final_message", "add_generation_prompt")
    body = {key: value for key, value in body.items() if key not in left_open}
    prompt = await render(tokenizer, body, [QUESTION])
    ids = await tokenizer.chat_ids(body | {"messages": conversation(calls)})
    further = ""
    if calls:
        longer = await tokenizer.chat_ids(body | {"messages": conversation([*calls, calls[0]])})
        shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(ids, longer)))  # noqa: B905
        ids, further = ids[:shared], await _text_of(tokenizer, model, longer[shared:])
    before, _, after = (await _text_of(tokenizer, model, ids)).partition(TEXT)
    start, found, _ = after.lstrip().partition(calls[0].name) if calls else ("", "", "")
    stands_alone = found and start and further.lstrip().startswith(start)
    return Framing(*_around_reasoning(markup, prompt, before), after if stands_alone else "")


def _around_reasoning(markup: Markup, prompt: str, rendered: str) -> tuple[str, str]:
    """Many templates drop reasoning, and then the markup's usual framing applies."""
    usual_opening, usual_closing = markup.reasoning
    opening, found, closing = rendered.removeprefix(prompt).partition(REASONING)
    if found and rendered.startswith(prompt):
        if closing.strip() == usual_closing.strip():
            return opening, closing
        # Gemma 4's template writes the calls between the reasoning and the text.
        if not closing.strip().startswith(usual_closing.strip()):
            return "", ""
    if prompt.rstrip().endswith(usual_closing.strip()):  # The prompt turns reasoning off.
        return "", ""
    return "" if prompt.rstrip().endswith(usual_opening.strip()) else usual_opening, usual_closing


async def render(tokenizer: Tokenizer, body: Object, messages: list[Object]) -> str:
    """The prompt that the engine renders from these messages. Empty if it is unknown."""
    ids = await tokenizer.chat_ids(body | {"messages": messages})
    return await _text_of(tokenizer, body.get("model", ""), ids)


def conversation(calls: Sequence[ToolCall]) -> list[Object]:
    """A question, an answer with both placeholders and these calls, and the calls' results."""
    answer: Object = {"role": "assistant", "content": TEXT, "reasoning_content": REASONING}
    ids = [f"call{number:05}" for number in range(len(calls))]  # Mistral wants nine characters.
    if calls:
        answer["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": x.name, "arguments": x.arguments}}
            for id, x in zip(ids, calls, strict=True)
        ]
    return [QUESTION, answer, *({"role": "tool", "tool_call_id": id, "content": "0"} for id in ids)]


async def _text_of(tokenizer: Tokenizer, model: str, ids: list[int]) -> str:
    return (await tokenizer.detokenize(model, ids) or "") if ids else ""
