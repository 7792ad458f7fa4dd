"""The scripted model: it takes an agent through a list of steps, with one tool call in each.

Like a real model, it is a function of the conversation, so any engine gives the same answer. Each
answer ends with a marker such as `[step 3]`, and the highest marker in a conversation shows how far
the task is. A summary repeats that marker, so the task continues after a compaction.
"""

import json
import re
from typing import NamedTuple

FINAL_ANSWER = "The task is complete."
SUBTASK, SUBTASK_ANSWER = "Name the colour of the sky.", "The sky is azure."
#: In a step's arguments, this stands for the last UUID in the previous tool result.
LAST_UUID = "<last uuid>"
#: This stands for a number that grows, since OpenCode stops a model that repeats a call exactly.
TURN = "<turn>"
#: The first piece of the reasoning of a step in which the engine hangs until it is killed.
BEFORE_THE_KILL = "Interrupted"
_COMPACTED = "[compacted]"
_ASKS_FOR_A_SUMMARY = re.compile(r"(create|output|write only)\b.{0,40} summary", re.IGNORECASE)


class Step(NamedTuple):
    #: The end of the name of a tool that the agent offers.
    tool: str
    #: For a tool with one parameter, this may be just its value.
    arguments: dict | str
    #: "reasoning" or "call": where the first engine that writes this step hangs.
    hang_in: str = ""
    #: How long the call's arguments take to write.
    seconds: float = 0
    #: Whether the step is repeated until the agent has compacted the conversation.
    fills_context: bool = False


class Answer(NamedTuple):
    #: "step", "final", "subtask", "summary", "title" or "count".
    kind: str
    text: str
    step: Step | None = None
    tool: str = ""
    arguments: str = ""


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)


def has_image(chat):
    contents = (x["content"] for x in chat["messages"] if isinstance(x.get("content"), list))
    return any(part["type"] == "image_url" for content in contents for part in content)


def count_tokens(value):
    return len(json.dumps(value)) // 4 + 1


def answer_to(chat, steps):
    messages = chat["messages"]
    whole, last = "".join(map(text_of, messages)), text_of(messages[-1])
    done = max(map(int, re.findall(r"\[step (\d+)\]", whole)), default=0)
    if messages[-1]["role"] == "user" and _ASKS_FOR_A_SUMMARY.search(last):
        # Claude Code asks again if the tags are missing.
        return Answer("summary", f"<summary>We reached [step {done}] {_COMPACTED}</summary>")
    if not chat.get("tools"):
        return Answer("title", "A scripted task")
    if any(message["role"] == "user" and SUBTASK in text_of(message) for message in messages):
        return Answer("subtask", SUBTASK_ANSWER)
    if done and steps[done - 1].fills_context and _COMPACTED not in whole:
        done -= 1
    if done == len(steps):
        return Answer("final", FINAL_ANSWER)
    step = steps[done]
    offered = {tool["function"]["name"]: tool["function"] for tool in chat["tools"]}
    name = next((name for name in offered if name.endswith(step.tool)), None)
    assert name, f"no tool {step.tool!r} among {list(offered)}"
    arguments = step.arguments
    if isinstance(arguments, str):
        [parameter] = offered[name]["parameters"]["properties"]
        arguments = {parameter: arguments}
    uuids = re.findall(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", last) or [""]
    written = json.dumps(arguments).replace(LAST_UUID, uuids[-1])
    written = written.replace(TURN, str(len(messages)))
    return Answer("step", f"Working on [step {done + 1}]", step, name, written)
