"""Detects a model's tool call format, with a prompt-based fallback for models that have none.

To detect the format, the chat template is rendered with a probe call. The text around the probe's
name and arguments is the format. If the template does not support tools, the definitions go into
the system message, and calls and results are written into the message text in Hermes format.
"""

import json
import re
from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.embedded.template import ChatTemplate

_NAME, _ARGUMENTS = "probe_name", {"probe_key": 1}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_INSTRUCTIONS = """You can call these tools:
{tools}

Call a tool when it helps, and answer briefly from its result."""
# Few-shot examples, which a small model follows better than instructions. Each has a question, a
# call, its result and the answer. The grammar prevents calls to these example tools.
_EXAMPLES = (
    (
        "How tall is Mount Kenya?",
        ("look_up", {"query": "height of Mount Kenya"}),
        "5199 m",
        "Mount Kenya is 5199 m tall.",
    ),
    ("What time is it in Lima?", ("clock", {"place": "Lima"}), "14:05", "It is 14:05 in Lima."),
)
_RESULT = "Result: "


class CallFormat(NamedTuple):
    """A call is `opening`, the name, `middle`, the arguments as JSON, and `closing`."""

    opening: str
    middle: str
    closing: str
    # The text between two calls, or None if the model makes only one call per turn.
    separator: str | None

    @property
    def tag(self) -> str:
        """The tag that starts a call. Without a tag, a call is recognized only at the start."""
        return found[0] if (found := _TAG.match(self.opening)) else ""

    def write(self, name: str, arguments: object) -> str:
        written = json.dumps(arguments, ensure_ascii=False)
        return f"{self.opening}{name}{self.middle}{written}{self.closing}"


# One call per turn. If several are allowed, an untrained model repeats its call forever.
HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", None)


def format_of(template: ChatTemplate, end_markers: list[str]) -> CallFormat | None:
    """Detect the template's tool call format, or return None if it does not support tools.

    `end_markers` are the strings that end an assistant turn.
    """
    if (one := _rendered_calls(template, 1, end_markers)) is None:
        return None
    opening, _, rest = one.partition(_NAME)
    middle, found, closing = rest.partition(json.dumps(_ARGUMENTS))
    if not (opening and middle and found):
        return None
    two = _rendered_calls(template, 2, end_markers) or ""
    repeats = len(two) >= 2 * len(one) and two.startswith(one) and two.endswith(one)
    return CallFormat(opening, middle, closing, two[len(one) : -len(one)] if repeats else None)


def _rendered_calls(template: ChatTemplate, count: int, end_markers: list[str]) -> str | None:
    function = {
        "name": _NAME,
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }
    tools: list[Object] = [{"type": "function", "function": function}]
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": _NAME, "arguments": _ARGUMENTS},
    }
    question: Object = {"role": "user", "content": "Well?"}
    answer = {"role": "assistant", "content": "", "tool_calls": [call] * count}
    result = {"role": "tool", "tool_call_id": "call00001", "content": "0"}
    try:
        prompt = template.render([question], tools)
        whole = template.render([question, answer, result], tools)
    except Failure:
        return None
    if _NAME not in prompt or not whole.startswith(prompt):
        return None
    turn = whole[len(prompt) :]
    ends = [at for marker in end_markers if (at := turn.find(marker)) >= 0]
    return turn[: min(ends)].strip() if ends else None


def inline_tools(messages: list[Object], tools: list[Object]) -> list[Object]:
    """Rewrite tools, calls and results as plain messages, for a template without tool support."""
    turns: list[Object] = []
    has_tools = bool(tools) or any("tool_calls" in message for message in messages)
    for message in messages:
        calls = [HERMES.write(**call["function"]) for call in message.get("tool_calls", ())]
        if message["role"] == "tool" and has_tools:
            turns.append({"role": "user", "content": _RESULT + message["content"]})
        elif calls:
            texts = filter(None, (message["content"], *calls))
            turns.append({"role": message["role"], "content": "\n".join(texts)})
        else:
            turns.append(message)
    if not tools:
        return turns
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    own = (
        turns.pop(0)["content"] if turns[0]["role"] == "system" else "You are a helpful assistant."
    )
    opening = [{"role": "system", "content": f"{own} {_INSTRUCTIONS.format(tools=listed)}"}]
    for question, call, result, answer in _EXAMPLES:
        words = (question, HERMES.write(*call), _RESULT + result, answer)
        roles = ("user", "assistant") * 2
        opening += ({"role": role, "content": x} for role, x in zip(roles, words, strict=True))
    return [*opening, *turns]
