"""Requests like a coding agent's: about 100 KB, in 61 messages and 10 tools.

A conversation is a system prompt and a task, then turns of a tool call and its result, and at the
end the user's next words. The results are source code, so they are full of JSON's escapes.
"""

import itertools
import secrets

import msgspec

from benchmarks.answers import Question

#: With the system prompt, the task and the last message, these make 61 messages.
TURNS = 29
#: A growing conversation runs from TURNS minus this many turns to TURNS plus this many.
_GROWTH = 8
_SYSTEM = "You are a coding agent. Read before you write, and run the tests when you are done. "
_CODE = 'def handle(event):\n    if event["kind"] == "tick":\n        return {"ok": [1, 2]}  # é\n'


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _tool(number: int, nonce: str) -> dict[str, object]:
    described = {"type": "string", "description": "What the tool is to work on, as a path. " * 2}
    properties = dict.fromkeys(("path", "pattern", "mode", "reason"), described)
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    description = f"{nonce} Reads or changes the files of the project. " * 4
    function = {"name": f"tool_{number}", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _turn(number: int) -> list[msgspec.Raw]:
    function = {"name": f"tool_{number % 10}", "arguments": f'{{"path": "src/{number}.py"}}'}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    said = "I will look at the next file, to see how the events are handled there."
    return [
        _encoded({"role": "assistant", "content": said, "tool_calls": [call]}),
        _encoded({"role": "tool", "tool_call_id": call["id"], "content": _CODE * 28}),
    ]


class Agents:
    def __init__(self, count: int, tokens: int, stream: bool, turns: int = TURNS) -> None:
        self._tokens, self._stream, self._length = tokens, stream, turns
        self._turns = [message for number in range(turns + _GROWTH) for message in _turn(number)]
        self._tools = [_encoded(_tool(number, "")) for number in range(10)]
        #: For each agent, the nonce that makes its conversation unique, and its number of turns.
        self._conversations = [("", turns + _GROWTH)] * count
        self._order = itertools.cycle(range(count))

    def newcomer(self) -> Question:
        """A conversation that shares no prefix with any other, not even its tools."""
        nonce = secrets.token_hex(8)
        return self._question(nonce, self._length, [_encoded(_tool(0, nonce)), *self._tools[1:]])

    def next_turn(self) -> Question:
        """One agent's conversation, a turn longer. At its full length the agent begins another."""
        agent = next(self._order)
        nonce, turns = self._conversations[agent]
        if turns == self._length + _GROWTH:
            nonce, turns = secrets.token_hex(8), self._length - _GROWTH - 1
        self._conversations[agent] = nonce, turns + 1
        return self._question(nonce, turns + 1, self._tools)

    def _question(self, nonce: str, turns: int, tools: list[msgspec.Raw]) -> Question:
        opening = [
            {"role": "system", "content": f"Session {nonce}. {_SYSTEM * 90}"},
            {"role": "user", "content": f"Find out why the events of {nonce} are lost."},
        ]
        earlier = [*opening, *self._turns[: 2 * turns]]
        return Question(f"Go on with {nonce}.", self._tokens, self._stream, earlier, tools)
