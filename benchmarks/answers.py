"""Benchmark requests, and the check of their answers, which are the same on every engine."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

import msgspec

from data_plane.simulated.text import answer_text

MODEL = "simulated"
#: Each token of an answer begins with this, and nothing else in a reply does.
TOKEN_MARK = b" sim"
_PROSE = "A router reads each prompt, picks an engine, and relays the answer as it comes. "


#: The part of the answer that has the tokens. A prompt's first word tells the HTTP engine.
Part = Literal["text", "reasoning", "arguments"]
PARTS: tuple[Part, ...] = get_args(Part)


def part_of(prompt: str) -> Part:
    return next((part for part in PARTS if prompt.startswith(part)), "text")


class Question:
    """A chat request. It is encoded ahead, so that a large one does not hold up other clients."""

    path = b"/v1/chat/completions"
    #: Extra HTTP header lines.
    headers = b""

    def __init__(
        self,
        prompt: str,
        tokens: int,
        stream: bool,
        earlier: Sequence[object] = (),
        tools: object = None,
    ) -> None:
        """`earlier` are the messages before the one that holds the prompt."""
        self.prompt = prompt
        self.tokens = tokens
        self.stream = stream
        messages = [*earlier, {"role": "user", "content": prompt}]
        body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream}
        self.body = msgspec.json.encode(body | {"tools": tools} if tools else body)

    @classmethod
    def distinct(cls, tokens: int, stream: bool, size: int = 1000, part: Part = "text") -> Self:
        """A prompt of `size` bytes that shares no prefix with any other."""
        prompt = f"{part} {secrets.token_hex(8)} {_PROSE * (size // len(_PROSE) + 1)}"
        return cls(prompt[:size], tokens, stream)

    def fault(self, status: int, body: bytes) -> "Fault | None":
        return fault_of(self, status, body)


@dataclass(frozen=True, slots=True)
class Fault:
    """What is wrong with an answer. A corrupted one looked fine to its client; others did not."""

    corrupted: bool
    reason: str


class _Function(msgspec.Struct):
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None

    def text(self, part: Part) -> str:
        message = self.delta or self.message or _Message()
        if part == "arguments":
            return "".join(call.function.arguments or "" for call in message.tool_calls or ())
        return (message.reasoning if part == "reasoning" else message.content) or ""


class _Chunk(msgspec.Struct):
    id: str = ""
    choices: list[_Choice] = []
    error: object = None


def fault_of(question: Question, status: int, body: bytes) -> Fault | None:
    """None if the reply holds exactly the expected tokens, under one id, with one ending."""
    if status != 200:
        return Fault(False, f"status {status}: {body[:200]!r}")
    events = [body]
    if question.stream:
        events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    done = not question.stream or (events[-1:] == [b"[DONE]"] and bool(events.pop()))
    try:
        chunks = msgspec.json.decode(b"[%b]" % b",".join(events), type=list[_Chunk])
    except msgspec.DecodeError as error:
        return Fault(done, f"not an answer: {error}")
    if errors := [chunk.error for chunk in chunks if chunk.error]:
        return Fault(False, f"error event: {errors[0]}")
    if not done:
        return Fault(False, "the stream was cut short")
    choices = [choice for chunk in chunks for choice in chunk.choices]
    part = part_of(question.prompt)
    if "".join(choice.text(part) for choice in choices) != answer_text(
        question.prompt, question.tokens
    ):
        return Fault(True, "tokens were lost, repeated or changed")
    if [choice.finish_reason for choice in choices if choice.finish_reason] != ["length"]:
        return Fault(True, "the answer does not end exactly once")
    if len({chunk.id for chunk in chunks}) != 1:
        return Fault(True, "the id changes within the answer")
    return None
