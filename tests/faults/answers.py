"""The answers of the simulation. Each token says where it belongs, so that any slip shows."""

import json
import re
from random import Random
from typing import NamedTuple

from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS


class Token(NamedTuple):
    kind: int
    text: str
    #: Whether it opens a tool call, and has its name for a text.
    is_name: bool = False


def answer(request, version, choice, take):
    """With tools it has reasoning, text and calls, any of which may be missing.

    A sampled answer is another `take` each time that it is begun.
    """
    length, name = request.chat.sampling.max_tokens, request.request_id
    words = [f"<{name} {version} {choice} {position} take {take}>" for position in range(length)]
    if not request.chat.tools_json:
        return [Token(TEXT, word) for word in words]
    rng, tokens = Random(name), []
    for kind in (REASONING, TEXT):
        tokens += [Token(kind, words.pop()) for _ in range(rng.randint(0, len(words) // 2))]
    for number, word in enumerate(words[:3]):
        kind = TOOL_ARGUMENTS + number
        tokens += [Token(kind, word, True), *(Token(kind, x) for x in ('{"a": "', word, '"}'))]
    return tokens


def take_in(text):
    return int(found[1]) if (found := re.search(r"take (\d+)", text)) else None


def position_of(progress, tokens):
    """How many tokens a `Progress` covers."""
    calls = json.loads(progress.tool_calls_json or "[]")
    texts = [progress.reasoning, progress.text]
    texts += [call["function"]["name"] + call["function"]["arguments"] for call in calls]
    left, position = "".join(texts), 0
    while left:
        assert left.startswith(tokens[position].text), f"tokens: a resume has {left}"
        left, position = left[len(tokens[position].text) :], position + 1
    return position
