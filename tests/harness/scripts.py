"""What the scripted model says to agents, and the tools and the schema that go with it."""

import itertools
import json


def _tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def _call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _thinking(reasoning, rest, whitespace="\n\n"):
    return f"<think>\n{reasoning}\n</think>{whitespace}{rest}"


TOOLS = [
    _tool("air", city={"type": "string"}),
    _tool("time", zone={"type": "integer"}),
    _tool("go", city={"type": "string"}),
]
CALLS = [("air", {"city": "Oslo"}), ("time", {"zone": 12})]
_BOTH_CALLS = "\n".join(_call(*call) for call in CALLS)

#: Reasoning, text and two calls. Once `time` has given NOON, more reasoning and the last words.
PLAN, PLAN_REASONING, PLAN_TEXT = "Plan", "Two things: é.\n\nI need both.", "Let me look."
NOON, LAST_WORDS = "noon", "It is cold, and it is noon."
#: Reasoning, and then at once a call.
ACT = "Act"
#: Reasoning, and then text.
TALK, TALK_REASONING, TALK_TEXT = "Talk", "Be short, I think.", "One, two, and then three."
#: Reasoning, and then JSON under SCHEMA.
FILL = "Fill"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "tree": {"$ref": "#/$defs/node"},
        "kind": {"enum": ["old", "new"]},
    },
    "required": ["name", "tree", "kind"],
    "additionalProperties": False,
    "$defs": {
        "node": {
            "type": "object",
            "properties": {
                "age": {"type": "integer", "minimum": 1, "maximum": 500},
                "parts": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
            },
            "required": ["age", "parts"],
            "additionalProperties": False,
        }
    },
}
FILLED = {
    "name": 'An "oak"',
    "tree": {"age": 120, "parts": [{"age": 7, "parts": []}]},
    "kind": "old",
}
#: Reasoning, text and a call, each with a choice of words that sampling makes.
GUESS = "Guess"
GUESSES = [
    (f"I pick {first} or {second}.", f"So it is {third}, I say.", {"city": city})
    for first, second, third, city in itertools.product(
        ("red", "blue"), ("up", "down"), ("day", "night"), ("Rome", "Paris")
    )
]

SCRIPTS = [
    (PLAN, _thinking(PLAN_REASONING, f"{PLAN_TEXT}\n{_BOTH_CALLS}")),
    (NOON, _thinking("Now I know.", LAST_WORDS)),
    (ACT, _thinking("No words now.", _call("time", {"zone": 12}))),
    (TALK, _thinking(TALK_REASONING, TALK_TEXT)),
    (FILL, _thinking("Keep to the form.", json.dumps(FILLED))),
    # Some engines' grammars allow no whitespace after the reasoning.
    (ACT, _thinking("No words now.", _call("time", {"zone": 12}), whitespace="")),
    (FILL, _thinking("Keep to the form.", json.dumps(FILLED), whitespace="")),
    # SGLang's grammar of a forced call lacks two spaces.
    (
        ACT,
        _thinking(
            "No words now.", _call("time", {"zone": 12}).replace(": ", ":", 2), whitespace=""
        ),
    ),
    *((GUESS, _thinking(why, f"{text}\n{_call('go', city)}")) for why, text, city in GUESSES),
]
