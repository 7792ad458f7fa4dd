"""Shortens a translated chat, so that a conversation that overflows the context can be summarized.

The longest texts lose their middle first, since those are usually tool results. If that is not
enough, the oldest turns are dropped. The system message, the first user message and the latest turn
always stay, and the roles still alternate as in `conversation.py`.
"""

from bisect import bisect_right
from collections.abc import Iterator

from data_plane.codec.jsontext import Object, dump

OMITTED = "\n[... omitted to fit the context ...]\n"
# No text is cut below this length, which leaves the request for the summary whole.
_MIN_CHARACTERS = 1000
# The approximate size of a message's markup in the prompt.
_MESSAGE_CHARACTERS = 30


def shortened(messages: list[Object], share: float) -> list[Object]:
    """Return the chat without images, and with about `share` of the text of its turns."""
    start = 1 if messages[0]["role"] == "system" else 0
    turns = [message | {"content": _text_of(message["content"])} for message in messages[start:]]
    lengths = [list(_lengths_in(message)) for message in turns]
    every = [length for each in lengths for length in each]
    budget = share * sum(every)
    limits = range(_MIN_CHARACTERS + 1, max(every))
    limit = _MIN_CHARACTERS + bisect_right(
        limits, budget, key=lambda most: sum(min(length, most) for length in every)
    )
    sizes = [sum(min(length, limit) for length in each) for each in lengths]
    excess, first_kept = sum(sizes) - budget, 1
    for index in range(2, len(turns)):
        if excess > 0 and turns[index]["role"] == "assistant":
            excess -= sum(sizes[first_kept:index])
            first_kept = index
    opening, *rest = (_clipped(message, limit) for message in (turns[0], *turns[first_kept:]))
    if first_kept > 1:
        opening["content"] += OMITTED
    return [*messages[:start], opening, *rest]


def _text_of(content: str | list[Object]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", OMITTED) for part in content)


def _lengths_in(message: Object) -> Iterator[int]:
    yield from (_MESSAGE_CHARACTERS, len(message["content"]))
    yield len(message.get("reasoning_content", ""))
    for call in message.get("tool_calls", ()):
        yield len(call["function"]["arguments"])


def _clipped(message: Object, limit: int) -> Object:
    texts = [key for key in ("content", "reasoning_content") if key in message]
    clipped = message | {key: _clip(message[key], limit) for key in texts}
    if calls := message.get("tool_calls"):
        clipped["tool_calls"] = [_clipped_call(call, limit) for call in calls]
    return clipped


def _clipped_call(call: Object, limit: int) -> Object:
    """Engines parse a call's arguments, so what is left of them is wrapped in an object."""
    if len(arguments := call["function"]["arguments"]) <= limit:
        return call
    wrapped = dump({"shortened": _clip(arguments, limit)}).decode()
    return call | {"function": call["function"] | {"arguments": wrapped}}


def _clip(text: str, limit: int) -> str:
    half = (limit - len(OMITTED)) // 2
    return text if len(text) <= limit else text[:half] + OMITTED + text[-half:]
